// The kernels that pack slices on their way to the host, and unpack them on their way back.
#pragma once

#include "codec.cuh"
#include "slices.cuh"

namespace hiradix {

constexpr int kMostWarps = 8;  // in a thread block. Each has kScratchWords of shared memory.
constexpr int kBlockBytes = 4 * kBlockWords, kGroupBytes = 4 * kGroupWords;

__host__ __device__ inline int blocks_in(const Format& format) {
  return (format.raw_bytes + kBlockBytes - 1) / kBlockBytes;
}

__device__ inline int groups_in(const Format& format, int block) {
  const int64_t left = format.raw_bytes - int64_t{block} * kBlockBytes;
  return left < kBlockBytes ? (left + kGroupBytes - 1) / kGroupBytes : kWarp;
}

__device__ inline unsigned* warps_scratch() {
  extern __shared__ uint4 scratch[];
  return reinterpret_cast<unsigned*>(scratch) + threadIdx.x / kWarp * kScratchWords;
}

// Null if the page has none.
__device__ inline unsigned* find_spill(const Slices& slices, int plane, int index) {
  if (!slices.spill_count) return nullptr;
  const Spill spill =
      search(slices.spills, slices.spill_count, [=](const Spill& s) { return s.index <= index; });
  if (index < spill.index || index >= spill.index + spill.pages) return nullptr;
  const int64_t stride = slices.format.longest_bytes - slices.slice_bytes;
  return reinterpret_cast<unsigned*>(slices.host + plane * slices.host_plane_bytes + spill.offset +
                                     (index - spill.index) * stride);
}

// Between the scratch and the words [begin, end) of a packed slice, as far as it has them.
template <bool kToScratch>
__device__ void move_words(const Slices& slices, const Slice& slice, int plane, int begin, int end,
                           unsigned* scratch) {
  unsigned* words = reinterpret_cast<unsigned*>(slice.bytes);
  const int room = slices.slice_bytes / 4;
  // Whole lines of 128 bytes, and all loads first, as the slice may be on the host.
  constexpr int kLines = kMostWords / kWarp + 2;
  const int first = lane() - reinterpret_cast<uintptr_t>(words + begin) / 4 % kWarp;
  const int count = min(end, room) - begin;
  unsigned lines[kLines];
#pragma unroll
  for (int i = 0; i < kLines; ++i)
    if (const int at = first + i * kWarp; at >= 0 && at < count)
      lines[i] = kToScratch ? words[begin + at] : scratch[at];
#pragma unroll
  for (int i = 0; i < kLines; ++i)
    if (const int at = first + i * kWarp; at >= 0 && at < count)
      (kToScratch ? scratch[at] : words[begin + at]) = lines[i];
  if (unsigned* spill = end > room ? find_spill(slices, plane, slice.index) : nullptr)
    for (int at = max(begin, room) + lane(); at < end; at += kWarp) {
      if (kToScratch)
        scratch[at - begin] = spill[at - room];
      else
        spill[at - room] = scratch[at - begin];
    }
  __syncwarp();
}

// Between the scratch and the pools.
template <bool kToPools>
__device__ void move_block(const Slices& slices, const Slice& slice, int plane, int block,
                           unsigned* scratch) {
  constexpr int kRounds = kBlockBytes / kUnit / kWarp;
  uint4* ours = reinterpret_cast<uint4*>(scratch) + lane();
  Unit units[kRounds] = {};
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int64_t at = int64_t{block} * kBlockBytes + (i * kWarp + lane()) * kUnit;
    if (at >= slices.format.raw_bytes) continue;
    const Place place = find_place(slices.pages, slice.index, plane * slices.format.raw_bytes + at);
    if (kToPools)
      store_unit(place.pool, place.size, {ours[i * kWarp]});
    else
      units[i] = load_unit(place.pool, place.size);
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i)
    if (!kToPools) ours[i * kWarp] = units[i].whole;
  __syncwarp();
}

// A block starts where the one before it ends, so a thread block takes a whole slice.
__global__ void __launch_bounds__(kMostWarps* kWarp, 2)
    pack_slices(const __grid_constant__ Launch launch) {
  __shared__ int sizes[kMostWarps];
  const Slices& slices = launch.slices[blockIdx.z];
  const int plane = find_plane(slices), warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  if (plane < 0) return;
  unsigned* scratch = warps_scratch();
  const int blocks = blocks_in(slices.format);
  for (int nth = blockIdx.x; nth < slices.count; nth += slices.blocks) {
    const Slice slice = find_slice(slices, plane, nth);
    int used = blocks;
    for (int block = warp; block - warp < blocks; block += warps) {
      int size = 0;
      if (block < blocks) {
        move_block<false>(slices, slice, plane, block, scratch);
        size = pack(scratch, groups_in(slices.format, block), slices.format.kinds);
      }
      if (lane() == 0) sizes[warp] = size;
      __syncthreads();
      int begin = used;
      for (int other = 0; other < warps; ++other) {
        if (other < warp) begin += sizes[other];
        used += sizes[other];
      }
      __syncthreads();
      if (block < blocks) {
        if (lane() == 0) reinterpret_cast<int*>(slice.bytes)[block] = begin + size;
        move_words<false>(slices, slice, plane, begin, begin + size, scratch);
      }
    }
    if (threadIdx.x == 0) slices.sizes.first[plane * slices.sizes.pages + slice.index] = 4 * used;
  }
}

// A warp takes a block at a time. The bytes may be damaged, or those of a backup that failed.
__global__ void __launch_bounds__(kMostWarps* kWarp, 4)
    unpack_slices(const __grid_constant__ Launch launch) {
  const Slices& slices = launch.slices[blockIdx.z];
  const int plane = find_plane(slices), warps = blockDim.x / kWarp;
  if (plane < 0) return;
  unsigned* scratch = warps_scratch();
  const uint32_t blocks = blocks_in(slices.format), total = slices.count * blocks;
  for (uint32_t task = blockIdx.x * warps + threadIdx.x / kWarp; task < total;
       task += slices.blocks * warps) {
    const Slice slice = find_slice(slices, plane, task / blocks);
    const int block = task % blocks;
    const unsigned* ends = reinterpret_cast<unsigned*>(slice.bytes);
    const unsigned longest = slices.format.longest_bytes / 4;
    const unsigned begin = min(block ? ends[block - 1] : blocks, longest);
    const unsigned end = min(max(ends[block], begin), min(begin + kMostWords, longest));
    move_words<true>(slices, slice, plane, begin, end, scratch);
    unpack(scratch, end - begin, groups_in(slices.format, block), slices.format.kinds);
    move_block<true>(slices, slice, plane, block, scratch);
  }
}

}  // namespace hiradix
