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
  Job(int device, const std::vector<int>& waves) : state_(std::make_shared<State>()) {
    state_->device = device;
    for (int planes : waves) {
      if (planes < 1) throw std::invalid_argument("a wave needs a plane");
      state_->starts.push_back(state_->starts.back() + planes);
      const bool last = state_->starts.back() == kPlanes;
      state_->waves.emplace_back(last ? cudaEventDefault : cudaEventDisableTiming);
    }
    if (state_->starts.back() != kPlanes) throw std::invalid_argument("the waves miss planes");
  }

  // Orders `stream` after the plane's wave. The CPU waits only until that wave is queued.
  void wait(int plane, cudaStream_t stream) const {
    OnDevice on(state_->device);
    const auto& starts = state_->starts;
    const size_t index = std::upper_bound(starts.begin(), starts.end(), plane) - starts.begin() - 1;
    if (const Event* wave = queued(index)) wave->block(stream);
  }

  bool done() const {
    OnDevice on(state_->device);
    std::lock_guard lock(state_->mutex);
    if (!state_->error.empty()) return true;
    return state_->queued == state_->waves.size() && state_->waves.back().passed();
  }

  void synchronize() const {
    OnDevice on(state_->device);
    if (const Event* last = queued(state_->waves.size() - 1))
      check(cudaEventSynchronize(last->get()), "cudaEventSynchronize");
  }

  // Throws if the copy failed.
  double seconds() const {
    OnDevice on(state_->device);
    const Event* last = queued(state_->waves.size() - 1);
    if (!last) throw std::runtime_error(state_->error);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, state_->start.get(), last->get()),
          "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

  // The rest is for the one thread that queues the copy.
  int next_plane() const { return state_->starts[state_->queued]; }

  int next_planes() const { return state_->starts.at(state_->queued + 1) - next_plane(); }

  void start(cudaStream_t stream) { state_->start.record(stream); }

  void end_wave(cudaStream_t stream) {
    state_->waves.at(state_->queued).record(stream);
    std::lock_guard lock(state_->mutex);
    ++state_->queued;
    state_->changed.notify_all();
  }

  // Nothing of the copy may still be running.
  void fail(const char* cause) {
    std::lock_guard lock(state_->mutex);
    state_->error = cause;
    state_->changed.notify_all();
  }

 private:
  struct State {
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
    const Event* event = &state_->waves.at(wave);
    std::unique_lock lock(state_->mutex);
    state_->changed.wait(lock, [&] { return state_->queued > wave || !state_->error.empty(); });
    return state_->error.empty() ? event : nullptr;
  }

  std::shared_ptr<State> state_;
};

}  // namespace hiradix
