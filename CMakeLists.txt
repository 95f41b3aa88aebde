cmake_minimum_required(VERSION 3.24)
project(hiradix LANGUAGES NONE)

set(HIRADIX_CUDA "AUTO" CACHE STRING "Build the CUDA extension: AUTO (if nvcc is found), ON or OFF")

if(HIRADIX_CUDA STREQUAL "OFF")
  return()
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NVCC)
    set(CMAKE_CUDA_COMPILER "${NVCC}")
  elseif(HIRADIX_CUDA STREQUAL "AUTO")
    message(WARNING "nvcc was not found: installing hiradix without its CUDA extension")
    return()
  else()
    message(FATAL_ERROR "HIRADIX_CUDA is ON, but nvcc was not found")
  endif()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CHOOSE_ARCHITECTURES ON)
  set(CMAKE_CUDA_ARCHITECTURES 75)
endif()
enable_language(CXX CUDA)
if(CHOOSE_ARCHITECTURES)
  # Turing to Blackwell, and PTX for what comes after.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 86-real 89-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_cuda NOMINSIZE
  csrc/bindings.cpp csrc/mover.cpp csrc/move.cu csrc/upload.cu csrc/write.cu csrc/checksum.cu
  csrc/pad.cu)
target_link_libraries(_cuda PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
# A private runtime, so that the extension works beside whichever one torch brings.
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
install(TARGETS _cuda LIBRARY DESTINATION hiradix)
