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
#include <memory>
#include <utility>
#include <vector>

#include "check.h"
#include "kernels.h"

namespace hiradix {

// One component's share of a copy. `pages.numbers` has the runs' pages, then the fragments'.
struct Transfer {
  Pages pages;
  int64_t slice_bytes;
  std::vector<std::pair<int64_t, int64_t>> runs;  // host offset, pages
  const int64_t* fragment_offsets;                // on the device
  int64_t fragments;
};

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
  Mover(int device, bool restore, cudaStream_t dma, cudaStream_t kernels, char* ring,
        int64_t stage_bytes, int stages, char* host, int64_t plane_bytes);
  Mover(const Mover&) = delete;

  // The pools are touched after the work on `streams`, and each plane after `after` is done with
  // it. If this throws, what it had queued has ended.
  std::unique_ptr<Job> submit(const std::vector<Transfer>& transfers, int planes_per_wave,
                              const std::vector<cudaStream_t>& streams, const Job* after);

 private:
  struct Stage {
    char* memory;
    Event filled{}, drained{};
  };
  struct Pieces {
    std::vector<void*> staged, host;
    std::vector<size_t> sizes;
  };

  void queue_runs(const Transfer& transfer, int first_plane, int planes);
  void queue_fragments(const Transfer& transfer, int first_plane, int planes);
  void queue_dma(Pieces& pieces);

  int device_, stage_blocks_ = 0;
  bool restore_;
  cudaStream_t dma_, kernels_, first_, last_;
  int64_t stage_bytes_, plane_bytes_;
  char* host_;
  std::vector<Stage> stages_;
  size_t next_stage_ = 0;
  Event handover_;
};

}  // namespace hiradix
