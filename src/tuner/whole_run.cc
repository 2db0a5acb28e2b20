#include "tuner/whole_run.h"

#include <algorithm>

#include "program/arena.h"
#include "tactics/common/graph_queue.h"

namespace ci8 {

WholeRun::WholeRun(const Assignment& assignment, const std::vector<Pick>& picks)
    : memory_(assignment.region, assignment.constants) {
  const Region& region = assignment.region;
  std::vector<Span> spans;
  for (const Pick& pick : picks) spans.push_back(pick.task.span);
  const ArenaPlan plan = PlanArena(region, spans, assignment.batch);
  const CUdeviceptr arena = Zeros(plan.size);
  for (size_t i = 0; i < region.tensors.size(); ++i) {
    const Tensor& tensor = region.tensors[i];
    if (tensor.in_arena()) memory_.tensors[i] = arena + plan.offsets[i];
    if (tensor.is_port()) memory_.tensors[i] = Zeros(tensor.bytes(assignment.batch));
  }
}

CapturedGraph WholeRun::Graph(const Runners& runners) {
  int64_t workspace = 0;
  for (const auto& runner : runners) workspace = std::max(workspace, runner->workspace_size());
  if (workspace > workspace_size_) memory_.workspace = Zeros(workspace_size_ = workspace);
  GraphQueue queue;
  for (size_t i = 0; i < runners.size(); ++i) {
    memory_.backwards = i % 2;
    runners[i]->Launch(memory_, queue);
  }
  return queue.Finish();
}

CUdeviceptr WholeRun::Zeros(int64_t bytes) {
  bytes += kChannelAlignment;  // kernels read whole vectors
  const CUdeviceptr address = buffers_.emplace_back(cuda::Allocate(bytes)).get();
  CI8_CUDA(cuMemsetD8Async, address, 0, bytes, stream_.get());
  return address;
}

}  // namespace ci8
