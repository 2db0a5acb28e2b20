// Turing's 1x1 convolutions whose weights fit in registers; see conv_stationary.cu.
#include <algorithm>
#include <optional>

#include "program/weights.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"
#include "tactics/common/prefetched_skip.h"

namespace ci8 {
namespace {

constexpr int kMostDepth = 512;
constexpr int kFewestWarps = 8;  // two for each scheduler
constexpr int kStepsAhead = 3;
// Registers for addresses and the epilogue's work. With the few, a kernel may spill and still win.
constexpr int kFewSpare = 12, kAmpleSpare = 24;

struct Shape {
  int channels, warps;  // of a warp, and of a block
  bool keeps_constants;
};

bool Fits(const Task& task, const Shape& shape, int spare) {
  const Layer& conv = task.layer();
  const int64_t slices = CeilDiv(DepthBytes(task), 64), own = shape.channels / 4;
  int step_bytes = sizeof(int32_t);  // for each channel; two steps are under way
  for (const Step& step : conv.epilogue)
    step_bytes += step.tensor >= 0 ? SizeOf(task.region->tensors[step.tensor].dtype) : 0;
  const int64_t registers = slices * (shape.channels / 2 + 8) +
                            own * (2 * step_bytes + SizeOf(task.output().dtype)) / 4 +
                            (shape.keeps_constants ? own : 4) * ConstantsPerChannel(conv);
  return registers + spare <= MostRegisters(32 * shape.warps);
}

std::optional<Shape> SafestShape(const Task& task) {
  for (const int channels : {64, 32}) {
    if (channels > RoundUp(task.output().padded_channels(), 32)) continue;
    for (const bool keeps_constants : {true, false}) {
      const Shape shape{channels, kFewestWarps, keeps_constants};
      if (Fits(task, shape, kAmpleSpare)) return shape;
    }
  }
  return std::nullopt;
}

Knobs KnobsOf(const Task& task, const Shape& shape, int ahead) {
  const int64_t slabs = CeilDiv(task.output().padded_channels(), shape.channels);
  const int channel_warps = slabs % 4 == 0 ? 4 : slabs % 2 == 0 ? 2 : 1;
  return {{"channels", shape.channels},
          {"channel_warps", channel_warps},
          {"teams", shape.warps / channel_warps},
          {"keeps_constants", shape.keeps_constants},
          {"ahead", ahead}};
}

class Stationary final : public KernelTactic {
 public:
  const char* name() const override { return "stationary"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const Task task{&region, {first, 1}, 1};
    const Layer& layer = task.layer();
    return gpu.has_mma() && !gpu.card().copies_ahead && SuitsTensorCores(region, layer) &&
           layer.groups == 1 && layer.window.taps() == 1 && !layer.window.padded() &&
           DepthBytes(task) <= kMostDepth && SafestShape(task);
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu&) const override {
    const Shape safest = SafestShape(task).value();
    std::vector<Knobs> candidates{KnobsOf(task, safest, kStepsAhead)};
    Shape boldest = safest;
    for (const int warps : {kFewestWarps, 12, 16}) {
      if (const Shape shape{safest.channels, warps, true}; Fits(task, shape, kFewSpare))
        boldest = shape;
    }
    // Prefetching only costs where L2 has the tensors already.
    for (const int ahead : {kStepsAhead, 0}) candidates.push_back(KnobsOf(task, boldest, ahead));
    candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());
    return candidates;
  }

  // A warp needs several steps to make up for loading its weights.
  bool RarelyWins(const Task& task, const cuda::Gpu& gpu) const override {
    return Tiles(task, 8, 64) < 4 * kFewestWarps * gpu.multiprocessors;
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const int channels = knobs.at("channels") * knobs.at("channel_warps");
    KernelSpec spec;
    spec.file = "conv_stationary";
    spec.definitions.DefineLayer(*task.region, task.layer()).Define(knobs);
    DefinePrefetchedSkip(spec.definitions, task);
    spec.ReadWeightsAs(MatrixLayout(*task.region, task.layer()));
    spec.blocks = Tiles(task, 8 * knobs.at("teams"), channels);
    spec.threads = 32 * knobs.at("channel_warps") * knobs.at("teams");
    spec.shared_bytes = 4 * channels * ConstantsPerChannel(task.layer());
    spec.most_resident = 1;
    spec.grid_unit = CeilDiv(task.output().padded_channels(), channels);
    return spec;
  }
};

}  // namespace

const Tactic& StationaryTactic() {
  static const Stationary tactic;
  return tactic;
}

}  // namespace ci8
