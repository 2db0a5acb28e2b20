// The two tactics of conv_persistent.cu: `persistent` on tensor cores, and `dp4a` without them.
#include <algorithm>
#include <optional>

#include "program/weights.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kMostTaps = 64;  // the bits of a mask
constexpr int kMostStages = 5;
constexpr size_t kMostCandidates = 4;

// A warp takes 64 channels, and 64 or 32 rows.
struct Shape {
  int rows, channels, row_warps;

  int threads() const { return 32 * row_warps * channels / 64; }
  int warp_rows() const { return rows / row_warps; }
};

constexpr Shape kShapes[] = {{256, 64, 4}, {128, 128, 2}, {256, 128, 4}, {128, 256, 2},
                             {256, 64, 8}, {128, 128, 4}, {128, 64, 4},  {64, 256, 2},
                             {64, 128, 2}, {64, 64, 2}};

int SkipStep(const Task& task) { return WholeOperandStep(*task.region, task.layer(), 4); }

// The registers that hold a thread's operands of the epilogue during the math. If they would be too
// many there are none, and the operands are loaded after it.
int EarlyOperandRegisters(const Task& task, const Shape& shape) {
  int registers = 0;
  for (const Step& step : task.layer().epilogue) {
    if (step.tensor >= 0)
      registers += SizeOf(task.region->tensors[step.tensor].dtype) * shape.warp_rows() / 2;
  }
  return registers <= 32 ? registers : 0;
}

bool CanUseHalo(const Task& task) {
  const auto& [y, x] = task.layer().window;
  return y.size * x.size > 1 && y.stride == 1 && x.stride == 1 && !task.input().open.pixels() &&
         task.output().height == task.input().height && task.output().width == task.input().width;
}

// The sizes that follow from a task and its knobs, as conv_feed.cuh derives them.
struct Plan {
  Shape shape;
  int blocks, depth, taps, stages;
  bool resident, halo, gathers;
  int64_t input_rows, slices, steps_per_slice, steps, tiles, shared_bytes;

  Plan(const Task& task, const Knobs& knobs)
      : shape{static_cast<int>(knobs.at("rows")), static_cast<int>(knobs.at("channels")),
              static_cast<int>(knobs.at("row_warps"))},
        blocks(knobs.at("blocks")),
        depth(knobs.at("depth")),
        taps(knobs.at("taps")),
        stages(knobs.at("stages")),
        resident(knobs.at("resident")),
        halo(knobs.at("halo")) {
    const Layer& conv = task.layer();
    const auto& [y, x] = conv.window;
    gathers = !halo && (conv.window.taps() * y.stride * x.stride > 1 || conv.window.padded());
    input_rows =
        shape.rows + (halo ? int64_t{y.extent() - 1} * task.input().width + x.extent() - 1 : 0);
    slices = CeilDiv(DepthBytes(task) / (halo ? conv.window.taps() : 1), depth);
    steps_per_slice = halo ? conv.window.taps() / taps : 1;
    steps = slices * steps_per_slice;
    tiles = Tiles(task, shape.rows, shape.channels);
    const int constants = ConstantsPerChannel(conv) + (conv.zero_point && conv.window.padded());
    shared_bytes = (CeilDiv(stages - 1, steps_per_slice) + 1) * RoundUp(input_rows, 8) * depth +
                   (resident ? steps : stages) * step_weight_bytes() + halo * 128 +
                   4 * shape.channels * constants;
  }

  int64_t step_weight_bytes() const { return taps * shape.channels * depth; }
};

// What a thread needs in order not to spill, roughly.
int64_t Registers(const Task& task, const Plan& plan, const cuda::Gpu& gpu) {
  const int rows = plan.shape.warp_rows(), threads = plan.shape.threads();
  const int64_t passes = CeilDiv(plan.input_rows * plan.depth, 16 * threads);
  const int64_t held = 4 * passes + plan.step_weight_bytes() / (4 * threads);
  const int64_t operands = EarlyOperandRegisters(task, plan.shape);
  return 2 * rows + (gpu.has_mma() ? rows / 4 : rows) + 40 + operands + plan.gathers * 2 * passes +
         (gpu.card().copies_ahead ? 0 : held);
}

bool Fits(const Task& task, const Plan& plan, const cuda::Gpu& gpu) {
  const int reserved = gpu.card().copies_ahead ? 1024 : 0;
  const int room =
      std::min(gpu.shared_per_block, gpu.shared_per_multiprocessor / plan.blocks - reserved);
  return plan.shared_bytes + TableBytes(task.layer()) <= room &&
         Registers(task, plan, gpu) <=
             std::min(255, 65536 / (plan.shape.threads() * plan.blocks) / 8 * 8);
}

// Clocks on the busiest multiprocessor, roughly. It only has to rank the winner among the first.
double Estimate(const Plan& plan, const cuda::Gpu& gpu) {
  constexpr double kLatency = 1000;
  const Shape& shape = plan.shape;
  const double tiles = CeilDiv(plan.tiles, gpu.multiprocessors);
  const double blocks = std::min<double>(plan.blocks, tiles), warps = blocks * shape.threads() / 32;
  const double weights = plan.steps * plan.step_weight_bytes();
  const double busy = std::min(1.0, 0.5 + warps / 16) * std::min(1.0, warps / 4);
  const double multiply = weights * shape.rows / (shape.warp_rows() == 64 ? 2400 : 2000) / busy +
                          plan.steps * 100 / blocks;
  const double copy = (plan.slices * plan.input_rows * plan.depth +
                       weights * (plan.resident ? blocks / tiles : 1)) /
                      30;
  const double wait = plan.steps * kLatency / ((plan.stages - 1) * blocks);
  const double finish = shape.rows * shape.channels / 20.0 / busy;
  const double longest = std::max({multiply, copy, wait});
  return tiles * (longest + 0.2 * (multiply + copy + wait - longest) + finish / blocks);
}

// Every way to run a shape, whether or not it fits.
std::vector<Knobs> Variants(const Task& task, const Shape& shape, const cuda::Gpu& gpu) {
  struct Step {
    int depth, taps;
    bool halo;
  };
  const Window& window = task.layer().window;
  std::vector<Step> steps{{64, 1, false}};
  if (DepthBytes(task) % 128 == 0) steps.push_back({128, 1, false});
  if (CanUseHalo(task)) {
    steps.insert(steps.end(), {{64, 1, true}, {64, window.x.size, true}});
    if (window.taps() <= 9) steps.push_back({64, static_cast<int>(window.taps()), true});
  }
  std::vector<Knobs> variants;
  for (const auto& [depth, taps, halo] : steps) {
    for (int blocks = 1; blocks * shape.threads() <= 512; ++blocks) {
      for (int stages = 2; stages <= (gpu.card().copies_ahead ? kMostStages : 2); ++stages) {
        for (bool resident : {false, true}) {
          variants.push_back({{"rows", shape.rows},
                              {"channels", shape.channels},
                              {"row_warps", shape.row_warps},
                              {"blocks", blocks},
                              {"depth", depth},
                              {"taps", taps},
                              {"stages", stages},
                              {"resident", resident},
                              {"halo", halo}});
        }
      }
    }
  }
  return variants;
}

class Persistent final : public KernelTactic {
 public:
  explicit Persistent(cuda::Products products) : products_(products) {}

  const char* name() const override { return uses_dp4a() ? "dp4a" : "persistent"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const Layer& layer = region.layers[first];
    return gpu.card().products == products_ && layer.window.taps() <= kMostTaps &&
           (uses_dp4a() ? SuitsTensorCores(region, layer) : SuitsMma(region, layer));
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const int64_t widest =
        std::min<int64_t>(RoundUp(task.output().padded_channels(), 64), WidestTile(task.layer()));
    std::vector<std::pair<double, Knobs>> estimates;
    for (const Shape& shape : kShapes) {
      if (shape.channels > widest) continue;
      std::optional<std::pair<double, Knobs>> bests[2];  // alone on a multiprocessor, and not
      for (Knobs& knobs : Variants(task, shape, gpu)) {
        const Plan plan(task, knobs);
        if (!Fits(task, plan, gpu)) continue;
        const double estimate = Estimate(plan, gpu);
        auto& best = bests[plan.blocks > 1];
        if (!best || estimate < best->first) best = {estimate, std::move(knobs)};
      }
      for (auto& best : bests)
        if (best) estimates.push_back(std::move(*best));
    }
    return Cheapest(std::move(estimates), kMostCandidates);
  }

  // Narrow layers waste most of a tile, and one that fills no wave is bound by latency.
  bool RarelyWins(const Task& task, const cuda::Gpu& gpu) const override {
    return task.input().channels <= 4 || task.output().padded_channels() <= 32 ||
           (!uses_dp4a() && Tiles(task, 64, 64) <= gpu.multiprocessors);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const Plan plan(task, knobs);
    const int skip = SkipStep(task);
    KernelSpec spec;
    spec.file = "conv_persistent";
    spec.definitions.DefineLayer(*task.region, task.layer())
        .Define(knobs)
        .Define("kUsesDp4a", uses_dp4a())
        .Define("kLoadsOperandsEarly", EarlyOperandRegisters(task, plan.shape) > 0)
        .Define("kSkipStep", skip)
        .Define("Skip", skip < 0 ? task.output()
                                 : task.region->tensors[task.layer().epilogue[skip].tensor]);
    spec.ReadWeightsAs(MatrixLayout(*task.region, task.layer()));
    spec.blocks = plan.tiles;
    spec.threads = plan.shape.threads();
    spec.shared_bytes = plan.shared_bytes;
    spec.most_resident = plan.blocks;
    spec.grid_unit = CeilDiv(task.output().padded_channels(), plan.shape.channels);
    return spec;
  }

 private:
  bool uses_dp4a() const { return products_ == cuda::Products::kDp4a; }

  cuda::Products products_;
};

}  // namespace

const Tactic& PersistentTactic() {
  static const Persistent tactic(cuda::Products::kMma);
  return tactic;
}

const Tactic& Dp4aTactic() {
  static const Persistent tactic(cuda::Products::kDp4a);
  return tactic;
}

}  // namespace ci8
