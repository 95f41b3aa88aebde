// Queues copies between the pools and the host arena, in one direction.
//
// Only DMA reaches link speed and keeps it beside GEMMs, but only in runs far longer than a page
// of one buffer. So long host runs go through a ring of staging buffers in device memory:
//
//   restore:  host --DMA--> staging buffer --kernel--> pools
//   backup:   pools --kernel--> staging buffer --DMA--> host
//
// with DMA and kernels on a stream each. For fragments the kernel touches the host itself.
//
// Two measured costs fix the rest. Only one kernel gets the GPU between two GEMMs, so a staging
// buffer is large and has one launch for all components and fragments. A DMA piece takes a
// microsecond to queue, so the caller queues only the first wave, and a thread the others.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <optional>
#include <tuple>
#include <vector>

#include "check.h"
#include "job.h"
#include "kernels.h"

namespace hiradix {

constexpr int kPacked = 1;  // hiradix._base.plans.copies.PACKED
constexpr size_t kExtentBytes = sizeof(Run) + sizeof(Spill);

// One component's share of a copy: its host extents, in the order of its page numbers.
struct Transfer {
  Pages pages;
  int64_t page_count;
  Format format;
  Sizes sizes;
  // hiradix._base.plans.copies.Extent: the offset, pages, stride and format, and the spill's offset
  // and stride.
  std::vector<std::tuple<int64_t, int32_t, int64_t, int, int64_t, int64_t>> extents;
};

// Gives device addresses: each transfer's page numbers, and then kExtentBytes for each extent.
// It is called on the caller's thread, but late, so that a restore's first DMA hides its cost.
using Resolve = std::function<std::vector<uintptr_t>()>;

// DMA of `count` pieces, in one call where CUDA has one. Not on the legacy default stream.
void copy_pieces(void** to, void** from, size_t* sizes, size_t count, cudaStream_t stream);

class Mover {
 public:
  struct Setup {
    int device;
    bool restore;
    cudaStream_t dma, kernels;
    char *ring, *host;
    int64_t staging_buffers, staging_bytes, chunks, plane_bytes;
    int64_t dma_bytes;  // Runs shorter than this in one plane are fragments.
  };

  explicit Mover(const Setup& setup);
  Mover(const Mover&) = delete;

  // The pools are touched after the work on `streams`, and each plane after `after` is done with
  // it. If this throws, what it had queued has ended. Extents that do not fit the arena or their
  // pages give std::invalid_argument.
  Job submit(std::vector<Transfer> transfers, const std::vector<int>& waves,
             const std::vector<cudaStream_t>& streams, const Job* after, const Resolve& resolve);

  // Waits until every wave of every copy is on its stream.
  void finish_queueing() const;

  // Waits until they have ended too, also those of a copy whose Job was lost.
  void drain() const;

 private:
  struct StagingBuffer {
    char* memory;
    Event filled{}, drained{};
  };
  // A transfer's long runs or its fragments, of one format and stride, as a range of the copy's
  // runs.
  struct List {
    size_t transfer, begin, end;
    int pages;
    int64_t slice_bytes;
    bool packed;
  };
  // Pages [first, first + count) of a list, in a staging buffer or, if that is null, on the host.
  struct Share {
    const List* list;
    int first, count;
    char* staged;
  };
  struct Work;

  void require_fit(const Transfer& transfer) const;
  void list_transfer(Work& work, size_t transfer) const;
  void list_runs(Work& work, List list, bool staged) const;
  void queue_wave(Work& work);
  void queue_staging(Work& work, StagingBuffer& staging, const std::vector<Share>& shares);
  void queue_dma(const Work& work, const std::vector<Share>& shares);
  void launch(Work& work, const std::vector<Share>& shares);
  void wait_for_streams() const;

  const Setup setup_;
  const cudaStream_t first_, last_;
  int staging_warps_ = 0;
  std::vector<StagingBuffer> ring_;
  size_t next_staging_ = 0;
  Event handover_;
  std::future<void> thread_;  // Last, so that it is joined before the rest is destroyed.
};

}  // namespace hiradix
