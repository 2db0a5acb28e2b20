#include <algorithm>

#include "program/weights.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/staged_tactic.h"

namespace ci8 {
namespace {

constexpr int kMostInputs = 512;
constexpr size_t kMostCandidates = 3;

// What a thread sums at once.
constexpr std::pair<int, int> kParts[] = {{4, 2}, {7, 1}};

// One axis of a block's tile, as conv_expand.cu derives it.
struct Side {
  int outputs, own, tiles, expanded, with_margins, read;

  Side(const Axis& axis, int input, int output, int outputs, int own)
      : outputs(outputs),
        own(own),
        tiles(CeilDiv(output, outputs)),
        expanded(std::min((outputs - 1) * axis.stride + axis.extent(), input)),
        with_margins(expanded + axis.pad_before + axis.pad_after + (own - 1) * axis.stride),
        read((own - 1) * axis.stride + axis.size) {}
};

struct Geometry {
  const Task& task;
  const Side y, x;
  const int channels, threads;
  const int depth = task.input().padded_channels();
  const int channel_tiles = CeilDiv(task.output().padded_channels(), channels);

  int64_t Blocks() const { return int64_t{task.batch} * y.tiles * x.tiles * channel_tiles; }

  // That a multiprocessor has registers for: 96 a thread, or for a wide window 168.
  int MostResident() const { return (task.last().window.x.size > 4 ? 384 : 576) / threads; }

  int64_t SharedBytes() const {
    const Window& window = task.last().window;
    return 4 * channels * (window.y.size * CeilDiv(window.x.size, 4) | 1) +
           y.with_margins * x.with_margins * OddPitch(channels) +
           RoundUp(y.expanded * x.expanded, 32) * OddPitch(depth) +
           channels * (OddPitch(RoundUp(depth, 32)) + 4 * ConstantsPerChannel(task.layer())) + 32;
  }

  // Roughly, from the instructions of a warp. A scheduler needs a few warps to hide their waits.
  double Clocks(const cuda::Gpu& gpu) const {
    const Window& window = task.last().window;
    const int quads = CeilDiv(window.x.size, 4), warps = threads / 32;
    const double expanding = 50 + channels * (5 + RoundUp(depth, 32) / 20.0);
    const double summing = 30 + y.read * (x.read + 6 * x.own * quads) +
                           4 * y.own * x.own * (2 * window.y.size * quads + 6);
    const int64_t expansions = CeilDiv(y.expanded * x.expanded, 32);
    const int64_t sums = CeilDiv(y.outputs / y.own * x.outputs / x.own * channels / 4, 32);
    const double work = (expansions * (expanding + 1.2 * depth) + sums * summing + 60 * warps) / 4;
    const double alone =
        700 + 2 * (CeilDiv(expansions, warps) * expanding + CeilDiv(sums, warps) * summing);
    const int64_t resident = std::clamp<int64_t>(
        gpu.shared_per_multiprocessor / (SharedBytes() + 2048), 1, MostResident());
    const int64_t slots = std::max<int64_t>(resident * gpu.multiprocessors / channel_tiles, 1);
    const int64_t together = std::min(resident, CeilDiv(Blocks(), gpu.multiprocessors));
    const int64_t rounds = CeilDiv(Blocks() / channel_tiles, slots);
    // Slices that end within a sector are written twice.
    return rounds * std::max(alone + (together - 1) * work / 2, 1.2 * together * work) *
           (channels % 32 ? 1.03 : 1);
  }
};

Geometry GeometryOf(const Task& task, int height, int width, int rows, int columns, int channels,
                    int threads) {
  const Window& window = task.last().window;
  return {task,
          {window.y, task.input().height, task.output().height, height, rows},
          {window.x, task.input().width, task.output().width, width, columns},
          channels,
          threads};
}

// Multiples of `own` that cover an axis in a few equal tiles, or in tiles of a few lengths.
std::vector<int> Lengths(int output, int own) {
  std::vector<int> lengths;
  for (int most : {4, 8, 14, 28}) {
    const int length = RoundUp(CeilDiv(output, CeilDiv(output, RoundUp(most, own))), own);
    if (lengths.empty() || lengths.back() != length) lengths.push_back(length);
  }
  return lengths;
}

class Expand final : public KernelTactic {
 public:
  const char* name() const override { return "expand"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const Layer& layer = region.layers[first];
    if (!gpu.card().copies_ahead || !IsPlainProduct(region, layer) || ReadsOf(layer).size() > 1 ||
        region.tensors[layer.input].channels > kMostInputs || !FeedsOnlyNext(region, first)) {
      return 0;
    }
    const Task task{&region, {first, 2}, 1};
    auto suits = [](const Axis& axis) {
      return axis.size <= 5 && axis.stride <= 2 && axis.dilation == 1 &&
             std::max(axis.pad_before, axis.pad_after) < axis.size;
    };
    const Layer& next = task.last();
    return IsDepthwise(region, next) && SizeOf(region.tensors[next.input].dtype) == 1 &&
                   next.given_weights < 0 && suits(next.window.y) && suits(next.window.x) &&
                   StepsBefore(task, 2) <= kMaxKernelSteps
               ? 2
               : 0;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    // The best tile for each kind of block, so that the candidates differ.
    std::vector<std::pair<double, Knobs>> estimates;
    for (const auto& [rows, columns] : kParts) {
      for (int channels : {32, 48, 64}) {
        for (int threads : {96, 192}) {
          std::pair<double, Knobs> best;
          for (int height : Lengths(task.output().height, rows)) {
            for (int width : Lengths(task.output().width, columns)) {
              const Geometry one =
                  GeometryOf(task, height, width, rows, columns, channels, threads);
              if (one.SharedBytes() + 2048 > gpu.shared_per_block) continue;
              if (!best.second.empty() && one.Clocks(gpu) >= best.first) continue;
              best = {one.Clocks(gpu),
                      {{"height", height},
                       {"width", width},
                       {"rows", rows},
                       {"columns", columns},
                       {"channels", channels},
                       {"threads", threads},
                       {"blocks", one.MostResident()}}};
            }
          }
          if (!best.second.empty()) estimates.push_back(std::move(best));
        }
      }
    }
    return Cheapest(std::move(estimates), kMostCandidates);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const Geometry geometry =
        GeometryOf(task, knobs.at("height"), knobs.at("width"), knobs.at("rows"),
                   knobs.at("columns"), knobs.at("channels"), knobs.at("threads"));
    KernelSpec spec = SpecifyStaged("conv_expand", task, knobs);
    spec.definitions.Define("kSourceHasZeroPoint", task.layer().zero_point != 0)
        .Define("kSharedBytes", geometry.SharedBytes());
    spec.ReadWeightsAs(QuadLayout(*task.region, task.last()));
    spec.blocks = geometry.Blocks();
    spec.threads = geometry.threads;
    spec.shared_bytes = geometry.SharedBytes();
    spec.most_resident = KernelSpec::kAllThatFit;
    spec.grid_unit = geometry.channel_tiles;
    return spec;
  }
};

}  // namespace

const Tactic& ExpandTactic() {
  static const Expand tactic;
  return tactic;
}

}  // namespace ci8
