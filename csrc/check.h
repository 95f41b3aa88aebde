// CUDA errors as exceptions, and owners for the few CUDA objects that the extension keeps.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>

#include <new>
#include <stdexcept>
#include <string>
#include <utility>

namespace hiradix {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for this error.
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

// For every entry into the extension, from any thread.
//
// The caller gets its context back, or none if it had none: cudaSetDevice would open one on GPU 0.
// In between, the thread may query events and allocate, which by default would ruin a graph that
// any thread is capturing.
class OnDevice {
 public:
  explicit OnDevice(int device) : OnDevice(device, std::nothrow) {
    check(status_, "selecting the GPU");
  }
  OnDevice(int device, std::nothrow_t) noexcept {
    int current = -1;
    if (driver().get_context && driver().get_context(&context_) == 0 && context_)
      cudaGetDevice(&current);
    if (current != device) {
      status_ = cudaSetDevice(device);
      switched_ = status_ == cudaSuccess;
    }
    if (status_ == cudaSuccess) status_ = cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  ~OnDevice() {
    if (status_ == cudaSuccess) cudaThreadExchangeStreamCaptureMode(&mode_);
    if (switched_) driver().set_context(context_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  struct Driver {
    int (*get_context)(void**);
    int (*set_context)(void*);
  };

  // Not linked, so that the extension builds and loads where there is no driver.
  static const Driver& driver() {
    static const Driver found = [] {
      void* library = dlopen("libcuda.so.1", RTLD_NOW);
      if (!library) return Driver{};
      return Driver{reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent")),
                    reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"))};
    }();
    return found;
  }

  void* context_ = nullptr;
  bool switched_ = false;
  cudaError_t status_ = cudaSuccess;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// A kernel that is loaded by its first launch can wait there for the whole GPU.
template <typename Kernel>
void load_kernel(Kernel* kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
}

// Created by its first record. Waiting for one that was never recorded does nothing.
class Event {
 public:
  explicit Event(unsigned flags = cudaEventDisableTiming) : flags_(flags) {}
  Event(Event&& other) noexcept
      : flags_(other.flags_),
        device_(other.device_),
        event_(std::exchange(other.event_, nullptr)) {}
  ~Event() {
    if (!event_) return;
    OnDevice on(device_, std::nothrow);  // Any thread may drop the last reference.
    cudaEventDestroy(event_);
  }

  void record(cudaStream_t stream) {
    if (!event_) {
      check(cudaGetDevice(&device_), "cudaGetDevice");
      check(cudaEventCreateWithFlags(&event_, flags_), "cudaEventCreate");
    }
    check(cudaEventRecord(event_, stream), "cudaEventRecord");
  }
  void block(cudaStream_t stream) const {
    if (event_) check(cudaStreamWaitEvent(stream, event_), "cudaStreamWaitEvent");
  }
  bool passed() const {
    const cudaError_t status = event_ ? cudaEventQuery(event_) : cudaSuccess;
    if (status != cudaErrorNotReady) check(status, "cudaEventQuery");
    return status == cudaSuccess;
  }
  cudaEvent_t get() const { return event_; }

 private:
  unsigned flags_;
  int device_ = 0;
  cudaEvent_t event_ = nullptr;
};

}  // namespace hiradix
