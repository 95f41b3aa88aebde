// The canary's checksum: the sum of a buffer's 32-bit words, each times an odd 64-bit weight
// that depends on its place. A sum can be taken in any order, so a warp reads the page at memory
// speed. Any change within one word changes it. hiradix/_transfer/device/checksum.py is the
// reference.
#include "bytes.cuh"
#include "check.h"
#include "kernels.h"

namespace hiradix {
namespace {

constexpr int kWarp = 32, kWarps = 8;

__device__ uint64_t weight(uint64_t word) {
  uint64_t x = (word + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  return (x ^ (x >> 27)) | 1;
}

__global__ void checksum_kernel(Pages pages, int64_t count, uint64_t* sums) {
  const int64_t item = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  if (item >= count * pages.buffer_count) return;
  const BufferRef buffer = pages.buffers[item % pages.buffer_count];
  const char* bytes = buffer.base + pages.numbers[item / pages.buffer_count] * buffer.stride;
  uint64_t sum = 0;
#pragma unroll 4
  for (int64_t offset = threadIdx.x * kUnit; offset < buffer.size; offset += kWarp * kUnit) {
    const Unit unit = load_unit(bytes + offset, unit_bytes(buffer.size - offset));
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += unit.words[i] * weight(offset / 4 + i);
  }
  for (int lanes = kWarp / 2; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x == 0) sums[item] = sum;
}

}  // namespace

void checksum_pages(Pages pages, int64_t count, uint64_t* sums, cudaStream_t stream) {
  const int64_t blocks = (count * pages.buffer_count + kWarps - 1) / kWarps;
  if (blocks == 0) return;
  checksum_kernel<<<blocks, dim3(kWarp, kWarps), 0, stream>>>(pages, count, sums);
  check(cudaGetLastError(), "launching the checksum kernel");
}

void load_checksum_kernel() { load_kernel(checksum_kernel); }

}  // namespace hiradix
