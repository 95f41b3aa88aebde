// One block of packed bf16, by a whole warp. hiradix/_transfer/codec.py defines the format.
//
// An escape's place is its rank among the block's escapes. That costs a scan, but no position
// is stored and no atomic decides the order, so the same values always give the same bytes.
#pragma once

#include "bytes.cuh"

namespace hiradix {

constexpr int kWarp = 32;
constexpr int kBlockUnits = 128, kGroupUnits = 16;  // as in hiradix._format
constexpr int kRounds = kBlockUnits / kWarp;
constexpr int kValues = kUnit / 2;
constexpr unsigned kEscape = 15, kHeadroom = 7, kAllLanes = ~0u;

__host__ __device__ constexpr int groups_in(int units) {
  return (units + kGroupUnits - 1) / kGroupUnits;
}

__host__ __device__ constexpr int packed_units(int units) {
  return (12 * units + groups_in(units) + (units < 48 ? 8 : units / 4 - 4) + kUnit - 1) / kUnit;
}

__device__ inline int lane() { return threadIdx.x % kWarp; }

// The block's unit that this lane has in a round.
__device__ inline int unit_in(int round) { return round * kWarp + lane(); }

struct Fields {
  __device__ Fields(uint4* block, int units)
      : rests(reinterpret_cast<uint2*>(block)),
        codes(reinterpret_cast<unsigned*>(rests + units)),
        bases(reinterpret_cast<uint8_t*>(codes + units)),
        escapes(bases + groups_in(units)),
        room(reinterpret_cast<uint8_t*>(block + packed_units(units)) - escapes) {}

  uint2* rests;
  unsigned* codes;
  uint8_t *bases, *escapes;
  int room;
};

__device__ inline unsigned value_at(const Unit& unit, int j) {
  return unit.words[j / 2] >> (j % 2 * 16) & 0xffff;
}

__device__ inline unsigned exponent_at(const Unit& unit, int j) {
  return value_at(unit, j) >> 7 & 0xff;
}

// The rank of this lane's first escape. `seen` counts the block's escapes so far.
__device__ inline int rank_escapes(unsigned codes, int& seen) {
  const int mine = __popc(codes & codes >> 1 & codes >> 2 & codes >> 3 & 0x11111111);
  int sum = mine;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int before = __shfl_up_sync(kAllLanes, sum, step);
    if (lane() >= step) sum += before;
  }
  const int rank = seen + sum - mine;
  seen += __shfl_sync(kAllLanes, sum, kWarp - 1);
  return rank;
}

__device__ inline unsigned group_base(const Unit& unit) {
  unsigned largest = 0, totals = 0;  // the exponents' sum, and above it how many are not 0
#pragma unroll
  for (int j = 0; j < kValues; ++j) {
    const unsigned exponent = exponent_at(unit, j);
    largest = max(largest, exponent);
    totals += exponent ? exponent + 0x10000 : 0;
  }
#pragma unroll
  for (int step = 1; step < kGroupUnits; step *= 2) {
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
    totals += __shfl_xor_sync(kAllLanes, totals, step);
  }
  const unsigned top = min(largest, (totals & 0xffff) / max(totals >> 16, 1u) + kHeadroom);
  return max(top, kEscape - 1) - (kEscape - 1);
}

// The units from `count` on must be zero. Returns whether the escapes had room.
__device__ inline bool pack(const Unit (&units)[kRounds], int count, uint4* block) {
  const Fields fields(block, count);
  for (int i = lane(); i < fields.room; i += kWarp) fields.escapes[i] = 0;
  __syncwarp();
  int seen = 0;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const unsigned base = group_base(units[i]);
    unsigned codes = 0, rests[2] = {};
#pragma unroll
    for (int j = 0; j < kValues; ++j) {
      const unsigned value = value_at(units[i], j), exponent = exponent_at(units[i], j);
      // Below the base the difference wraps around, which makes it an escape too.
      codes |= (exponent ? min(exponent - base - 1, kEscape - 1) + 1 : 0) << (4 * j);
      rests[j / 4] |= ((value >> 8 & 0x80) | (value & 0x7f)) << (j % 4 * 8);
    }
    int rank = rank_escapes(codes, seen);
    if (const int unit = unit_in(i); unit < count) {
      fields.rests[unit] = {rests[0], rests[1]};
      fields.codes[unit] = codes;
      if (unit % kGroupUnits == 0) fields.bases[unit / kGroupUnits] = base;
    }
#pragma unroll
    for (int j = 0; j < kValues; ++j)
      if ((codes >> (4 * j) & 15) == kEscape && rank < fields.room)
        fields.escapes[rank++] = exponent_at(units[i], j);
  }
  return seen <= fields.room;
}

// `units` must be zero. Whatever the block holds, this reads nothing outside it.
__device__ inline void unpack(uint4* block, int count, Unit (&units)[kRounds]) {
  const Fields fields(block, count);
  int seen = 0;
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int unit = unit_in(i);
    const unsigned codes = unit < count ? fields.codes[unit] : 0;
    int rank = rank_escapes(codes, seen);
    if (unit < count) {
      const uint2 rests = fields.rests[unit];
      const unsigned base = fields.bases[unit / kGroupUnits];
#pragma unroll
      for (int j = 0; j < kValues; ++j) {
        const unsigned code = codes >> (4 * j) & 15;
        const unsigned rest = (j < 4 ? rests.x : rests.y) >> (j % 4 * 8);
        unsigned exponent = code ? (base + code) & 0xff : 0;
        if (code == kEscape) exponent = fields.escapes[min(rank++, fields.room - 1)];
        units[i].words[j / 2] |= ((rest & 0x80) << 8 | exponent << 7 | (rest & 0x7f))
                                 << (j % 2 * 16);
      }
    }
  }
}

}  // namespace hiradix
