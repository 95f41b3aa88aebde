// Scatters slices into the pools, or gathers them.
#include <algorithm>

#include "check.h"
#include "packed.cuh"
#include "slices.cuh"

namespace hiradix {
namespace {

constexpr int kThreads = 512;
// A read over the link takes microseconds, so a thread issues several before it uses the first.
constexpr int kInFlight = 4;
constexpr uint32_t kTile = kThreads * kInFlight;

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
                             plane * slices.slice_bytes + int64_t{unit % in_slice} * kUnit);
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

__global__ void nothing() {}

using Kernel = void (*)(Launch);

Kernel kernel_for(bool packed, bool to_pools) {
  if (packed) return to_pools ? unpack_slices : pack_slices;
  return to_pools ? move_raw<true> : move_raw<false>;
}

bool is_packed(const Slices& slices) { return slices.packed; }

// Packing gives each slice a thread block, which a short slice would leave mostly idle.
int warps_for(const Slices& slices, bool to_pools) {
  if (!slices.packed) return kThreads / kWarp;
  return to_pools ? kMostWarps : std::min(kMostWarps, blocks_in(slices.format));
}

// The thread blocks that would have work in each plane.
int64_t useful_blocks(const Slices& slices, bool to_pools) {
  const int64_t tasks =
      slices.count * (slices.packed ? blocks_in(slices.format) : slices.slice_bytes / kUnit);
  if (tasks > INT32_MAX) throw std::runtime_error("a copy has more than 32 GiB in one plane");
  const int64_t tile = slices.packed ? kMostWarps : kTile;
  return slices.packed && !to_pools ? slices.count : (tasks + tile - 1) / tile;
}

}  // namespace

void move_pages(bool to_pools, std::vector<Slices> all, cudaStream_t stream) {
  std::stable_partition(all.begin(), all.end(), is_packed);
  while (!all.empty()) {
    const bool packed = is_packed(all.back());
    Launch launch{};
    dim3 grid(1, 1, 0);
    int warps = 1;
    // From the back, so that fragments, which wait on the link, start first.
    for (; grid.z < kMaxSlices && !all.empty() && is_packed(all.back()) == packed; all.pop_back()) {
      launch.slices[grid.z++] = all.back();
      warps = std::max(warps, warps_for(all.back(), to_pools));
    }
    for (Slices* slices = launch.slices; slices < launch.slices + grid.z; ++slices) {
      const int planes = count_planes(slices->format.planes);
      slices->blocks =
          std::clamp<int64_t>(slices->warps / warps / planes, 1, useful_blocks(*slices, to_pools));
      grid.x = std::max<unsigned>(grid.x, slices->blocks);
      grid.y = std::max<unsigned>(grid.y, planes);
    }
    const size_t scratch = packed ? warps * kScratchWords * 4 : 0;
    kernel_for(packed, to_pools)<<<grid, warps * kWarp, scratch, stream>>>(launch);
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
