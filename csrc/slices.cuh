// Where a kernel's thread finds a page's bytes, on the host's side and in the pools.
//
// Threads are laid over the slices, not over the buffers: that side may be host memory, where
// only wide, consecutive accesses fill the link, and it is aligned whatever the rows are. Each
// thread pays for this with a search of the buffers and of the runs, both in L1.
#pragma once

#include "bytes.cuh"
#include "kernels.h"

namespace hiradix {

constexpr size_t kMaxSlices = 8;

// blockIdx.z picks the slices, and blockIdx.y one of their planes.
struct Launch {
  Slices slices[kMaxSlices];
};

// A page's slice in this block's plane, and where Pages::numbers has the page.
struct Slice {
  char* bytes;
  int index;
};

struct Place {
  char* pool;
  int size;  // 0 in the padding between buffers, and in other ranks' bytes
};

// The last of `count` items that does not come after the wanted one.
template <typename T, typename NotAfter>
__device__ const T& search(const T* items, int count, NotAfter not_after) {
  int low = 0;
  while (count - low > 1) {
    const int middle = (low + count) / 2;
    if (not_after(items[middle]))
      low = middle;
    else
      count = middle;
  }
  return items[low];
}

// The plane of this block, or -1 if other slices of the launch need more blocks than these.
__device__ inline int find_plane(const Slices& slices) {
  uint32_t planes = blockIdx.x < slices.blocks ? slices.format.planes : 0;
  for (int i = 0; i < blockIdx.y; ++i) planes &= planes - 1;
  return __ffs(planes) - 1;
}

__device__ inline Slice find_slice(const Slices& slices, int plane, int nth) {
  const int page = slices.first + nth;
  const Run run =
      search(slices.runs, slices.run_count, [=](const Run& r) { return r.first <= page; });
  const int in_run = page - run.first;
  const int64_t offset =
      slices.staged ? nth * slices.slice_bytes : run.offset + in_run * slices.slice_bytes;
  return {slices.base + (slices.staged ? blockIdx.y : plane) * slices.plane_bytes + offset,
          run.index + in_run};
}

__device__ inline Place find_place(const Pages& pages, int index, int64_t at) {
  const BufferRef buffer =
      search(pages.buffers, pages.buffer_count, [=](const BufferRef& b) { return b.start <= at; });
  const int64_t in_buffer = at - buffer.start;
  return {buffer.base + pages.numbers[index] * buffer.stride + in_buffer,
          in_buffer < 0 ? 0 : unit_bytes(buffer.size - in_buffer)};
}

}  // namespace hiradix
