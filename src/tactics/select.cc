// The layers that list indices: top_k, find and suppress.
#include <algorithm>

#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

// A block's lists may take this much beside the kernel's other shared memory.
int SharedBytesForLists(Layer::Op op) { return op == Layer::Op::kFind ? 40'000 : 12'000; }

// Few lines get a thread for each element. Many fill the GPU anyway, so threads take several.
int ThreadsFor(const Task& task, const cuda::Gpu& gpu) {
  const int each = task.output_rows() > gpu.multiprocessors ? 8 : 1;
  const int64_t wanted = task.layer().views[0].size(1) / each;
  int threads = 32;
  while (threads < wanted && threads < 1024) threads *= 2;
  return threads;
}

class Select final : public KernelTactic {
 public:
  const char* name() const override { return "select"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task& task, const Knobs&, const cuda::Gpu& gpu) const override {
    const Layer& layer = task.layer();
    const int item_bytes = layer.op == Layer::Op::kSuppress ? 20 : 4;  // an index, and its box
    const int64_t list_bytes = int64_t{task.output().channels} * item_bytes;
    const bool in_workspace = list_bytes > SharedBytesForLists(layer.op);
    KernelSpec spec;
    spec.file = TraitsOf(layer.op).name;
    spec.blocks = task.output_rows();
    spec.threads = ThreadsFor(task, gpu);
    spec.workspace_bytes = in_workspace ? spec.blocks * list_bytes : 0;
    spec.definitions.DefineViews(*task.region, layer)
        .Define("Output", task.output())
        .Define("Epilogue", {*task.region, layer.epilogue, DType::kInt32, task.output()})
        .Define("kThreads", spec.threads)
        .Define("kInWorkspace", in_workspace)
        .Define("kLargest", layer.largest)
        .Define("kCentered", layer.centered)
        .Define("kMostOverlap", BitCast<int32_t>(layer.most_overlap))
        .Define("kLeastScore", BitCast<int32_t>(layer.least_score));
    return spec;
  }
};

}  // namespace

const Tactic& SelectTactic() {
  static const Select tactic;
  return tactic;
}

}  // namespace ci8
