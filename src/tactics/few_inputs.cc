#include <algorithm>

#include "program/weights.h"
#include "tactics/common/staged_tactic.h"

namespace ci8 {
namespace {

constexpr int kLargestWindow = 16, kMostWeightBytes = 96 * 1024;
// With more channels than these, wgmma and mma are faster.
constexpr int kMostInputs = 16, kMostOutputs = 64;

struct Shape {
  int rows, columns, pixels;
};

constexpr Shape kShapes[] = {{4, 16, 16}, {8, 16, 32}, {4, 32, 32},
                             {8, 32, 32}, {8, 32, 64}, {16, 32, 64}};

// This and the next are as conv_few_inputs.cu stages them.
int64_t PixelBytes(const Region& region, const Layer& conv) {
  const Tensor& input = region.tensors[conv.input];
  return SizeOf(input.dtype) * (input.channels <= 4 ? 4 : input.padded_channels());
}

int64_t WeightBytes(const Region& region, const Layer& conv) {
  const auto& [y, x] = conv.window;
  const int64_t chunks = y.size * CeilDiv(x.size * PixelBytes(region, conv), 16);
  const int filters = region.tensors[conv.output].padded_channels();
  return 16 * RoundUp(chunks, 2) * (filters > 16 ? RoundUp(filters, 32) : filters);
}

class FewInputs final : public StagedTactic {
 public:
  const char* name() const override { return "few_inputs"; }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    std::vector<std::pair<double, Knobs>> estimates;
    for (const auto& [rows, columns, pixels] : kShapes) {
      if (!Fits(SharedBytes(task, rows, columns), gpu)) continue;
      // Clocks of shared memory for a tile, and then a wait that one tile cannot hide.
      const double multiply =
          WeightBytes(*task.region, task.main()) / 1024.0 * rows * columns * (0.25 + 8.0 / pixels);
      const double tile = multiply + PatchPixels(task, rows, columns) / 2.0 + 100;
      const double waves = CeilDiv(ImageTiles(task, rows, columns), gpu.multiprocessors);
      estimates.push_back(
          {(waves + 1) * tile, {{"rows", rows}, {"columns", columns}, {"pixels", pixels}}});
    }
    return Cheapest(std::move(estimates), 4);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    KernelSpec spec = SpecifyStaged("conv_few_inputs", task, knobs);
    spec.ReadWeightsAs(SavedLayout(*task.region, task.main()));
    spec.blocks = ImageTiles(task, knobs.at("rows"), knobs.at("columns"));
    spec.threads = 128;
    spec.shared_bytes = SharedBytes(task, knobs.at("rows"), knobs.at("columns"));
    spec.most_resident = KernelSpec::kAllThatFit;
    return spec;
  }

 private:
  bool Suits(const Region& region, const Layer& conv, bool has_prologue) const override {
    const Tensor& input = region.tensors[conv.input];
    const auto& [y, x] = conv.window;
    const int size = std::max(y.size, x.size), stride = std::max(y.stride, x.stride);
    // The stem is made for these, and tuning both would only cost time.
    const bool usual = !IsFloat(input.dtype) && size <= 8 && stride <= 2;
    const bool narrow = !has_prologue && !IsFloat(input.dtype) && input.aligned() && size > 1 &&
                        stride <= 2 && input.channels <= kMostInputs &&
                        region.tensors[conv.output].channels <= kMostOutputs;
    return (input.channels <= 4 ? !usual : narrow) && SuitsMma(region, conv) && conv.groups == 1 &&
           y.dilation == 1 && x.dilation == 1 && std::max(size, stride) <= kLargestWindow &&
           WeightBytes(region, conv) <= kMostWeightBytes;
  }

  static int64_t SharedBytes(const Task& task, int rows, int columns) {
    return WeightBytes(*task.region, task.main()) +
           PixelBytes(*task.region, task.main()) * PatchPixels(task, rows, columns) + 16;
  }
};

}  // namespace

const Tactic& FewInputsTactic() {
  static const FewInputs tactic;
  return tactic;
}

}  // namespace ci8
