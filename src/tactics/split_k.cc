#include <algorithm>

#include "program/weights.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kMostWaves = 4;
constexpr int kSpareRegisters = 40;

int SharedBytes(int rows, int channels, int warps) { return warps * rows * (channels + 8) * 4; }

bool Fits(int rows, int channels, int warps, int64_t slices) {
  const int64_t registers = slices * (rows + channels) / 2 + rows * channels / 32 + kSpareRegisters;
  return registers <= std::min<int64_t>(200, 512 / CeilDiv(warps, 4)) &&
         SharedBytes(rows, channels, warps) <= 48 * 1024;
}

class SplitK final : public KernelTactic {
 public:
  const char* name() const override { return "split_k"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    return gpu.has_mma() && SuitsMma(region, region.layers[first]);
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const int64_t all_slices = CeilDiv(DepthBytes(task), 64);
    std::vector<std::pair<double, Knobs>> estimates;
    for (int rows : {16, 32}) {
      for (int channels : {8, 16, 32, 64}) {
        const int64_t waves = CeilDiv(Tiles(task, rows, channels), gpu.multiprocessors);
        if (waves > kMostWaves || channels > RoundUp(task.output().channels, 32)) continue;
        for (int most_warps : {4, 8, 16}) {
          const int64_t slices = CeilDiv(all_slices, most_warps),
                        warps = CeilDiv(all_slices, slices);
          if (!Fits(rows, channels, warps, slices)) continue;
          // Input arrives on the critical path, weights mostly before it.
          const double traffic = waves * all_slices * (rows + channels / 4.0);
          const double serial =
              (slices * 2 + warps * 0.5) * rows * channels / 128 + rows * channels / (8.0 * warps);
          estimates.push_back(
              {traffic + 4 * serial, {{"rows", rows}, {"channels", channels}, {"warps", warps}}});
        }
      }
    }
    return Cheapest(std::move(estimates), 4);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    KernelSpec spec;
    spec.file = "conv_split_k";
    spec.definitions.DefineLayer(*task.region, task.layer()).Define(knobs);
    spec.ReadWeightsAs(MatrixLayout(*task.region, task.layer()));
    spec.blocks = Tiles(task, knobs.at("rows"), knobs.at("channels"));
    spec.threads = 32 * knobs.at("warps");
    spec.shared_bytes = SharedBytes(knobs.at("rows"), knobs.at("channels"), knobs.at("warps"));
    return spec;
  }
};

}  // namespace

const Tactic& SplitKTactic() {
  static const SplitK tactic;
  return tactic;
}

}  // namespace ci8
