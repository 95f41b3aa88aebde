// Spreads a step's values over the larger tensors of a CUDA graph, and resets all their padding.
//
// A replayed graph may have changed any byte, and nothing on the host can tell. So every byte is
// written, but here, at memory speed: the host prepares and sends only the real values.
#include <algorithm>

#include "check.h"
#include "kernels.h"

namespace hiradix {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kTile = 16 * kThreads, kMaxBlocks = 1024;
constexpr size_t kMaxFields = 8;

struct Fields {
  PaddedField fields[kMaxFields];
};

__host__ __device__ int64_t tiles_in_row(const PaddedField& field) {
  return (field.columns + kTile - 1) / kTile;
}

// blockIdx.y picks the field. A block takes one piece of one row at a time.
__global__ void pad_kernel(const __grid_constant__ Fields all) {
  const PaddedField& f = all.fields[blockIdx.y];
  const int64_t in_row = tiles_in_row(f);
  for (int64_t tile = blockIdx.x; tile < f.groups * f.rows * in_row; tile += gridDim.x) {
    const int64_t line = tile / in_row, group = line / f.rows, row = line % f.rows;
    const int64_t first = tile % in_row * kTile, end = min(first + kTile, f.columns);
    const int64_t real = row < f.real_rows ? f.real_columns : 0;
    const int64_t source = (group * f.real_rows + row) * f.real_columns;
    for (int64_t column = first + threadIdx.x; column < end; column += kThreads)
      f.to[line * f.columns + column] = column < real ? f.from[source + column] : f.padding;
  }
}

}  // namespace

void pad_fields(const std::vector<PaddedField>& fields, cudaStream_t stream) {
  if (fields.empty() || fields.size() > kMaxFields)
    throw std::invalid_argument("a launch pads between 1 and 8 fields");
  Fields all{};
  std::copy(fields.begin(), fields.end(), all.fields);
  int64_t tiles = 1;
  for (const PaddedField& f : fields) tiles = std::max(tiles, f.groups * f.rows * tiles_in_row(f));
  pad_kernel<<<dim3(std::min(tiles, kMaxBlocks), fields.size()), kThreads, 0, stream>>>(all);
  check(cudaGetLastError(), "launching the padding kernel");
}

void load_pad_kernel() { load_kernel(pad_kernel); }

}  // namespace hiradix
