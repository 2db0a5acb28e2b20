#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "engine/executor.h"
#include "program/open_sizes.h"

namespace ci8 {

// Runs a region that has open sizes. Each set of sizes gives an ordinary region with an executor of
// its own, and the most recent are kept. Any thread may call it.
class SizedExecutors {
 public:
  using MakeCall = std::function<Call(const Region&)>;

  SizedExecutors(const OpenRegion& open, Workshop& workshop)
      : open_(open), workshop_(workshop), on_gpu_(workshop.settings().executor != "reference") {}

  // `device` is where the caller's tensors are, as in Call.
  void Run(const Sizes& sizes, int device, CUstream stream, const MakeCall& make_call);

  // The most recently used first.
  std::vector<std::shared_ptr<Executor>> executors();

 private:
  struct Bound {
    Sizes sizes;
    int device;
    Region region;
    cuda::Buffer made = {};  // the region's, on the device
    std::unique_ptr<Executor> executor = nullptr;
    bool captured = false;  // a graph of the caller's holds its kernels, so it must stay
  };

  std::shared_ptr<Bound> Find(const Sizes& sizes, int device);
  std::shared_ptr<Bound> Make(const Sizes& sizes, int device);
  void RunOnce(const Sizes& sizes, int device, CUstream stream, const MakeCall& make_call);
  std::list<std::shared_ptr<Bound>> EvictBeyond(size_t kept);
  void MakeRoom();
  bool FreeAll();

  const OpenRegion& open_;
  Workshop& workshop_;
  const bool on_gpu_;
  std::mutex making_mutex_;                 // guards the next two; taken before mutex_
  std::map<int, AnySizeKernels> any_size_;  // by device
  std::list<BackgroundJob> freeing_;        // the oldest first
  std::mutex mutex_;                        // guards the list, and `captured`
  std::list<std::shared_ptr<Bound>> bound_;
};

}  // namespace ci8
