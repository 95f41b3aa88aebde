// Scatters slices into the pools, or gathers them, unpacking and packing on the way.
//
// Threads are laid over the slices, not over the buffers: that side may be host memory, where
// only wide, consecutive accesses fill the link, and it is aligned whatever the rows are. Each
// thread pays for this with a search of the buffers and of the runs, both in L1. A read over the
// link takes microseconds, so a thread issues several before it uses the first.
#include <algorithm>

#include "bytes.cuh"
#include "check.h"
#include "codec.cuh"
#include "kernels.h"

namespace hiradix {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kInFlight = 4;
constexpr uint32_t kTile = kThreads * kInFlight;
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
__device__ int find_plane(const Slices& slices) {
  uint32_t planes = blockIdx.x < slices.blocks ? slices.format.planes : 0;
  for (int i = 0; i < blockIdx.y; ++i) planes &= planes - 1;
  return __ffs(planes) - 1;
}

__device__ Slice find_slice(const Slices& slices, int plane, int nth) {
  const int page = slices.first + nth;
  const Run run =
      search(slices.runs, slices.run_count, [=](const Run& r) { return r.first <= page; });
  const int in_run = page - run.first;
  const int64_t offset =
      slices.staged ? nth * slices.slice_bytes : run.offset + in_run * slices.slice_bytes;
  return {slices.base + (slices.staged ? blockIdx.y : plane) * slices.plane_bytes + offset,
          run.index + in_run};
}

__device__ Place find_place(const Pages& pages, int index, int64_t at) {
  const BufferRef buffer =
      search(pages.buffers, pages.buffer_count, [=](const BufferRef& b) { return b.start <= at; });
  const int64_t in_buffer = at - buffer.start;
  return {buffer.base + pages.numbers[index] * buffer.stride + in_buffer,
          in_buffer < 0 ? 0 : unit_bytes(buffer.size - in_buffer)};
}

// Where the page has byte `at` of a raw slice.
__device__ int64_t in_page(const Format& format, int plane, int64_t at) {
  const int64_t values = format.value_bytes, rest = format.raw_bytes - values;
  return at < values ? plane * values + at : kPlanes * values + plane * rest + at - values;
}

template <bool kToPools>
__global__ void __launch_bounds__(kThreads, 2) move_raw(const __grid_constant__ Launch launch) {
  const Slices& slices = launch.slices[blockIdx.z];
  const int plane = find_plane(slices);
  if (plane < 0) return;
  const uint32_t in_slice = slices.slice_bytes / kUnit, total = slices.count * in_slice;
  for (uint32_t first = blockIdx.x * kTile + threadIdx.x; first < total;
       first += slices.blocks * kTile) {
    uint4* others[kInFlight];
    Place places[kInFlight];
    Unit units[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t unit = first + i * kThreads;
      if (unit >= total) break;
      const Slice slice = find_slice(slices, plane, unit / in_slice);
      others[i] = reinterpret_cast<uint4*>(slice.bytes) + unit % in_slice;
      places[i] = find_place(slices.pages, slice.index,
                             in_page(slices.format, plane, int64_t{unit % in_slice} * kUnit));
      if (kToPools)
        units[i].whole = *others[i];
      else
        units[i] = load_unit(places[i].pool, places[i].size);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads >= total) break;
      if (kToPools)
        store_unit(places[i].pool, places[i].size, units[i]);
      else
        *others[i] = units[i].whole;
    }
  }
}

// The codec's blocks in a slice, and then one for the bytes that stay raw, if there are any.
__host__ __device__ uint32_t tasks_in(const Format& format) {
  const uint32_t blocks = (format.value_bytes / kUnit + kBlockUnits - 1) / kBlockUnits;
  return blocks + (format.raw_bytes > format.value_bytes);
}

template <bool kToPools>
__device__ void move_rest(const Slices& slices, const Slice& slice, int plane) {
  const int64_t size = slices.format.raw_bytes - slices.format.value_bytes;
  const int64_t start = in_page(slices.format, plane, slices.format.value_bytes);
  for (int64_t at = lane() * kUnit; at < size; at += kWarp * kUnit) {
    auto& other = *reinterpret_cast<uint4*>(slice.bytes + slices.slice_bytes - size + at);
    const Place place = find_place(slices.pages, slice.index, start + at);
    if (kToPools)
      store_unit(place.pool, place.size, {other});
    else
      other = load_unit(place.pool, place.size).whole;
  }
}

// By whole units and with all loads first, as one side may be the host.
__device__ void copy_block(uint4* to, const uint4* from, int units) {
  uint4 loaded[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i)
    if (unit_in(i) < units) loaded[i] = from[unit_in(i)];
#pragma unroll
  for (int i = 0; i < kRounds; ++i)
    if (unit_in(i) < units) to[unit_in(i)] = loaded[i];
}

// A warp takes one block at a time, and has it in shared memory while it is packed.
template <bool kToPools>
__global__ void __launch_bounds__(kThreads, 2) move_packed(const __grid_constant__ Launch launch) {
  constexpr int kStride = packed_units(kBlockUnits);
  __shared__ uint4 blocks[kWarps][kStride];
  const Slices& slices = launch.slices[blockIdx.z];
  const int plane = find_plane(slices), warp = threadIdx.x / kWarp;
  if (plane < 0) return;
  const uint32_t in_slice = tasks_in(slices.format), total = slices.count * in_slice;
  for (uint32_t task = blockIdx.x * kWarps + warp; task < total; task += slices.blocks * kWarps) {
    const Slice slice = find_slice(slices, plane, task / in_slice);
    const int nth = task % in_slice;
    const int left = slices.format.value_bytes / kUnit - nth * kBlockUnits;
    if (left <= 0) {
      move_rest<kToPools>(slices, slice, plane);
      continue;
    }
    const int count = left < kBlockUnits ? left : kBlockUnits;
    const int64_t start = plane * slices.format.value_bytes + int64_t{nth} * kBlockUnits * kUnit;
    const auto place_of = [&](int round) {
      return find_place(slices.pages, slice.index, start + unit_in(round) * kUnit);
    };
    uint4* other = reinterpret_cast<uint4*>(slice.bytes) + nth * kStride;
    Unit units[kRounds] = {};
    if (kToPools) {
      copy_block(blocks[warp], other, packed_units(count));
      __syncwarp();
      unpack(blocks[warp], count, units);
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (unit_in(i) >= count) continue;
      const Place place = place_of(i);
      if (kToPools)
        store_unit(place.pool, place.size, units[i]);
      else
        units[i] = load_unit(place.pool, place.size);
    }
    if (!kToPools) {
      if (!pack(units, count, blocks[warp]) && lane() == 0) slices.overflowed[slice.index] = true;
      __syncwarp();
      copy_block(other, blocks[warp], packed_units(count));
    }
    __syncwarp();
  }
}

__global__ void nothing() {}

using Kernel = void (*)(Launch);

Kernel kernel_for(bool packed, bool to_pools) {
  if (packed) return to_pools ? move_packed<true> : move_packed<false>;
  return to_pools ? move_raw<true> : move_raw<false>;
}

bool is_packed(const Slices& slices) { return slices.packed; }

}  // namespace

void move_pages(bool to_pools, std::vector<Slices> all, cudaStream_t stream) {
  std::stable_partition(all.begin(), all.end(), is_packed);
  while (!all.empty()) {
    const bool packed = is_packed(all.back());
    Launch launch{};
    dim3 grid(1, 1, 0);
    // From the back, so that fragments, which wait on the link, start first.
    for (; grid.z < kMaxSlices && !all.empty() && is_packed(all.back()) == packed; all.pop_back()) {
      Slices& slices = launch.slices[grid.z++] = all.back();
      const int64_t total =
          slices.count * (packed ? int64_t{tasks_in(slices.format)} : slices.slice_bytes / kUnit);
      if (total > INT32_MAX) throw std::runtime_error("a copy has more than 32 GiB in one plane");
      const int64_t tile = packed ? kWarps : kTile;
      const int planes = count_planes(slices.format.planes);
      grid.y = std::max<unsigned>(grid.y, planes);
      slices.blocks = std::clamp<int64_t>(slices.blocks / planes, 1, (total + tile - 1) / tile);
      grid.x = std::max<unsigned>(grid.x, slices.blocks);
    }
    kernel_for(packed, to_pools)<<<grid, kThreads, 0, stream>>>(launch);
    check(cudaGetLastError(), "launching the copy kernel");
  }
}

void pause_copies(cudaStream_t stream) {
  nothing<<<1, 1, 0, stream>>>();
  check(cudaGetLastError(), "launching the pause kernel");
}

void load_move_kernels() {
  load_kernel(nothing);
  for (bool packed : {false, true})
    for (bool to_pools : {false, true}) load_kernel(kernel_for(packed, to_pools));
}

}  // namespace hiradix
