#include "program/weights.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Fma final : public KernelTactic {
 public:
  const char* name() const override { return "fma"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    const Layer& layer = region.layers[first];
    return layer.op == Layer::Op::kConv && layer.groups == 1 &&
           IsFloat(region.tensors[layer.input].dtype);
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu&) const override {
    const Knobs deep{{"channels", 4}, {"split", 32}}, wide{{"channels", 16}, {"split", 1}};
    if (task.output_rows() < 32) return {deep};
    if (task.input().channels <= 8) return {wide, {{"channels", 8}, {"split", 1}}};
    return {{{"channels", 16}, {"split", 4}}};
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const override {
    const int64_t warps = CeilDiv(task.output_rows() * knobs.at("split"), 32) *
                          (task.output().padded_channels() / knobs.at("channels"));
    KernelSpec spec = KernelSpec::Flat("conv_fma", 32 * warps, gpu);
    spec.definitions.DefineLayer(*task.region, task.layer()).Define(knobs);
    spec.ReadWeightsAs(SavedLayout(*task.region, task.layer()));
    return spec;
  }
};

}  // namespace

const Tactic& FmaTactic() {
  static const Fma tactic;
  return tactic;
}

}  // namespace ci8
