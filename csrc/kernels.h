// The kernels' launchers. All addresses are valid on the current device.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <vector>

namespace hiradix {

constexpr int kPlanes = 16;  // hiradix._base.plans.copies.PLANES

// A buffer's pages on the device, or a piece of each, and its place in a host page. Made by Pools.
struct BufferRef {
  char* base;
  int64_t stride, start, size;
};

struct Pages {
  const BufferRef* buffers;  // in order of start
  int buffer_count;
  const int32_t* numbers;
};

// A component's hiradix._base.plans.host_pages.PageFormat.
struct Format {
  int64_t raw_bytes, longest_bytes;  // of a slice, and of one that packing does not shorten
  uint32_t kinds;                    // a bit for each of hiradix._base.plans.codes.KINDS
  uint32_t planes;                   // a bit for each that this rank copies
};

inline int count_planes(uint32_t planes) { return __builtin_popcount(planes); }

// Consecutive host pages. In a list of runs, `first` counts the pages of the earlier ones.
struct Run {
  int32_t first, index;  // index: of its first page in Pages::numbers
  int64_t offset;        // in the host arena
};

// Where on the host the packed pages from Pages::numbers[index] go on, if they overflow.
struct Spill {
  int32_t index, pages;
  int64_t offset;
};

// On the host, for each plane and for each of a backup's `pages`: the bytes of its packed slice.
struct Sizes {
  int32_t* first;  // of the transfer's first page
  int64_t pages;
};

// Pages [first, first + count) of a list of runs, in the host format. Planes lie plane_bytes
// apart from `base`: on the host all of them, and in a staging buffer only those of format.planes.
// In a staging buffer the slices lie end to end, and on the host at their runs' offsets.
struct Slices {
  Pages pages;
  Format format;
  Sizes sizes;
  const Run* runs;
  const Spill* spills;
  int run_count, spill_count, first, count;
  int warps;   // the most that may work on them, over all planes
  int blocks;  // in each plane. move_pages sets it.
  bool staged, packed;
  char *base, *host;
  int64_t slice_bytes, plane_bytes, host_plane_bytes;
};

void move_pages(bool to_pools, std::vector<Slices> all, cudaStream_t stream);

// Makes the stream let go of its DMA unit for a moment. A wait for an event does not.
void pause_copies(cudaStream_t stream);

// In stream order, without a DMA unit. `from` may be any host memory, and is free on return.
void upload(void* to, const void* from, size_t size, cudaStream_t stream);

// These throw unless the kernels were built for the current device.
void load_move_kernels();
void load_upload_kernels();
void load_write_kernel();
void load_checksum_kernel();
void load_pad_kernel();

// `to` is (groups, rows, columns) of words. It gets `from`, which is (groups, real_rows,
// real_columns), in the first rows and columns of each group, and `padding` everywhere else.
struct PaddedField {
  int32_t* to;
  const int32_t* from;
  int64_t groups, rows, columns, real_rows, real_columns;
  int32_t padding;
};

void pad_fields(const std::vector<PaddedField>& fields, cudaStream_t stream);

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
void checksum_pages(Pages pages, int64_t count, uint64_t* sums, cudaStream_t stream);

}  // namespace hiradix
