// Small uploads: page numbers, and a step's tensors.
//
// A cudaMemcpyAsync of more than about 24 KiB needs a DMA unit, and waits there until a whole
// restore has passed. On the compute stream that would hold up the first layer, so a kernel
// fetches the bytes instead: from its own arguments, or from a reused pinned block.
#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>

#include "bytes.cuh"
#include "check.h"
#include "kernels.h"

namespace hiradix {
namespace {

constexpr int kThreads = 256;
constexpr size_t kMaxBlocks = 64, kSmallestBlock = 256 << 10;

struct alignas(kUnit) Inline {
  char bytes[4000];  // A kernel's arguments may take 4 KiB.
};

__device__ void copy_bytes(char* to, const char* from, int64_t size) {
  const int64_t step = int64_t{gridDim.x} * kThreads * kUnit;
  for (int64_t at = (blockIdx.x * kThreads + threadIdx.x) * kUnit; at < size; at += step) {
    const int bytes = unit_bytes(size - at);
    store_unit(to + at, bytes, load_unit(from + at, bytes));
  }
}

__global__ void inline_kernel(char* to, const __grid_constant__ Inline from, int64_t size) {
  copy_bytes(to, from.bytes, size);
}

__global__ void fetch_kernel(char* to, const char* from, int64_t size) {
  copy_bytes(to, from, size);
}

struct Block {
  int device;
  size_t size;
  void* memory;
  Event read{};
};

Block& idle_block(size_t size) {
  static auto& blocks = *new std::list<Block>;  // Never destroyed: CUDA may shut down first.
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  for (Block& block : blocks)
    if (block.device == device && block.size >= size && block.read.passed()) return block;
  size_t rounded = kSmallestBlock;
  while (rounded < size) rounded *= 2;
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, rounded, cudaHostAllocMapped), "cudaHostAlloc");
  blocks.push_back({device, rounded, memory});
  return blocks.back();
}

}  // namespace

void upload(void* to, const void* from, size_t size, cudaStream_t stream) {
  if (size == 0) return;
  if (size <= sizeof(Inline)) {
    Inline bytes;
    std::memcpy(bytes.bytes, from, size);
    inline_kernel<<<1, kThreads, 0, stream>>>(static_cast<char*>(to), bytes, size);
    return check(cudaGetLastError(), "launching the upload kernel");
  }
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  Block& block = idle_block(size);
  std::memcpy(block.memory, from, size);
  const size_t blocks = std::min(kMaxBlocks, size / (kThreads * kUnit) + 1);
  fetch_kernel<<<blocks, kThreads, 0, stream>>>(static_cast<char*>(to),
                                                static_cast<char*>(block.memory), size);
  check(cudaGetLastError(), "launching the upload kernel");
  block.read.record(stream);
}

void load_upload_kernels() {
  load_kernel(inline_kernel);
  load_kernel(fetch_kernel);
}

}  // namespace hiradix
