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

bool Job::done() const { return waves_.back().passed(); }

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
             int64_t stage_bytes, int stages, int64_t dma_bytes, char* host, int64_t plane_bytes)
    : device_(device),
      restore_(restore),
      dma_(dma),
      kernels_(kernels),
      first_(restore ? dma : kernels),
      last_(restore ? kernels : dma),
      stage_bytes_(stage_bytes),
      dma_bytes_(dma_bytes),
      plane_bytes_(plane_bytes),
      host_(host) {
  OnDevice on(device_);
  for (int i = 0; i < stages; ++i) stages_.push_back({ring + i * stage_bytes});
  // Wide and short: such a kernel fits between GEMMs, where a narrow one falls behind.
  check(cudaDeviceGetAttribute(&stage_blocks_, cudaDevAttrMultiProcessorCount, device_),
        "cudaDeviceGetAttribute");
  stage_blocks_ *= 2;
}

struct Mover::Submission {
  const std::vector<Transfer>& transfers;
  int planes;  // in each wave
  const std::vector<cudaStream_t>& streams;
  const Resolve& resolve;
  std::vector<Run> runs{};
  std::vector<List> lists{};
  std::vector<uintptr_t> addresses{};  // empty until the first kernel
};

std::unique_ptr<Job> Mover::submit(const std::vector<Transfer>& transfers, int planes_per_wave,
                                   const std::vector<cudaStream_t>& streams, const Job* after,
                                   const Resolve& resolve) {
  if (planes_per_wave < 1 || kPlanes % planes_per_wave)
    throw std::invalid_argument("planes_per_wave must divide the number of planes");
  OnDevice on(device_);
  Submission work{transfers, planes_per_wave, streams, resolve};
  sort_runs(work);
  auto job = std::make_unique<Job>(device_, planes_per_wave);
  try {
    job->start_.record(dma_);
    for (int plane = 0; plane < kPlanes; plane += planes_per_wave) {
      const int end = plane + planes_per_wave;
      if (after) {
        after->wait(end - 1, dma_);
        after->wait(end - 1, kernels_);
      }
      for (const List& list : work.lists) {
        if (list.staged)
          queue_staged(work, list, plane);
        else
          launch(work, list,
                 {nullptr, 0, 0, list.pages, false, host_ + plane * plane_bytes_, list.slice_bytes,
                  plane_bytes_, plane, planes_per_wave});
      }
      if (work.lists.empty() || !work.lists.back().staged) {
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

// Joins neighbouring extents, and lists all long runs before all fragments.
void Mover::sort_runs(Submission& work) const {
  for (bool staged : {true, false}) {
    for (size_t t = 0; t < work.transfers.size(); ++t) {
      const auto& extents = work.transfers[t].extents;
      List list{t, work.runs.size(), 0, 0, 0, staged};
      int32_t index = 0;
      for (size_t i = 0; i < extents.size();) {
        auto [offset, pages, slice] = extents[i];
        while (++i < extents.size() && std::get<0>(extents[i]) == offset + pages * slice)
          pages += std::get<1>(extents[i]);
        if (staged == (pages * slice >= dma_bytes_ && slice * work.planes <= stage_bytes_)) {
          work.runs.push_back({list.pages, index, offset});
          list.pages += pages;
          list.slice_bytes = slice;
        }
        index += pages;
      }
      list.end = work.runs.size();
      if (list.pages) work.lists.push_back(list);
    }
  }
}

void Mover::queue_staged(Submission& work, const List& list, int first_plane) {
  const int64_t slice = list.slice_bytes;
  // Equal shares: a last stage that is nearly empty would waste a place in the ring.
  const int most = stage_bytes_ / (slice * work.planes), stages = (list.pages + most - 1) / most;
  const int share = (list.pages + stages - 1) / stages;
  std::vector<void*> staged, host;
  std::vector<size_t> sizes;
  size_t run = list.begin;
  for (int first = 0; first < list.pages; first += share) {
    Stage& stage = stages_[next_stage_++ % stages_.size()];
    const int count = std::min(share, list.pages - first);
    const Slices slices{nullptr,      0,     first,         count,       true,
                        stage.memory, slice, count * slice, first_plane, work.planes};

    staged.clear(), host.clear(), sizes.clear();
    for (int page = first; page < first + count;) {
      const Run& from = work.runs[run];
      const int run_end = run + 1 < list.end ? work.runs[run + 1].first : list.pages;
      const int end = std::min(run_end, first + count);
      for (int p = 0; p < work.planes; ++p) {
        staged.push_back(stage.memory + p * slices.plane_bytes + (page - first) * slice);
        host.push_back(host_ + (first_plane + p) * plane_bytes_ + from.offset +
                       (page - from.first) * slice);
        sizes.push_back((end - page) * slice);
      }
      page = end;
      run += end == run_end;
    }

    stage.drained.block(first_);
    if (restore_)
      copy_pieces(staged.data(), host.data(), sizes.data(), sizes.size(), dma_);
    else
      launch(work, list, slices);
    stage.filled.record(first_);
    stage.filled.block(last_);
    if (restore_)
      launch(work, list, slices);
    else
      copy_pieces(host.data(), staged.data(), sizes.data(), sizes.size(), dma_);
    stage.drained.record(last_);
  }
}

// Fills in the runs of `slices`.
void Mover::launch(Submission& work, const List& list, Slices slices) {
  if (work.addresses.empty()) {
    work.addresses = work.resolve();
    if (work.addresses.size() != work.transfers.size() + 1)
      throw std::invalid_argument("resolve must give an address for each transfer, and one more");
    // Only kernels touch the pools, so a restore's DMA may start while a forward still runs.
    for (cudaStream_t stream : work.streams) {
      handover_.record(stream);
      handover_.block(kernels_);
    }
    upload(reinterpret_cast<Run*>(work.addresses.back()), work.runs.data(),
           work.runs.size() * sizeof(Run), kernels_);
  }
  Pages pages = work.transfers[list.transfer].pages;
  pages.numbers = reinterpret_cast<const int32_t*>(work.addresses[list.transfer]);
  slices.runs = reinterpret_cast<const Run*>(work.addresses.back()) + list.begin;
  slices.run_count = list.end - list.begin;
  move_pages(restore_, pages, slices, list.staged ? stage_blocks_ : kFragmentBlocks, kernels_);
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
