#include "tactics/common/kernel_tactic.h"

namespace ci8 {

const Tactic& AttentionMmaTactic();

namespace {

class Attention final : public KernelTactic {
 public:
  const char* name() const override { return "attention"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task& task, const Knobs&, const cuda::Gpu& gpu) const override {
    const View& result = task.layer().result;
    // Queries share their loads of keys. That is slower to compile, which is all that counts where
    // this kernel only checks a faster one.
    const int rows = AttentionMmaTactic().Takes(*task.region, task.span.first, gpu) ? 1 : 8;
    const int64_t warps =
        task.batch * result.size(0) * CeilDiv(result.size(1), rows) * CeilDiv(result.size(2), 128);
    KernelSpec spec = KernelSpec::Flat("attention", 32 * warps, gpu);
    spec.definitions.Define("Output", task.output())
        .Define("Epilogue", {*task.region, task.layer().epilogue, DType::kFloat32, task.output()})
        .DefineViews(*task.region, task.layer())
        .Define("kRows", rows);
    return spec;
  }
};

}  // namespace

const Tactic& AttentionTactic() {
  static const Attention tactic;
  return tactic;
}

}  // namespace ci8
