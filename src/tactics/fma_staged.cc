#include <algorithm>

#include "program/weights.h"
#include "tactics/common/staged_tactic.h"

namespace ci8 {
namespace {

constexpr int kRows = 7, kColumns = 16;

class FmaStaged final : public StagedTactic {
 public:
  const char* name() const override { return "fma_staged"; }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    std::vector<Knobs> candidates;
    for (int channels : {64, 32, 16}) {
      if (channels > task.output().padded_channels() || !Fits(SharedBytes(task, channels), gpu))
        continue;
      if (candidates.size() < 2)
        candidates.push_back({{"channels", channels}, {"rows", kRows}, {"columns", kColumns}});
    }
    return candidates;
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const int channels = knobs.at("channels");
    KernelSpec spec = SpecifyStaged("conv_fma_staged", task, knobs);
    spec.ReadWeightsAs(SavedLayout(*task.region, task.main()));
    spec.grid_unit = CeilDiv(task.output().padded_channels(), channels);
    spec.blocks = ImageTiles(task, kRows, kColumns) * spec.grid_unit;
    spec.threads = channels / 4 * kColumns;
    spec.shared_bytes = SharedBytes(task, channels);
    spec.most_resident = KernelSpec::kAllThatFit;
    return spec;
  }

 private:
  bool UsesMma() const override { return false; }

  bool Suits(const Region& region, const Layer& conv, bool) const override {
    auto suits = [](const Axis& axis) {
      return axis.size > 1 && axis.size <= 9 && axis.stride <= 2 && axis.dilation == 1;
    };
    const Tensor& input = region.tensors[conv.input];
    return input.dtype == DType::kFloat32 && input.channels <= 4 && conv.groups == 1 &&
           suits(conv.window.y) && suits(conv.window.x);
  }

  static int64_t SharedBytes(const Task& task, int channels) {
    return 16 * (task.main().window.taps() * channels + PatchPixels(task, kRows, kColumns));
  }
};

}  // namespace

const Tactic& FmaStagedTactic() {
  static const FmaStaged tactic;
  return tactic;
}

}  // namespace ci8
