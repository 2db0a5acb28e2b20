#pragma once

#include <mutex>
#include <vector>

#include "engine/schedule.h"
#include "tuner/quiet_gpu.h"

namespace ci8 {

// An arena, and the CUDA graph that runs a schedule in it. Its runs follow each other on the GPU.
// The device must be current.
class Lane {
 public:
  // cuDNN's work gets into a graph only by capture. A lane that may not capture launches it
  // plainly.
  Lane(const Schedule& schedule, const cuda::Device& device, bool may_capture);

  // Any thread may call it.
  void Run(const std::vector<CUdeviceptr>& arguments, CUstream stream);

  // Whether the GPU has finished its runs. No thread may be in Run.
  bool idle() const { return runs_.over(); }

 private:
  // A stage that touches the caller's tensors, whose addresses change from call to call.
  struct Edge {
    size_t stage;
    std::vector<CUdeviceptr> addresses;
    std::vector<CUgraphNode> nodes;
  };

  void Enqueue(CUstream stream);
  std::vector<CUdeviceptr> AddressesOf(size_t stage) const;
  template <class RecordingQueue>
  void Record(size_t stage, RecordingQueue& queue);
  CapturedGraph BuildGraph();
  void Repoint();

  const Schedule& schedule_;
  const bool may_capture_;
  std::mutex mutex_;  // guards all below; taken before QuietGpu's locks
  cuda::Buffer arena_;
  Memory memory_;
  std::vector<Edge> edges_;
  CapturedGraph graph_;
  QuietGpu::Runs runs_;  // the last, so that its work ends before the rest is freed
};

}  // namespace ci8
