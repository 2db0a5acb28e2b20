#include <algorithm>

#include "program/weights.h"
#include "tactics/common/staged_tactic.h"

namespace ci8 {
namespace {

constexpr int kLargeWindow = 25;  // taps
constexpr std::pair<int, int> kThreadTiles[] = {{1, 2}, {1, 4}, {1, 7}, {2, 4}, {2, 7}};
constexpr std::pair<int, int> kBlockTiles[] = {{4, 4},  {7, 7},   {8, 8},   {7, 14},
                                               {8, 16}, {14, 14}, {16, 16}, {14, 28}};

class DepthwiseStaged final : public StagedTactic {
 public:
  const char* name() const override { return "depthwise_staged"; }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    std::vector<std::pair<double, Knobs>> estimates;
    for (const auto& [rows, columns] : kThreadTiles) {
      // The best block for each, since the estimate ranks blocks better than it does tiles.
      std::vector<std::pair<double, Knobs>> blocks;
      for (const auto& [height, width] : kBlockTiles) {
        for (int channels : {16, 32, 64}) {
          const Knobs knobs{{"rows", rows},
                            {"columns", columns},
                            {"down", CeilDiv(height, rows)},
                            {"across", CeilDiv(width, columns)},
                            {"channels", channels}};
          const bool whole_sectors = channels * ElementBytes(task) >= 32;
          if (whole_sectors && Threads(knobs) >= 48 && Threads(knobs) <= 256 &&
              Fits(2 * SharedBytes(task, knobs), gpu)) {
            blocks.push_back({Estimate(task, knobs, gpu), knobs});
          }
        }
      }
      if (!blocks.empty()) estimates.push_back(*std::min_element(blocks.begin(), blocks.end()));
    }
    return Cheapest(std::move(estimates), 3);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    KernelSpec spec = SpecifyStaged("conv_depthwise_staged", task, knobs);
    spec.ReadWeightsAs(QuadLayout(*task.region, task.main()));
    spec.blocks = Blocks(task, knobs);
    spec.threads = Threads(knobs);
    spec.shared_bytes = SharedBytes(task, knobs);
    return spec;
  }

 private:
  bool UsesMma() const override { return false; }

  bool Suits(const Region& region, const Layer& conv, bool has_prologue) const override {
    // A thread can keep any smaller filters in registers, and then staging alone gains nothing.
    const bool large =
        IsFloat(region.tensors[conv.input].dtype) && conv.window.taps() >= kLargeWindow;
    return IsDepthwise(region, conv) && !IsLargeByteDepthwise(region, conv) &&
           (has_prologue || large);
  }

  static int Height(const Knobs& knobs) { return knobs.at("down") * knobs.at("rows"); }
  static int Width(const Knobs& knobs) { return knobs.at("across") * knobs.at("columns"); }

  static int Threads(const Knobs& knobs) {
    return knobs.at("down") * knobs.at("across") * knobs.at("channels") / 4;
  }

  static int64_t Blocks(const Task& task, const Knobs& knobs) {
    return ImageTiles(task, Height(knobs), Width(knobs)) *
           CeilDiv(task.output().padded_channels(), knobs.at("channels"));
  }

  static int64_t SharedBytes(const Task& task, const Knobs& knobs) {
    const auto& [y, x] = task.main().window;
    const int64_t filter_chunks = y.size * CeilDiv(x.size, 4) * ElementBytes(task) | 1;
    const int64_t patch = PatchPixels(task, Height(knobs), Width(knobs)) * ElementBytes(task);
    return knobs.at("channels") * (4 * filter_chunks + patch);
  }

  // Instructions on the busiest scheduler, roughly.
  static double Estimate(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) {
    const auto& [y, x] = task.main().window;
    const int rows = knobs.at("rows"), columns = knobs.at("columns");
    const int products = y.size * (ElementBytes(task) > 1 ? x.size : CeilDiv(x.size, 4));
    const double staging = (task.span.count > 1 ? 24.0 : 6.0 * ElementBytes(task)) *
                           PatchPixels(task, Height(knobs), Width(knobs)) /
                           (knobs.at("down") * knobs.at("across"));
    const double instructions = 150 + staging + 5.5 * PatchPixels(task, rows, columns) +
                                4 * rows * columns * (products + 4);
    const double warps =
        CeilDiv(Blocks(task, knobs), gpu.multiprocessors) * CeilDiv(Threads(knobs), 32) / 4.0;
    // A scheduler needs a few warps to hide their waits.
    return instructions * (warps + 2);
  }
};

}  // namespace

const Tactic& DepthwiseStagedTactic() {
  static const DepthwiseStaged tactic;
  return tactic;
}

}  // namespace ci8
