// CUDA errors as exceptions, and owners for the little CUDA state that the extension keeps.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace hiradix {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for this error.
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

// The current device belongs to the caller, who gets it back.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "cudaGetDevice");
    if (previous_ != device_) check(cudaSetDevice(device_), "cudaSetDevice");
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int device_, previous_ = 0;
};

// Created by its first record. Waiting for one that was never recorded does nothing.
class Event {
 public:
  explicit Event(unsigned flags = cudaEventDisableTiming) : flags_(flags) {}
  Event(Event&& other) noexcept
      : flags_(other.flags_), event_(std::exchange(other.event_, nullptr)) {}
  ~Event() {
    if (event_) cudaEventDestroy(event_);
  }

  void record(cudaStream_t stream) {
    if (!event_) check(cudaEventCreateWithFlags(&event_, flags_), "cudaEventCreate");
    check(cudaEventRecord(event_, stream), "cudaEventRecord");
  }
  void block(cudaStream_t stream) const {
    if (event_) check(cudaStreamWaitEvent(stream, event_), "cudaStreamWaitEvent");
  }
  bool passed() const {
    const cudaError_t status = event_ ? cudaEventQuery(event_) : cudaSuccess;
    if (status != cudaErrorNotReady) check(status, "cudaEventQuery");
    return status == cudaSuccess;
  }
  cudaEvent_t get() const { return event_; }

 private:
  unsigned flags_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace hiradix
