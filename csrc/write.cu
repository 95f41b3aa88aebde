// Stores a step's new rows in their slots.
//
// A captured graph fixes the launch size, so the number of real tokens is read from device
// memory. Rows beyond it are skipped whatever their slots say: a model may have changed those.
#include <algorithm>

#include "bytes.cuh"
#include "check.h"
#include "kernels.h"

namespace hiradix {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 4096;

__global__ void write_kernel(RowWrite w, int64_t row_units) {
  const int64_t total = min(w.tokens, int64_t{*w.real_tokens}) * row_units;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < total; i += gridDim.x * kThreads) {
    const int64_t token = i / row_units, offset = i % row_units * kUnit;
    const int64_t slot = w.slots[token];
    const int64_t page = slot / w.page_size, in_page = slot % w.page_size;
    if (page < 1 || page >= w.pool_pages || in_page % w.period != w.phase) continue;
    const int size = unit_bytes(w.row_bytes - offset);
    store_unit(w.pool + page * w.page_stride + in_page / w.period * w.row_bytes + offset, size,
               load_unit(w.source + token * w.source_stride + offset, size));
  }
}

}  // namespace

void write_rows(RowWrite write, cudaStream_t stream) {
  const int64_t row_units = (write.row_bytes + kUnit - 1) / kUnit;
  const int64_t blocks = (write.tokens * row_units + kThreads - 1) / kThreads;
  if (blocks == 0) return;
  write_kernel<<<std::min(blocks, kMaxBlocks), kThreads, 0, stream>>>(write, row_units);
  check(cudaGetLastError(), "launching the write kernel");
}

void load_write_kernel() { load_kernel(write_kernel); }

}  // namespace hiradix
