// A copy as Python holds it. Another thread may still be queueing its later waves.
#pragma once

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
  Job(int device, int planes_per_wave) : state_(std::make_shared<State>()) {
    state_->device = device;
    state_->planes_per_wave = planes_per_wave;
    for (int end = planes_per_wave; end <= kPlanes; end += planes_per_wave)
      state_->waves.emplace_back(end == kPlanes ? cudaEventDefault : cudaEventDisableTiming);
  }

  // Orders `stream` after the plane's wave. The CPU waits only until that wave is queued.
  void wait(int plane, cudaStream_t stream) const {
    OnDevice on(state_->device);
    if (const Event* wave = queued(plane / state_->planes_per_wave)) wave->block(stream);
  }

  bool done() const {
    std::lock_guard lock(state_->mutex);
    if (!state_->error.empty()) return true;
    return state_->queued == state_->waves.size() && state_->waves.back().passed();
  }

  void synchronize() const {
    if (const Event* last = queued(state_->waves.size() - 1))
      check(cudaEventSynchronize(last->get()), "cudaEventSynchronize");
  }

  // Throws if the copy failed.
  double seconds() const {
    const Event* last = queued(state_->waves.size() - 1);
    if (!last) throw std::runtime_error(state_->error);
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, state_->start.get(), last->get()),
          "cudaEventElapsedTime");
    return milliseconds / 1e3;
  }

  // The rest is for the one thread that queues the copy.
  int next_plane() const { return state_->queued * state_->planes_per_wave; }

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
    int device = 0, planes_per_wave = 0;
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
