#include "mover.h"

#include <algorithm>

namespace hiradix {
namespace {

// Enough to fill the link. A kernel that touches the host holds its blocks for the whole copy.
constexpr int kFragmentBlocks = 16;

}  // namespace

void Job::wait(int plane, cudaStream_t stream) const {
  OnDevice on(device_);
  waves_.at(plane / planes_per_wave_).block(stream);
}

bool Job::done() const {
  const cudaError_t status = cudaEventQuery(waves_.back().get());
  if (status != cudaErrorNotReady) check(status, "cudaEventQuery");
  return status == cudaSuccess;
}

void Job::synchronize() const {
  check(cudaEventSynchronize(waves_.back().get()), "cudaEventSynchronize");
}

double Job::seconds() const {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start_.get(), waves_.back().get()),
        "cudaEventElapsedTime");
  return milliseconds / 1e3;
}

Mover::Mover(int device, bool restore, cudaStream_t dma, cudaStream_t kernels, char* ring,
             int64_t stage_bytes, int stages, char* host, int64_t plane_bytes)
    : device_(device),
      restore_(restore),
      dma_(dma),
      kernels_(kernels),
      first_(restore ? dma : kernels),
      last_(restore ? kernels : dma),
      stage_bytes_(stage_bytes),
      plane_bytes_(plane_bytes),
      host_(host) {
  OnDevice on(device_);
  for (int i = 0; i < stages; ++i) stages_.push_back({ring + i * stage_bytes});
  // Wide and short: such a kernel fits between GEMMs, where a narrow one falls behind.
  check(cudaDeviceGetAttribute(&stage_blocks_, cudaDevAttrMultiProcessorCount, device_),
        "cudaDeviceGetAttribute");
  stage_blocks_ *= 2;
}

std::unique_ptr<Job> Mover::submit(const std::vector<Transfer>& transfers, int planes_per_wave,
                                   const std::vector<cudaStream_t>& streams, const Job* after) {
  if (planes_per_wave < 1 || kPlanes % planes_per_wave)
    throw std::invalid_argument("planes_per_wave must divide the number of planes");
  OnDevice on(device_);
  auto job = std::make_unique<Job>(device_, planes_per_wave);
  try {
    // Only kernels touch the pools, so a restore's DMA can start while a forward still runs.
    for (cudaStream_t stream : streams) {
      handover_.record(stream);
      handover_.block(kernels_);
    }
    job->start_.record(first_);
    for (int plane = 0; plane < kPlanes; plane += planes_per_wave) {
      const int end = plane + planes_per_wave;
      if (after) {
        after->wait(end - 1, dma_);
        after->wait(end - 1, kernels_);
      }
      bool fragments = false;
      for (const Transfer& transfer : transfers) queue_runs(transfer, plane, planes_per_wave);
      for (const Transfer& transfer : transfers) {
        queue_fragments(transfer, plane, planes_per_wave);
        fragments |= transfer.fragments > 0;
      }
      if (fragments || transfers.empty()) {
        handover_.record(first_);
        handover_.block(last_);
      }
      job->waves_.emplace_back(end == kPlanes ? cudaEventDefault : cudaEventDisableTiming);
      job->waves_.back().record(last_);
    }
  } catch (...) {
    // The planner will reuse both ends. These fail only if the GPU has stopped for good.
    cudaStreamSynchronize(dma_);
    cudaStreamSynchronize(kernels_);
    throw;
  }
  return job;
}

void Mover::queue_runs(const Transfer& transfer, int first_plane, int planes) {
  const int64_t slice = transfer.slice_bytes, total = transfer.pages.count - transfer.fragments;
  const int64_t per_stage = stage_bytes_ / (slice * planes);
  if (total && !per_stage) throw std::invalid_argument("a page does not fit in a stage");
  auto run = transfer.runs.begin();
  int64_t in_run = 0;
  Pieces pieces;
  for (int64_t done = 0; done < total; done += per_stage) {
    Stage& stage = stages_[next_stage_++ % stages_.size()];
    Pages pages = transfer.pages;
    pages.numbers += done;
    pages.count = std::min(per_stage, total - done);
    const Slices staged{stage.memory, nullptr, slice, pages.count * slice, first_plane, planes};

    for (int64_t page = 0; page < pages.count;) {
      const int64_t count = std::min(run->second - in_run, pages.count - page);
      for (int p = 0; p < planes; ++p) {
        pieces.staged.push_back(stage.memory + p * staged.plane_bytes + page * slice);
        pieces.host.push_back(host_ + (first_plane + p) * plane_bytes_ + run->first +
                              in_run * slice);
        pieces.sizes.push_back(count * slice);
      }
      page += count;
      if ((in_run += count) == run->second) ++run, in_run = 0;
    }

    stage.drained.block(first_);
    restore_ ? queue_dma(pieces) : move_pages(false, pages, staged, stage_blocks_, kernels_);
    stage.filled.record(first_);
    stage.filled.block(last_);
    restore_ ? move_pages(true, pages, staged, stage_blocks_, kernels_) : queue_dma(pieces);
    stage.drained.record(last_);
  }
}

void Mover::queue_fragments(const Transfer& transfer, int first_plane, int planes) {
  if (!transfer.fragments) return;
  Pages pages = transfer.pages;
  pages.numbers += pages.count - transfer.fragments;
  pages.count = transfer.fragments;
  char* base = host_ + first_plane * plane_bytes_;
  move_pages(
      restore_, pages,
      {base, transfer.fragment_offsets, transfer.slice_bytes, plane_bytes_, first_plane, planes},
      kFragmentBlocks, kernels_);
}

// Empties `pieces`.
void Mover::queue_dma(Pieces& pieces) {
  auto& to = restore_ ? pieces.staged : pieces.host;
  auto& from = restore_ ? pieces.host : pieces.staged;
  copy_pieces(to.data(), from.data(), pieces.sizes.data(), to.size(), dma_);
  to.clear(), from.clear(), pieces.sizes.clear();
}

void copy_pieces(void** to, void** from, size_t* sizes, size_t count, cudaStream_t stream) {
#if CUDART_VERSION >= 12080
  static const bool batched = [] {
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
    return driver >= 12080;
  }();
  if (batched && count > 1) {
    cudaMemcpyAttributes attributes{};
    // Any laxer order lets the copy read its source before the stream's waits have fired.
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    size_t first = 0;
#if CUDART_VERSION >= 13000
    const auto status =
        cudaMemcpyBatchAsync(to, from, sizes, count, &attributes, &first, 1, stream);
#else
    size_t failed = 0;
    const auto status =
        cudaMemcpyBatchAsync(to, from, sizes, count, &attributes, &first, 1, &failed, stream);
#endif
    return check(status, "cudaMemcpyBatchAsync");
  }
#endif
  for (size_t i = 0; i < count; ++i)
    check(cudaMemcpyAsync(to[i], from[i], sizes[i], cudaMemcpyDefault, stream), "cudaMemcpyAsync");
}

}  // namespace hiradix
