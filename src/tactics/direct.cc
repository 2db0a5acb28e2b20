#include "program/weights.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Direct final : public KernelTactic {
 public:
  const char* name() const override { return "direct"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return region.layers[first].op == Layer::Op::kConv;
  }

  KernelSpec Specify(const Task& task, const Knobs&, const cuda::Gpu& gpu) const override {
    KernelSpec spec = KernelSpec::Flat(
        "conv_direct", RoundUp(task.output_rows(), 32) * task.output().padded_channels() / 4, gpu);
    spec.definitions.DefineLayer(*task.region, task.layer()).Define("kGroups", task.layer().groups);
    spec.ReadWeightsAs(SavedLayout(*task.region, task.layer()));
    return spec;
  }
};

}  // namespace

const Tactic& DirectTactic() {
  static const Direct tactic;
  return tactic;
}

}  // namespace ci8
