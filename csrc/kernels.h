// The kernels' launchers. All addresses are valid on the current device.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace hiradix {

constexpr int kPlanes = 16;  // hiradix.plans.PLANES

// A buffer's pages on the device, and its place in a host page. Made by Pools.tables.
struct BufferRef {
  char* base;
  int64_t stride, start, size;
};

struct Pages {
  const BufferRef* buffers;  // in order of start
  int buffer_count;
  const int32_t* numbers;
  int64_t count;
};

// Pages in the host format, on the host itself or in a stage. Page i's slice of plane
// first_plane + p is at base + p * plane_bytes + (offsets ? offsets[i] : i * slice_bytes).
struct Slices {
  char* base;
  const int64_t* offsets;
  int64_t slice_bytes, plane_bytes;
  int first_plane, planes;
};

void move_pages(bool to_pools, Pages pages, Slices slices, int blocks, cudaStream_t stream);

// Throws unless the kernels were built for the current device.
void require_kernel_image();

// Token t is stored if slots[t] % period == phase, in row slots[t] % page_size / period.
struct RowWrite {
  char* pool;
  int64_t pool_pages, page_stride, row_bytes, page_size, period, phase;
  const char* source;
  int64_t source_stride, tokens;
  const int64_t* slots;
  const int32_t* real_tokens;
};

void write_rows(RowWrite write, cudaStream_t stream);

// Fills sums[page][buffer].
void checksum_pages(Pages pages, uint64_t* sums, cudaStream_t stream);

}  // namespace hiradix
