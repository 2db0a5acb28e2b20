#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Product final : public KernelTactic {
 public:
  const char* name() const override { return "product"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task& task, const Knobs&, const cuda::Gpu& gpu) const override {
    const View& left = task.layer().views[0];
    const int64_t squares =
        task.batch * left.size(0) * CeilDiv(left.size(1), 4) * task.output().padded_channels() / 4;
    KernelSpec spec = KernelSpec::Flat("product", squares, gpu);
    spec.definitions.DefineLayer(*task.region, task.layer())
        .DefineViews(*task.region, task.layer());
    return spec;
  }
};

}  // namespace

const Tactic& ProductTactic() {
  static const Product tactic;
  return tactic;
}

}  // namespace ci8
