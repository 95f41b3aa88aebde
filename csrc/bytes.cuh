// Up to 16 bytes at any alignment. Rows of 584 bytes, or of one FP8 scale, rule out assuming
// more, but nearly all traffic takes the first branch.
#pragma once

#include <cstdint>

namespace hiradix {

constexpr int kUnit = 16;  // hiradix._base.plans.copies.ALIGN

union Unit {
  uint4 whole;
  uint2 halves[2];
  unsigned words[4];
};

__device__ inline int unit_bytes(int64_t left) {
  return left < 0 ? 0 : left < kUnit ? left : kUnit;
}

// The bytes from `size` on are zero.
__device__ inline Unit load_unit(const char* from, int size) {
  Unit unit{};
  const auto bits = reinterpret_cast<uintptr_t>(from) | size;
  if (size == kUnit && bits % 16 == 0) {
    unit.whole = *reinterpret_cast<const uint4*>(from);
  } else if (bits % 8 == 0) {
    if (size > 0) unit.halves[0] = reinterpret_cast<const uint2*>(from)[0];
    if (size > 8) unit.halves[1] = reinterpret_cast<const uint2*>(from)[1];
  } else {
#pragma unroll
    for (int i = 0; i < kUnit; ++i)
      if (i < size) unit.words[i / 4] |= unsigned{static_cast<uint8_t>(from[i])} << (i % 4 * 8);
  }
  return unit;
}

__device__ inline void store_unit(char* to, int size, Unit unit) {
  const auto bits = reinterpret_cast<uintptr_t>(to) | size;
  if (size == kUnit && bits % 16 == 0) {
    *reinterpret_cast<uint4*>(to) = unit.whole;
  } else if (bits % 8 == 0) {
    if (size > 0) reinterpret_cast<uint2*>(to)[0] = unit.halves[0];
    if (size > 8) reinterpret_cast<uint2*>(to)[1] = unit.halves[1];
  } else {
#pragma unroll
    for (int i = 0; i < kUnit; ++i)
      if (i < size) to[i] = static_cast<char>(unit.words[i / 4] >> (i % 4 * 8));
  }
}

}  // namespace hiradix
