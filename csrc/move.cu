// Scatters slices into the pools, or gathers them.
//
// Threads are laid over the slices, not over the buffers: that side may be host memory, where
// only wide, consecutive accesses fill the link, and it is aligned whatever the rows are. Each
// thread pays for this with a search of the buffers and of the runs, both in L1. A read over the
// link takes microseconds, so a thread issues several before it uses the first.
#include <algorithm>

#include "bytes.cuh"
#include "check.h"
#include "kernels.h"

namespace hiradix {
namespace {

constexpr int kThreads = 512;
constexpr int kInFlight = 4;
constexpr uint32_t kTile = kThreads * kInFlight;
constexpr size_t kMaxSlices = 8;

// blockIdx.z picks the slices, and blockIdx.y the plane.
struct Launch {
  Slices slices[kMaxSlices];
  int first_plane;
};

struct Place {
  char *slice, *pool;
  int size;  // 0 in the padding between buffers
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

__device__ Place locate(const Slices& slices, int plane, uint32_t unit) {
  const Pages& pages = slices.pages;
  const uint32_t units = slices.slice_bytes / kUnit;
  const int nth = unit / units, page = slices.first + nth;
  const int64_t in_slice = int64_t{unit % units} * kUnit;
  const int64_t in_page = plane * slices.slice_bytes + in_slice;
  const BufferRef buffer = search(pages.buffers, pages.buffer_count,
                                  [=](const BufferRef& b) { return b.start <= in_page; });
  const Run run =
      search(slices.runs, slices.run_count, [=](const Run& r) { return r.first <= page; });
  const int in_run = page - run.first;
  const int64_t offset =
      slices.staged ? nth * slices.slice_bytes : run.offset + in_run * slices.slice_bytes;
  const int64_t in_buffer = in_page - buffer.start;
  return {slices.base + blockIdx.y * slices.plane_bytes + offset + in_slice,
          buffer.base + pages.numbers[run.index + in_run] * buffer.stride + in_buffer,
          unit_bytes(buffer.size - in_buffer)};
}

template <bool kToPools>
__global__ void __launch_bounds__(kThreads) move_kernel(const __grid_constant__ Launch launch) {
  const Slices& slices = launch.slices[blockIdx.z];
  if (blockIdx.x >= slices.blocks) return;
  const uint32_t total = slices.count * (slices.slice_bytes / kUnit);
  for (uint32_t first = blockIdx.x * kTile + threadIdx.x; first < total;
       first += slices.blocks * kTile) {
    Place places[kInFlight];
    Unit units[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads >= total) break;
      places[i] = locate(slices, launch.first_plane + blockIdx.y, first + i * kThreads);
      if (kToPools)
        units[i].whole = *reinterpret_cast<const uint4*>(places[i].slice);
      else
        units[i] = load_unit(places[i].pool, places[i].size);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads >= total) break;
      if (kToPools)
        store_unit(places[i].pool, places[i].size, units[i]);
      else
        *reinterpret_cast<uint4*>(places[i].slice) = units[i].whole;
    }
  }
}

}  // namespace

void move_pages(bool to_pools, std::vector<Slices> all, int first_plane, int planes,
                cudaStream_t stream) {
  while (!all.empty()) {
    Launch launch{{}, first_plane};
    dim3 grid(1, planes, 0);
    // From the back, so that fragments, which wait on the link, start first.
    for (; grid.z < kMaxSlices && !all.empty(); ++grid.z, all.pop_back()) {
      Slices& slices = launch.slices[grid.z] = all.back();
      const int64_t total = slices.count * (slices.slice_bytes / kUnit);
      if (total > INT32_MAX) throw std::runtime_error("a copy has more than 32 GiB in one plane");
      slices.blocks = std::clamp<int64_t>(slices.blocks / planes, 1, (total + kTile - 1) / kTile);
      grid.x = std::max<unsigned>(grid.x, slices.blocks);
    }
    if (to_pools)
      move_kernel<true><<<grid, kThreads, 0, stream>>>(launch);
    else
      move_kernel<false><<<grid, kThreads, 0, stream>>>(launch);
    check(cudaGetLastError(), "launching the copy kernel");
  }
}

void require_kernel_image() {
  // This also loads them, which on first launch could wait for the kernels that are running.
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, move_kernel<true>), "loading the copy kernel");
  check(cudaFuncGetAttributes(&attributes, move_kernel<false>), "loading the copy kernel");
}

}  // namespace hiradix
