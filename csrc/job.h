// A copy as Python holds it. Another thread may still be queueing its later waves.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "check.h"
#include "kernels.h"

namespace hiradix {

class Job {
 public:
  // `waves` has the number of planes in each.
  Job(int device, const std::vector<int>& waves) : shared_(std::make_shared<Shared>()) {
    shared_->device = device;
    for (int planes : waves) {
      if (planes < 1) throw std::invalid_argument("a wave needs a plane");
      shared_->starts.push_back(shared_->starts.back() + planes);
      const bool last = shared_->starts.back() == kPlanes;
      shared_->waves.emplace_back(last ? cudaEventDefault : cudaEventDisableTiming);
    }
    if (shared_->starts.back() != kPlanes) throw std::invalid_argument("the waves miss planes");
  }

  // Orders `stream` after the plane's wave. The CPU waits only until that wave is queued.
  void wait(int plane, cudaStream_t stream) const {
    OnDevice on(shared_->device);
    const auto& starts = shared_->starts;
    const size_t index = std::upper_bound(starts.begin(), starts.end(), plane) - starts.begin() - 1;
    if (const Event* wave = queued(index)) wave->block(stream);
  }

  bool done() const {
    OnDevice on(shared_->device);
    std::lock_guard lock(shared_->mutex);
    if (!shared_->error.empty()) return true;
    return shared_->queued == shared_->waves.size() && shared_->waves.back().passed();
  }

  void synchronize() const {
    OnDevice on(shared_->device);
    if (const Event* last = queued(shared_->waves.size() - 1))
      check(cudaEventSynchronize(last->get()), "cudaEventSynchronize");
  }

  // Throws if the copy failed.
  double seconds() const {
    OnDevice on(shared_->device);
    const Event* last = queued(shared_->waves.size() - 1);
    if (!last) throw std::runtime_error(shared_->error);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, shared_->start.get(), last->get()),
          "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

  // The rest is for the one thread that queues the copy.
  int next_plane() const { return shared_->starts[shared_->queued]; }

  int next_planes() const { return shared_->starts.at(shared_->queued + 1) - next_plane(); }

  void start(cudaStream_t stream) { shared_->start.record(stream); }

  void end_wave(cudaStream_t stream) {
    shared_->waves.at(shared_->queued).record(stream);
    std::lock_guard lock(shared_->mutex);
    ++shared_->queued;
    shared_->changed.notify_all();
  }

  // Nothing of the copy may still be running.
  void fail(const char* cause) {
    std::lock_guard lock(shared_->mutex);
    shared_->error = cause;
    shared_->changed.notify_all();
  }

 private:
  struct Shared {
    int device = 0;
    std::vector<int> starts{0};
    Event start{cudaEventDefault};
    std::vector<Event> waves;
    std::mutex mutex;
    std::condition_variable changed;
    size_t queued = 0;
    std::string error;
  };

  // Null if the copy failed.
  const Event* queued(size_t wave) const {
    const Event* event = &shared_->waves.at(wave);
    std::unique_lock lock(shared_->mutex);
    shared_->changed.wait(lock, [&] { return shared_->queued > wave || !shared_->error.empty(); });
    return shared_->error.empty() ? event : nullptr;
  }

  std::shared_ptr<Shared> shared_;
};

}  // namespace hiradix
