#include <algorithm>

#include "program/weights.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

struct Shape {
  int rows, channels, row_warps, channel_warps;
};

constexpr Shape kShapes[] = {{128, 128, 2, 2}, {128, 128, 4, 2}, {128, 64, 4, 1}, {64, 128, 2, 2},
                             {64, 64, 2, 2},   {32, 64, 2, 2},   {128, 32, 4, 1}, {64, 32, 4, 1}};

class Mma final : public KernelTactic {
 public:
  const char* name() const override { return "mma"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    return gpu.has_mma() && SuitsMma(region, region.layers[first]);
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const int64_t depth = DepthBytes(task);
    std::vector<std::pair<double, Knobs>> estimates;
    for (const Shape& shape : kShapes) {
      if (shape.channels > WidestTile(task.layer())) continue;
      // Two blocks should fit on a multiprocessor.
      const int budget = gpu.shared_per_multiprocessor / 2 - 1024;
      const int lines = shape.rows + shape.channels;
      const int step = depth >= 256 && 3 * 128 * lines <= budget ? 128 : 64;
      const int stages = std::clamp<int64_t>(budget / (step * lines), 2,
                                             std::min<int64_t>(CeilDiv(depth, step) + 1, 5));
      const double waves = CeilDiv(Tiles(task, shape.rows, shape.channels), gpu.multiprocessors);
      estimates.push_back({waves * (shape.rows * shape.channels + 48 * lines),
                           {{"rows", shape.rows},
                            {"channels", shape.channels},
                            {"row_warps", shape.row_warps},
                            {"channel_warps", shape.channel_warps},
                            {"depth", step},
                            {"stages", stages}}});
    }
    return Cheapest(std::move(estimates), 5);
  }

  // Wide layers with many tiles go to `persistent`.
  bool RarelyWins(const Task& task, const cuda::Gpu& gpu) const override {
    return gpu.has_wgmma() || (task.output().padded_channels() % 64 == 0 &&
                               Tiles(task, 64, 64) > 4 * gpu.multiprocessors);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    KernelSpec spec;
    spec.file = "conv_mma";
    spec.definitions.DefineLayer(*task.region, task.layer()).Define(knobs);
    spec.ReadWeightsAs(MatrixLayout(*task.region, task.layer()));
    spec.blocks = Tiles(task, knobs.at("rows"), knobs.at("channels"));
    spec.threads = 32 * knobs.at("row_warps") * knobs.at("channel_warps");
    spec.shared_bytes =
        knobs.at("stages") * (knobs.at("rows") + knobs.at("channels")) * knobs.at("depth");
    return spec;
  }
};

}  // namespace

const Tactic& MmaTactic() {
  static const Mma tactic;
  return tactic;
}

}  // namespace ci8
