// Packs and unpacks one block in shared memory, by a whole warp with a group in each lane.
// hiradix/_transfer/codec.py defines the format.
//
// A lane finds its fields by scans, so no position is stored and no race decides the order: the
// same values always give the same bytes.
#pragma once

#include "bytes.cuh"

namespace hiradix {

constexpr int kWarp = 32;
constexpr int kGroupWords = 16, kBlockWords = kWarp * kGroupWords;  // as in _base/plans/codes.py
constexpr int kMostWords = 1 + kWarp / 4 + kBlockWords;             // of a packed block
constexpr int kScratchWords = (kMostWords + 4) / 4 * 4;  // A distance is read with the next word.
constexpr int kZeroStep = 4;
constexpr int kAsItIs = 0, kZeros = 255;  // the headers of the groups that are of no kind
constexpr unsigned kAllLanes = ~0u;

using Group = unsigned[kGroupWords];

__device__ inline int lane() { return threadIdx.x % kWarp; }

struct Sums {
  int before, total;
};

__device__ inline Sums scan(int mine) {
  int sum = mine;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, sum, step);
    if (lane() >= step) sum += earlier;
  }
  return {sum - mine, __shfl_sync(kAllLanes, sum, kWarp - 1)};
}

// How a group is stored.
struct Choice {
  int header, field_words, bits;  // of its rests and sides, and of its distances

  __device__ int cost() const { return 32 * field_words + bits; }
};

// One of hiradix._base.plans.codes.KINDS.
template <int kBits, int kMantissa, int kFirstHeader, int kLeastBase, int kBases>
struct Kind {
  static constexpr int kValues = 32 * kGroupWords / kBits, kRestBits = kMantissa + 1;
  static constexpr int kRestWords = kValues * kRestBits / 32,
                       kFieldWords = kRestWords + kValues / 32;
  static constexpr unsigned kExponents = (1u << (kBits - kRestBits)) - 1;
  static constexpr unsigned kMantissas = (1u << kMantissa) - 1;
  static constexpr bool kHasZeroStep = kExponents == 255;

  __device__ static bool has(int header) {
    return header >= kFirstHeader && header < kFirstHeader + kBases;
  }

  // The value is in the lowest bits, and its neighbours above them.
  __device__ static unsigned value(const Group& group, int j) {
    return group[j * kBits / 32] >> (j * kBits % 32);
  }

  __device__ static int exponent(const Group& group, int j) {
    return value(group, j) >> kMantissa & kExponents;
  }

  // From the base to the exponent. Its sign is the side.
  __device__ static int step(int exponent, int base) {
    const int step = exponent - base;
    if (!kHasZeroStep) return step;
    return exponent ? step + (step >= kZeroStep) : kZeroStep;
  }

  __device__ static unsigned distance(int step) { return step ^ step >> 31; }

  __device__ static void improve(const Group& group, Choice& best) {
    int sum = 0, count = 0;
#pragma unroll
    for (int j = 0; j < kValues; ++j) {
      sum += exponent(group, j);
      count += !kHasZeroStep || exponent(group, j);
    }
    count = max(count, 1);
    const int mean = (5 * sum + 6 * count) / (5 * count);
    const int base = min(max(mean, kLeastBase), kLeastBase + kBases - 1);
    Choice ours{base - kLeastBase + kFirstHeader, kFieldWords, kValues};
    unsigned all = 0;
#pragma unroll
    for (int j = 0; j < kValues; ++j) {
      const unsigned zeros = distance(step(exponent(group, j), base));
      ours.bits += zeros;
      all |= zeros;
    }
    if (all < 32 && ours.cost() < best.cost()) best = ours;
  }

  // `distances` are zero from the bit `at`, where this lane's start.
  __device__ static void write(const Group& group, int header, unsigned* fields,
                               unsigned* distances, unsigned at) {
    const int base = header - kFirstHeader + kLeastBase;
    unsigned words[kFieldWords] = {};
#pragma unroll
    for (int j = 0; j < kValues; ++j) {
      const unsigned bits = value(group, j);
      const unsigned rest = (bits >> (kBits - 1) & 1) << kMantissa | (bits & kMantissas);
      const int word = j * kRestBits / 32, shift = j * kRestBits % 32;
      words[word] |= rest << shift;
      if (shift + kRestBits > 32) words[word + 1] |= rest >> (32 - shift);
      const int ours = step(exponent(group, j), base);
      words[kRestWords + j / 32] |= unsigned{ours < 0} << j % 32;
      at += distance(ours);
      atomicOr(distances + at / 32, 1u << at % 32);
      ++at;
    }
#pragma unroll
    for (int i = 0; i < kFieldWords; ++i) fields[i] = words[i];
  }

  // `at` counts the bits from the block's start. `group` must be zero.
  __device__ static void read(Group& group, int header, const unsigned* fields,
                              const unsigned* block, unsigned at) {
    const int base = header - kFirstHeader + kLeastBase;
    unsigned words[kFieldWords];
#pragma unroll
    for (int i = 0; i < kFieldWords; ++i) words[i] = fields[i];
#pragma unroll
    for (int j = 0; j < kValues; ++j) {
      const unsigned* pair = block + min(at / 32, unsigned{kMostWords - 1});
      const int length = __ffs(__funnelshift_r(pair[0], pair[1], at));
      at += length;
      const int step = words[kRestWords + j / 32] >> j % 32 & 1 ? -length : length - 1;
      unsigned exponent = (base + step - (kHasZeroStep && step > kZeroStep)) & kExponents;
      if (kHasZeroStep && step == kZeroStep) exponent = 0;
      const int word = j * kRestBits / 32, shift = j * kRestBits % 32;
      unsigned rest = words[word] >> shift;
      if (shift + kRestBits > 32) rest |= words[word + 1] << (32 - shift);
      const unsigned sign = (rest >> kMantissa & 1) << (kBits - 1);
      group[j * kBits / 32] |= (sign | exponent << kMantissa | (rest & kMantissas))
                               << (j * kBits % 32);
    }
  }
};

// `kinds` has a bit for each of hiradix._base.plans.codes.KINDS.
template <typename Visit>
__device__ void for_kinds(unsigned kinds, Visit visit) {
  if (kinds & 1) visit(Kind<16, 7, 81, 40, 174>{});
  if (kinds & 2) visit(Kind<16, 10, 49, 0, 32>{});
  if (kinds & 4) visit(Kind<8, 3, 1, 0, 16>{});
  if (kinds & 8) visit(Kind<8, 2, 17, 0, 32>{});
}

// The block has `groups`, and zeros after them. Returns the words that it has when packed.
__device__ inline int pack(unsigned* block, int groups, unsigned kinds) {
  Group group;
#pragma unroll
  for (int i = 0; i < kGroupWords; i += 4) {
    const Unit unit{*reinterpret_cast<uint4*>(block + lane() * kGroupWords + i)};
#pragma unroll
    for (int j = 0; j < 4; ++j) group[i + j] = unit.words[j];
  }
  __syncwarp();
  for (int i = lane(); i < kScratchWords / 4; i += kWarp) reinterpret_cast<uint4*>(block)[i] = {};
  __syncwarp();

  unsigned any = 0;
#pragma unroll
  for (unsigned word : group) any |= word;
  Choice choice = any ? Choice{kAsItIs, kGroupWords, 0} : Choice{kZeros, 0, 0};
  for_kinds(kinds, [&](auto kind) { kind.improve(group, choice); });
  const int earlier = __shfl_up_sync(kAllLanes, choice.header, 1);
  const bool changes = lane() < groups && (lane() == 0 || choice.header != earlier);
  const unsigned mask = __ballot_sync(kAllLanes, changes);
  const int head = 1 + (__popc(mask) + 3) / 4;
  const Sums fields = scan(choice.field_words), bits = scan(choice.bits);

  if (lane() == 0) block[0] = mask;
  if (changes)
    reinterpret_cast<uint8_t*>(block + 1)[__popc(mask & ((1u << lane()) - 1))] = choice.header;
  unsigned* ours = block + head + fields.before;
  for_kinds(kinds, [&](auto kind) {
    if (kind.has(choice.header))
      kind.write(group, choice.header, ours, block + head + fields.total, bits.before);
  });
  if (choice.field_words == kGroupWords) {
#pragma unroll
    for (int i = 0; i < kGroupWords; ++i) ours[i] = group[i];
  }
  __syncwarp();
  return head + fields.total + (bits.total + 31) / 32;
}

// The bit that follows the first `values` distances, which are in the words [first, end).
__device__ inline int find_distance(const unsigned* block, int first, int end, int values) {
  int word = first, surplus = 0;
  unsigned ones = 0;  // that word's
  for (int seen = 0; first < end; first += kWarp) {
    const unsigned mine = first + lane() < end ? block[first + lane()] : 0;
    const Sums sums = scan(__popc(mine));
    const int reached = seen + sums.before + __popc(mine);
    int found = 0;  // The first lane whose word reaches `values`.
#pragma unroll
    for (int step = kWarp / 2; step; step /= 2)
      if (__shfl_sync(kAllLanes, reached, found + step - 1) < values) found += step;
    const int its_reach = __shfl_sync(kAllLanes, reached, found);
    const unsigned its_ones = __shfl_sync(kAllLanes, mine, found);
    if (seen < values && values <= its_reach)
      word = first + found, ones = its_ones, surplus = its_reach - values;
    seen += sums.total;
  }
  for (; surplus; --surplus) ones ^= 1u << (31 - __clz(ones));
  return 32 * word + 32 - __clz(ones);
}

// The packed block has `words`. Whatever they are, this stays inside the block's scratch.
__device__ inline void unpack(unsigned* block, int words, int groups, unsigned kinds) {
  const unsigned mask = block[0];
  const int nth = __popc(mask << (kWarp - 1 - lane())), head = 1 + (__popc(mask) + 3) / 4;
  const int header = lane() < groups ? reinterpret_cast<uint8_t*>(block)[3 + nth] : kZeros;
  int field_words = header == kZeros ? 0 : kGroupWords, values = 0;
  for_kinds(kinds, [&](auto kind) {
    if (kind.has(header)) field_words = kind.kFieldWords, values = kind.kValues;
  });
  const Sums fields = scan(field_words);
  const int at = find_distance(block, head + fields.total, words, scan(values).before);

  const unsigned* ours = block + head + fields.before;
  Group group = {};
  for_kinds(kinds, [&](auto kind) {
    if (kind.has(header)) kind.read(group, header, ours, block, at);
  });
  if (field_words == kGroupWords) {
#pragma unroll
    for (int i = 0; i < kGroupWords; ++i) group[i] = ours[i];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kGroupWords; i += 4)
    *reinterpret_cast<uint4*>(block + lane() * kGroupWords + i) = {group[i], group[i + 1],
                                                                   group[i + 2], group[i + 3]};
  __syncwarp();
}

}  // namespace hiradix
