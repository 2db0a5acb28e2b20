#include <algorithm>

#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Upsample final : public KernelTactic {
 public:
  const char* name() const override { return "upsample"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    const Layer& layer = region.layers[first];
    const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
    // Open heights that grow at all other sizes may be equal at the smallest.
    const bool grows =
        output.height > input.height || (output.open.height && output.height == input.height);
    return layer.op == Layer::Op::kInterpolate && input.aligned() && grows;
  }

  // Short strips fill the GPU at a small batch, and long ones load less.
  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu&) const override {
    const int vector = std::clamp(16 / SizeOf(task.output().dtype), 4, 8);
    return {{{"vector", vector}, {"rows", 16}}, {{"vector", vector}, {"rows", 4}}};
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const override {
    const Tensor& output = task.output();
    const int64_t strips = task.batch * CeilDiv(output.height, knobs.at("rows"));
    KernelSpec spec = KernelSpec::Flat(
        "upsample", strips * output.width * output.padded_channels() / knobs.at("vector"), gpu);
    spec.definitions.DefineLayer(*task.region, task.layer()).Define(knobs);
    return spec;
  }
};

}  // namespace

const Tactic& UpsampleTactic() {
  static const Upsample tactic;
  return tactic;
}

}  // namespace ci8
