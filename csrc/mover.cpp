#include "mover.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <string>

namespace hiradix {
namespace {

// Enough to fill the link. A kernel that touches the host holds its warps for the whole copy.
// Unpacking needs more, as it must read a block's place before it can read the block.
constexpr int kFragmentWarps = 256, kPackedFragmentWarps = 512;

}  // namespace

struct Mover::Work {
  std::vector<Transfer> transfers;
  int most_planes;  // in any wave
  Job job;
  std::optional<Job> after{};
  std::vector<Run> runs{};
  std::vector<Spill> spills{};
  std::vector<size_t> spill_starts{0};  // by transfer
  std::vector<List> long_runs{}, fragments{};
  std::function<void(Work&)> resolve{};  // Null once it has set the next two.
  std::vector<Event> producers{};
  Run* runs_on_device = nullptr;
  bool launched = false;

  Spill* spills_on_device() const { return reinterpret_cast<Spill*>(runs_on_device + runs.size()); }

  // The list's planes in the wave that is being queued.
  uint32_t planes_of(const List& list) const {
    const uint32_t wave = ((1u << job.next_planes()) - 1) << job.next_plane();
    return transfers[list.transfer].format.planes & wave;
  }

  int64_t page_bytes(const List& list) const {
    return list.slice_bytes * count_planes(planes_of(list));
  }
};

Mover::Mover(const Setup& setup)
    : setup_(setup),
      first_(setup.restore ? setup.dma : setup.kernels),
      last_(setup.restore ? setup.kernels : setup.dma) {
  for (int i = 0; i < setup.staging_buffers; ++i)
    ring_.push_back({setup.ring + i * setup.staging_bytes});
  OnDevice on(setup.device);
  // Wide and short: such a kernel fits between GEMMs, where a narrow one falls behind.
  check(cudaDeviceGetAttribute(&staging_warps_, cudaDevAttrMultiProcessorCount, setup.device),
        "cudaDeviceGetAttribute");
  staging_warps_ *= 32;
}

Job Mover::submit(std::vector<Transfer> transfers, const std::vector<int>& waves,
                  const std::vector<cudaStream_t>& streams, const Job* after,
                  const Resolve& resolve) {
  for (const Transfer& transfer : transfers) require_fit(transfer);
  OnDevice on(setup_.device);
  const Job job(setup_.device, waves);
  Work work{std::move(transfers), *std::max_element(waves.begin(), waves.end()), job};
  if (after) work.after = *after;
  for (size_t t = 0; t < work.transfers.size(); ++t) list_transfer(work, t);
  work.resolve = [&](Work& self) {
    const std::vector<uintptr_t> addresses = resolve();
    for (size_t t = 0; t < self.transfers.size(); ++t)
      self.transfers[t].pages.numbers = reinterpret_cast<int32_t*>(addresses.at(t));
    self.runs_on_device = reinterpret_cast<Run*>(addresses.at(self.transfers.size()));
    for (cudaStream_t stream : streams) self.producers.emplace_back().record(stream);
  };
  try {
    if (!thread_.valid() || thread_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
      queue_wave(work);
    if (work.resolve) std::exchange(work.resolve, nullptr)(work);
    if (job.next_plane() == kPlanes) return job;
    // Each thread first joins the one before it, which keeps the copies in order.
    thread_ = std::async(std::launch::async,
                         [this, work = std::move(work), earlier = std::move(thread_)]() mutable {
                           if (earlier.valid()) earlier.get();
                           try {
                             OnDevice on(setup_.device);
                             while (work.job.next_plane() < kPlanes) queue_wave(work);
                           } catch (const std::exception& error) {
                             wait_for_streams();
                             work.job.fail(error.what());
                           }
                         });
  } catch (...) {
    // An interrupt of `resolve` may leave a staging buffer half filled. Its next user starts anew.
    wait_for_streams();
    throw;
  }
  return job;
}

void Mover::finish_queueing() const {
  if (thread_.valid()) thread_.wait();
}

void Mover::drain() const {
  finish_queueing();
  wait_for_streams();
}

// The planner will reuse both ends of a failed copy. These fail only if the GPU has stopped.
void Mover::wait_for_streams() const {
  OnDevice on(setup_.device, std::nothrow);
  cudaStreamSynchronize(setup_.dma);
  cudaStreamSynchronize(setup_.kernels);
}

// The kernels and DMA check no address. This is not in Python, as a copy may have an extent for
// every token.
void Mover::require_fit(const Transfer& transfer) const {
  using std::to_string;
  const int64_t plane = setup_.plane_bytes, chunk = plane * kPlanes;
  const auto require_inside = [&](int64_t offset, int64_t pages, int64_t stride) {
    if (offset < 0 || offset >= setup_.chunks * chunk || pages < 0 || stride < 0 ||
        stride > plane || offset % chunk + pages * stride > plane)
      throw std::invalid_argument(to_string(pages) + " pages of " + to_string(stride) +
                                  " bytes at " + to_string(offset) +
                                  " are not inside a plane of the arena");
  };
  int64_t count = 0;
  for (auto [offset, pages, stride, format, spill, spill_stride] : transfer.extents) {
    if (format == kPacked ? !transfer.format.kinds : stride != transfer.format.raw_bytes)
      throw std::invalid_argument("its host pages have " + to_string(stride) +
                                  (format == kPacked ? " packed" : "") +
                                  " bytes in a plane, but the pools' have " +
                                  to_string(transfer.format.raw_bytes) + " raw ones");
    require_inside(offset, pages, stride);
    if (spill_stride) require_inside(spill, pages, spill_stride);
    count += pages;
  }
  if (count != transfer.page_count)
    throw std::invalid_argument("it pairs " + to_string(transfer.page_count) +
                                " device pages with " + to_string(count) + " host pages");
}

void Mover::list_transfer(Work& work, size_t transfer) const {
  std::set<std::pair<int64_t, bool>> shapes;
  int32_t index = 0;
  for (auto [offset, pages, slice, format, spill, spill_stride] :
       work.transfers[transfer].extents) {
    shapes.insert({slice, format == kPacked});
    if (spill_stride) work.spills.push_back({index, pages, spill});
    index += pages;
  }
  work.spill_starts.push_back(work.spills.size());
  for (bool staged : {true, false})
    for (auto [slice, packed] : shapes)
      list_runs(work, {transfer, work.runs.size(), 0, 0, slice, packed}, staged);
}

// Joins neighbouring extents, and fills the empty `list` with those that belong in it.
void Mover::list_runs(Work& work, List list, bool staged) const {
  const Transfer& transfer = work.transfers[list.transfer];
  const auto& extents = transfer.extents;
  const int planes = std::min(count_planes(transfer.format.planes), work.most_planes);
  const int64_t slice = list.slice_bytes;
  const auto belongs = [&](size_t i) {
    return std::get<2>(extents[i]) == slice && (std::get<3>(extents[i]) == kPacked) == list.packed;
  };
  int32_t index = 0;
  for (size_t i = 0; i < extents.size();) {
    const bool ours = belongs(i);
    const int64_t offset = std::get<0>(extents[i]);
    int32_t pages = std::get<1>(extents[i]);
    while (++i < extents.size() && ours && belongs(i) &&
           std::get<0>(extents[i]) == offset + pages * slice)
      pages += std::get<1>(extents[i]);
    const bool fits = slice * planes <= setup_.staging_bytes;
    if (ours && staged == (fits && pages * slice >= setup_.dma_bytes)) {
      work.runs.push_back({list.pages, index, offset});
      list.pages += pages;
    }
    index += pages;
  }
  list.end = work.runs.size();
  if (list.pages) (staged ? work.long_runs : work.fragments).push_back(list);
}

void Mover::queue_wave(Work& work) {
  const int plane = work.job.next_plane(), planes = work.job.next_planes();
  if (work.after)
    for (cudaStream_t stream : {setup_.dma, setup_.kernels})
      work.after->wait(plane + planes - 1, stream);
  if (plane == 0) work.job.start(setup_.dma);

  // Fill the staging buffers about equally: a last one that is nearly empty would waste a launch.
  int64_t total = 0, page = 0;
  for (const List& list : work.long_runs) {
    total += list.pages * work.page_bytes(list);
    page = std::max(page, work.page_bytes(list));
  }
  const int64_t limit =
      std::min(setup_.staging_bytes, total / (total / setup_.staging_bytes + 1) + page);

  std::vector<Share> shares;
  StagingBuffer* staging = nullptr;
  int64_t used = 0;
  for (const List& list : work.long_runs) {
    const int64_t page_bytes = work.page_bytes(list);
    for (int first = 0; page_bytes && first < list.pages;) {
      if (!staging || used + page_bytes > limit) {
        if (staging) queue_staging(work, *staging, std::exchange(shares, {}));
        staging = &ring_[next_staging_++ % ring_.size()];
        used = 0;
      }
      const int count = std::min<int64_t>((limit - used) / page_bytes, list.pages - first);
      shares.push_back({&list, first, count, staging->memory + used});
      first += count;
      used += count * page_bytes;
    }
  }
  for (const List& list : work.fragments)
    if (work.planes_of(list)) shares.push_back({&list, 0, list.pages, nullptr});
  if (staging) {
    queue_staging(work, *staging, shares);
  } else {
    launch(work, shares);
    handover_.record(first_);
    handover_.block(last_);
  }
  work.job.end_wave(last_);
}

void Mover::queue_staging(Work& work, StagingBuffer& staging, const std::vector<Share>& shares) {
  staging.drained.block(first_);
  setup_.restore ? queue_dma(work, shares) : launch(work, shares);
  staging.filled.record(first_);
  // A DMA unit serves one stream until that has to wait. Without a pause, a server's read of
  // one number from the GPU would wait for every backup that is queued.
  if (!setup_.restore) pause_copies(setup_.dma);
  staging.filled.block(last_);
  setup_.restore ? launch(work, shares) : queue_dma(work, shares);
  staging.drained.record(last_);
}

void Mover::queue_dma(const Work& work, const std::vector<Share>& shares) {
  std::vector<void*> staged, host;
  std::vector<size_t> sizes;
  for (const auto& [list, first, count, memory] : shares) {
    const int64_t slice = list->slice_bytes;
    const uint32_t planes = work.planes_of(*list);
    for (size_t r = list->begin; memory && r < list->end; ++r) {
      const Run& run = work.runs[r];
      const int begin = std::max(run.first, first);
      const int end =
          std::min(r + 1 < list->end ? work.runs[r + 1].first : list->pages, first + count);
      for (int p = 0, nth = 0; begin < end && planes >> p; ++p) {
        if (!(planes >> p & 1)) continue;
        staged.push_back(memory + (nth++ * count + begin - first) * slice);
        host.push_back(setup_.host + p * setup_.plane_bytes + run.offset +
                       (begin - run.first) * slice);
        sizes.push_back((end - begin) * slice);
      }
    }
  }
  auto &to = setup_.restore ? staged : host, &from = setup_.restore ? host : staged;
  copy_pieces(to.data(), from.data(), sizes.data(), sizes.size(), setup_.dma);
}

void Mover::launch(Work& work, const std::vector<Share>& shares) {
  if (!std::exchange(work.launched, true)) {
    if (work.resolve) std::exchange(work.resolve, nullptr)(work);
    // Only kernels touch the pools, so a restore's DMA may start while a forward still runs.
    for (const Event& producer : work.producers) producer.block(setup_.kernels);
    upload(work.runs_on_device, work.runs.data(), work.runs.size() * sizeof(Run), setup_.kernels);
    if (const size_t size = work.spills.size() * sizeof(Spill))
      upload(work.spills_on_device(), work.spills.data(), size, setup_.kernels);
  }
  std::vector<Slices> slices;
  for (const auto& [list, first, count, staged] : shares) {
    Slices& share = slices.emplace_back();
    const Transfer& transfer = work.transfers[list->transfer];
    share.pages = transfer.pages;
    share.format = transfer.format;
    share.format.planes = work.planes_of(*list);
    share.sizes = transfer.sizes;
    share.spills = work.spills_on_device() + work.spill_starts[list->transfer];
    share.spill_count = work.spill_starts[list->transfer + 1] - work.spill_starts[list->transfer];
    share.runs = work.runs_on_device + list->begin;
    share.run_count = list->end - list->begin;
    share.first = first;
    share.count = count;
    share.slice_bytes = list->slice_bytes;
    share.packed = list->packed;
    share.staged = staged;
    share.base = staged ? staged : setup_.host;
    share.plane_bytes = staged ? count * list->slice_bytes : setup_.plane_bytes;
    share.host = setup_.host;
    share.host_plane_bytes = setup_.plane_bytes;
    share.warps = staged ? staging_warps_ : list->packed ? kPackedFragmentWarps : kFragmentWarps;
  }
  move_pages(setup_.restore, std::move(slices), setup_.kernels);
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
