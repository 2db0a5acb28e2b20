#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Rearrange final : public KernelTactic {
 public:
  const char* name() const override { return "rearrange"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task& task, const Knobs&, const cuda::Gpu& gpu) const override {
    const Layer& layer = task.layer();
    const DType read = task.region->tensors[layer.views.back().tensor].dtype;
    const int vector = task.output().storage == Storage::kNchw ? 4 : 16 / SizeOf(read);
    KernelSpec spec = KernelSpec::Flat(
        "rearrange", task.output_rows() * task.output().padded_channels() / vector, gpu);
    spec.definitions.Define("Output", task.output())
        .Define("Epilogue", {*task.region, layer.epilogue, read, task.output()})
        .DefineViews(*task.region, layer)
        .Define("kVector", vector)
        .Define("kEmbeds", layer.op == Layer::Op::kEmbedding);
    return spec;
  }
};

}  // namespace

const Tactic& RearrangeTactic() {
  static const Rearrange tactic;
  return tactic;
}

}  // namespace ci8
