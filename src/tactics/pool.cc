#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Pool final : public KernelTactic {
 public:
  const char* name() const override { return "pool"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu&) const override {
    const int wide = 16 / SizeOf(task.input().dtype);
    if (task.layer().window.taps() < 16) return {{{"vector", wide}, {"split", 1}}};
    if (task.layer().window.taps() > 128) {
      const bool huge = task.layer().window.taps() > 2048;
      return {{{"vector", wide}, {"split", huge ? 512 : 8}, {"items", 1}},
              {{"vector", wide}, {"split", 32}},
              {{"vector", wide}, {"split", 64}, {"items", 4}},
              {{"vector", wide}, {"split", 128}, {"items", 2}},
              {{"vector", wide}, {"split", 256}, {"items", task.output_rows() < 16 ? 1 : 2}}};
    }
    return {{{"vector", wide}, {"split", 8}},
            {{"vector", wide}, {"split", task.output().pixels() > 1 ? 1 : 2}},
            {{"vector", 4}, {"split", 4}}};
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const override {
    const int64_t items = task.output_rows() * task.output().padded_channels() / knobs.at("vector");
    KernelSpec spec = KernelSpec::Flat("pool", items * knobs.at("split"), gpu);
    if (knobs.at("split") > 32) {
      spec.threads = knobs.at("split") * knobs.at("items");
      spec.blocks = CeilDiv(items, knobs.at("items"));
    }
    spec.definitions.DefineLayer(*task.region, task.layer())
        .Define("kThreads", knobs.at("split") > 32 ? spec.threads : 256)  // the same at any batch
        .Define("kVector", knobs.at("vector"))
        .Define("kSplit", knobs.at("split"))
        .Define("kAverage", task.layer().op == Layer::Op::kAveragePool)
        .Define("kCountPadding", task.layer().count_padding);
    return spec;
  }
};

}  // namespace

const Tactic& PoolTactic() {
  static const Pool tactic;
  return tactic;
}

}  // namespace ci8
