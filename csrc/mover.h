// Queues copies between the pools and the host arena, in one direction.
//
// Only DMA reaches link speed and keeps it beside GEMMs, but only in runs far longer than a page
// of one buffer. So long host runs go through a ring of stages in device memory:
//
//   restore:  host --DMA--> stage --kernel--> pools
//   backup:   pools --kernel--> stage --DMA--> host
//
// with DMA and kernels on a stream each. Fragments go by a kernel that touches the host itself.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <tuple>
#include <vector>

#include "check.h"
#include "kernels.h"

namespace hiradix {

// One component's share of a copy: its host extents, in the order of its page numbers.
struct Transfer {
  Pages pages;
  std::vector<std::tuple<int64_t, int32_t, int64_t>> extents;  // hiradix.plans.Extent
};

// Gives device addresses: each transfer's page numbers, and then a Run's room for each extent.
// It is called as late as can be, so that a restore's first DMA hides its cost.
using Resolve = std::function<std::vector<uintptr_t>()>;

// DMA of `count` pieces, in one call where CUDA has one. Not on the legacy default stream.
void copy_pieces(void** to, void** from, size_t* sizes, size_t count, cudaStream_t stream);

class Job {
 public:
  Job(int device, int planes_per_wave) : device_(device), planes_per_wave_(planes_per_wave) {}
  Job(const Job&) = delete;
  void wait(int plane, cudaStream_t stream) const;
  bool done() const;
  void synchronize() const;
  double seconds() const;

 private:
  friend class Mover;
  int device_, planes_per_wave_;
  Event start_{cudaEventDefault};
  std::vector<Event> waves_;
};

class Mover {
 public:
  // Runs shorter than `dma_bytes` in one plane are fragments.
  Mover(int device, bool restore, cudaStream_t dma, cudaStream_t kernels, char* ring,
        int64_t stage_bytes, int stages, int64_t dma_bytes, char* host, int64_t plane_bytes);
  Mover(const Mover&) = delete;

  // The pools are touched after the work on `streams`, and each plane after `after` is done with
  // it. If this throws, what it had queued has ended.
  std::unique_ptr<Job> submit(const std::vector<Transfer>& transfers, int planes_per_wave,
                              const std::vector<cudaStream_t>& streams, const Job* after,
                              const Resolve& resolve);

 private:
  struct Stage {
    char* memory;
    Event filled{}, drained{};
  };
  // A transfer's long runs or its fragments, as a range of the submission's runs.
  struct List {
    size_t transfer, begin, end;
    int pages;
    int64_t slice_bytes;
    bool staged;
  };
  struct Submission;

  void sort_runs(Submission& work) const;
  void queue_staged(Submission& work, const List& list, int first_plane);
  void launch(Submission& work, const List& list, Slices slices);

  int device_, stage_blocks_ = 0;
  bool restore_;
  cudaStream_t dma_, kernels_, first_, last_;
  int64_t stage_bytes_, dma_bytes_, plane_bytes_;
  char* host_;
  std::vector<Stage> stages_;
  size_t next_stage_ = 0;
  Event handover_;
};

}  // namespace hiradix
