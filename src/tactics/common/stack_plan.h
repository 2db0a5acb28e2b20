// Where conv_stack.cu keeps a task's tensors and weights, and how its warps divide each layer.
#pragma once

#include <vector>

#include "cuda/device.h"
#include "kernels/conv/stack_layer.h"
#include "tactics/common/task.h"

namespace ci8 {

struct StackShape {
  int rows, cluster, warps;
};

// Whether the kernel can run the task, given room.
bool IsStack(const Task& task);

class StackPlan {
 public:
  StackPlan(const Task& task, const StackShape& shape);

  bool Fits(const cuda::Gpu& gpu) const;
  // Roughly, and enough to rank shapes.
  double Clocks(const cuda::Gpu& gpu) const;
  // Those of each block of a cluster in turn, in the order that its lanes read them.
  std::vector<char> MakeWeights() const;

  const Task task;
  const StackShape shape;
  std::vector<StackLayer> layers;
  int weight_bytes = 0, partials_at = 0;
  int64_t shared_bytes = kStackBarrierBytes;

 private:
  int Reserve(int64_t bytes);
  void PlanTensors(int index, StackLayer& plan);
  void DivideAmongWarps(const Layer& layer, StackLayer& plan);

  const std::vector<int> writes_ = WritesOf(*task.region, task.span);
  double latency_ = 0, work_ = 0;  // of one tile, in clocks: alone, and among others
};

}  // namespace ci8
