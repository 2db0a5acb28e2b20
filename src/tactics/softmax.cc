#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Softmax final : public KernelTactic {
 public:
  const char* name() const override { return "softmax"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task& task, const Knobs&, const cuda::Gpu& gpu) const override {
    const int channels = task.output().channels;
    const int split = channels > 512 ? 256 : channels > 64 ? 32 : 4;
    KernelSpec spec = KernelSpec::Flat("softmax", task.output_rows() * split, gpu);
    if (split > 32) spec.threads = split, spec.blocks = task.output_rows();
    spec.definitions.DefineLayer(*task.region, task.layer()).Define("kSplit", split);
    return spec;
  }
};

}  // namespace

const Tactic& SoftmaxTactic() {
  static const Softmax tactic;
  return tactic;
}

}  // namespace ci8
