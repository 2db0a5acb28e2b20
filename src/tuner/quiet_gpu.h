#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "cuda/device.h"

namespace ci8 {

// Keeps this process's models off a GPU while a candidate is timed, or a busy service would tune
// to its own noise. Their work waits on the GPU, mostly for under a millisecond; no thread waits
// for the timing to end. The device must be current.
class QuietGpu {
 public:
  static std::shared_ptr<QuietGpu> Of(const cuda::Device& device);

  // The microseconds that the work of `timed` takes, after that of `warm_up`. Waits for it.
  double Time(CUstream stream, const std::function<void()>& warm_up,
              const std::function<void()>& timed);

  // A sequence of runs, each after the last, whichever streams they are on. One thread at a time.
  class Runs {
   public:
    explicit Runs(const cuda::Device& device);
    ~Runs();  // waits for the last

    void Enqueue(CUstream stream, const std::function<void()>& run);
    bool over() const;

   private:
    const cuda::Device& device_;
    const std::shared_ptr<QuietGpu> gpu_;
    const cuda::Event finished_ = cuda::CreateEvent(CU_EVENT_DISABLE_TIMING);
  };

 private:
  // The locks are taken in this order.
  std::mutex timing_mutex_;      // held for the whole of a timing
  std::mutex turnstile_;         // without it, a steady flow of runs would keep a timing out
  std::shared_mutex enqueuing_;  // shared among runs; guards `timed_` and each `finished_`
  std::mutex events_mutex_;
  std::set<CUevent> events_;  // of all Runs
  const cuda::Event timed_ = cuda::CreateEvent(CU_EVENT_DISABLE_TIMING);
  std::atomic<bool> timing_{false};
};

}  // namespace ci8
