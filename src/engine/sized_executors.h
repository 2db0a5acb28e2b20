#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "engine/executor.h"
#include "program/open_sizes.h"

namespace ci8 {

// Runs a region that has open sizes. Each set of sizes gives an ordinary region with an executor of
// its own, and the most recent are kept. Any thread may call it.
class SizedExecutors {
 public:
  using MakeExecutor = std::function<std::unique_ptr<Executor>(const Region&)>;
  using MakeCall = std::function<Call(const Region&)>;

  SizedExecutors(const OpenRegion& open, bool on_gpu, MakeExecutor make_executor)
      : open_(open), on_gpu_(on_gpu), make_executor_(std::move(make_executor)) {}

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
  bool EvictBeyond(size_t kept);

  const OpenRegion& open_;
  const bool on_gpu_;
  const MakeExecutor make_executor_;
  std::mutex making_mutex_;  // taken before mutex_
  std::mutex mutex_;         // guards the list, and `captured`
  std::list<std::shared_ptr<Bound>> bound_;
};

}  // namespace ci8
