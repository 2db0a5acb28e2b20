#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <vector>

#include "engine/lane.h"

namespace ci8 {

// A schedule, and lanes to run it in: one for each stream that has work in flight, within bounds.
// Any thread may use it, with the device current.
class Instance {
 public:
  Instance(const Assignment& assignment, Stages stages);

  const Schedule& schedule() const { return schedule_; }

  // `arguments` are the inputs, then the outputs.
  void Run(const std::vector<CUdeviceptr>& arguments, CUstream stream);

  // Whether another stream's call is under way. The last such stream stands for all, since asking
  // the driver takes time.
  bool IsBusyBeside(CUstream stream);

 private:
  struct Place {
    Place(const Schedule& schedule, const cuda::Device& device, bool first)
        : lane(schedule, device, first) {}

    bool busy() const { return callers || !lane.idle(); }

    Lane lane;
    CUstream stream = nullptr;    // of its last run
    std::atomic<int> callers{0};  // threads that have chosen it, and not yet enqueued
  };

  Place& Choose(CUstream stream);
  bool AddLane();

  const cuda::Device& device_;
  const Schedule schedule_;
  std::mutex mutex_;  // guards all below; released before a lane runs
  size_t most_lanes_;
  std::list<Place> places_;  // the most recently used first
};

}  // namespace ci8
