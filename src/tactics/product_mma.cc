#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class ProductMma final : public KernelTactic {
 public:
  const char* name() const override { return "product_mma"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const Layer& layer = region.layers[first];
    auto is_narrow = [&](int i) {
      return SizeOf(region.tensors[layer.views[i].tensor].dtype) <= 2;
    };
    return gpu.has_mma() && layer.op == Layer::Op::kProduct && is_narrow(0) && is_narrow(1);
  }

  KernelSpec Specify(const Task& task, const Knobs&, const cuda::Gpu&) const override {
    const Region& region = *task.region;
    const Layer& layer = task.layer();
    const View &left = layer.views[0], &right = layer.views[1];
    // The kernel multiplies signed bytes.
    auto has_zero_point = [&](const View& view) {
      return view.zero_point != (region.tensors[view.tensor].dtype == DType::kUInt8 ? 128 : 0);
    };
    KernelSpec spec;
    spec.file = "product_mma";
    spec.definitions.DefineLayer(region, layer)
        .DefineViews(region, layer)
        .Define("kHasLeftZeroPoint", has_zero_point(left))
        .Define("kHasRightZeroPoint", has_zero_point(right));
    spec.threads = 128;
    spec.blocks =
        task.batch * left.size(0) * CeilDiv(left.size(1), 64) * CeilDiv(right.size(1), 64);
    return spec;
  }
};

}  // namespace

const Tactic& ProductMmaTactic() {
  static const ProductMma tactic;
  return tactic;
}

}  // namespace ci8
