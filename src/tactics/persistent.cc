// The two tactics of conv_persistent.cu: `persistent` on tensor cores, and `dp4a` without them.
#include <algorithm>
#include <map>
#include <tuple>

#include "program/weights.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"
#include "tactics/common/prefetched_skip.h"

namespace ci8 {
namespace {

constexpr int kMostTaps = 64;  // the bits of a mask
constexpr int kMostStages = 4;
// The likeliest shapes are tried in two ways, since the estimate knows little of latency.
constexpr size_t kMostShapes = 6, kShapesTriedTwice = 3;

// A warp takes 64 channels, and 32, 48, 64 or 96 rows.
struct Shape {
  int rows, channels, row_warps;

  int threads() const { return 32 * row_warps * channels / 64; }
  int warp_rows() const { return rows / row_warps; }
};

constexpr Shape kShapes[] = {{256, 64, 4},  {128, 128, 2}, {256, 128, 4}, {128, 256, 2},
                             {192, 128, 4}, {96, 128, 2},  {96, 256, 2},  {192, 64, 4},
                             {384, 64, 8},  {256, 64, 8},  {128, 128, 4}, {128, 64, 4},
                             {64, 128, 2},  {64, 64, 2},   {192, 256, 2}, {384, 128, 4}};

// Without cp.async, the registers that copies pass through are one more stage.
int FewestStages(const cuda::Gpu& gpu) { return gpu.card().copies_ahead ? 2 : 1; }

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
  bool resident, halo, one_tile, gathers;
  int64_t input_rows, slices, steps_per_slice, steps, channel_tiles, tiles, shared_bytes;

  Plan(const Task& task, const Knobs& knobs)
      : shape{static_cast<int>(knobs.at("rows")), static_cast<int>(knobs.at("channels")),
              static_cast<int>(knobs.at("row_warps"))},
        blocks(knobs.at("blocks")),
        depth(knobs.at("depth")),
        taps(knobs.at("taps")),
        stages(knobs.at("stages")),
        resident(knobs.at("resident")),
        halo(knobs.at("halo")),
        one_tile(knobs.count("one_tile")) {
    const Layer& conv = task.layer();
    const auto& [y, x] = conv.window;
    gathers = !halo && (conv.window.taps() * y.stride * x.stride > 1 || conv.window.padded());
    input_rows =
        shape.rows + (halo ? int64_t{y.extent() - 1} * task.input().width + x.extent() - 1 : 0);
    slices = CeilDiv(DepthBytes(task) / (halo ? conv.window.taps() : 1), depth);
    steps_per_slice = halo ? conv.window.taps() / taps : 1;
    steps = slices * steps_per_slice;
    channel_tiles = CeilDiv(task.output().padded_channels(), shape.channels);
    tiles = Tiles(task, shape.rows, shape.channels);
    const int constants = ConstantsPerChannel(conv) + (conv.zero_point && conv.window.padded());
    shared_bytes = (CeilDiv(stages - 1, steps_per_slice) + 1) * RoundUp(input_rows, 8) * depth +
                   (resident ? steps : stages) * step_weight_bytes() + halo * 128 +
                   4 * shape.channels * constants;
  }

  int64_t step_weight_bytes() const { return taps * shape.channels * depth; }
};

// What a thread needs, roughly.
int64_t Registers(const Task& task, const Plan& plan, const cuda::Gpu& gpu) {
  const int rows = plan.shape.warp_rows(), threads = plan.shape.threads();
  // The sums of 96 rows leave just enough for the plainest product.
  if (rows > 64) {
    const bool plain = task.layer().window.taps() == 1 && SkipStep(task) < 0;
    return plain && gpu.card().copies_ahead ? 255 : INT32_MAX;
  }
  const int64_t passes = CeilDiv(plan.input_rows * plan.depth, 16 * threads);
  const int64_t held = 4 * passes + !plan.resident * plan.step_weight_bytes() / (4 * threads);
  const bool unrolled = gpu.has_mma() && plan.steps_per_slice > 1 && plan.steps_per_slice <= 3;
  const int64_t places = 36 + 2 * plan.taps + 20 * unrolled + (1 + plan.gathers) * passes;
  return 2 * rows + (gpu.has_mma() ? rows / 2 : rows) + EarlyOperandRegisters(task, plan.shape) +
         places + (gpu.card().copies_ahead ? 0 : held);
}

int64_t RegisterLimit(const Plan& plan) {
  return MostRegisters(plan.blocks * plan.shape.threads());
}

bool Fits(const Task& task, const Plan& plan, const cuda::Gpu& gpu) {
  const int reserved = gpu.card().copies_ahead ? 1024 : 0;
  const int room =
      std::min(gpu.shared_per_block, gpu.shared_per_multiprocessor / plan.blocks - reserved);
  return plan.shared_bytes + TableBytes(task.layer()) <= room &&
         Registers(task, plan, gpu) <= RegisterLimit(plan);
}

// Such a plan can spill a few words and still win, so it is tried, but is no first choice.
bool MaySpill(const Task& task, const Plan& plan, const cuda::Gpu& gpu) {
  return Registers(task, plan, gpu) > RegisterLimit(plan) * 7 / 8;
}

// The tiles of the busiest multiprocessor. Blocks that stay, and have one tile more than the
// others, may well share one.
int64_t MostTiles(const Plan& plan, const cuda::Gpu& gpu) {
  const int64_t slots =
      std::max<int64_t>(gpu.multiprocessors * plan.blocks / plan.channel_tiles, 1);
  const int64_t visits = plan.one_tile ? 1 : CeilDiv(plan.tiles, slots * plan.channel_tiles);
  return visits > 1 ? visits * plan.blocks : CeilDiv(plan.tiles, gpu.multiprocessors);
}

// Clocks on the busiest multiprocessor. It only has to rank the winner among the first. The numbers
// are fitted to ResNet50's layers on stand-ins.
double Estimate(const Task& task, const Plan& plan, const cuda::Gpu& gpu) {
  constexpr double kBytesPerClock = 38, kLatency = 1200;
  const Shape& shape = plan.shape;
  const double tiles = MostTiles(plan, gpu), blocks = std::min<double>(plan.blocks, tiles);
  const double warps = shape.threads() / 32;
  const double busy = std::min({1.0, 0.85 + blocks * warps / 53, blocks * warps / 4});
  // A second block works while the first waits. A third adds little.
  const double exposed = blocks > 1 ? 0.5 : 1;
  const double clocks_per_product =
      1.0 / std::min(gpu.card().multiply_adds, 2730) + 3.9 / 2730.0 / shape.warp_rows();
  const double multiply =
      plan.step_weight_bytes() * shape.rows * clocks_per_product / busy + 12 * warps + 57 * exposed;
  const double copy = (plan.input_rows * plan.depth / plan.steps_per_slice +
                       plan.step_weight_bytes() * (plan.resident ? blocks / tiles : 1)) /
                      kBytesPerClock;
  const double wait = kLatency / (std::max(plan.stages - 1, 1) * blocks);
  const double step =
      std::max(multiply + 0.23 * std::max(wait - multiply, 0.0) + 0.16 * copy, copy);
  const double results = shape.rows * shape.channels / 128.0 * (1 + 1.1 * (SkipStep(task) >= 0));
  const double finish = results * (2.1 + 3.3 * exposed) / busy;
  return tiles * (plan.steps * step + finish + plan.one_tile * 770 / blocks);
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
  const int most_stages = gpu.card().copies_ahead ? kMostStages : 2;
  std::vector<Knobs> variants;
  for (const auto& [depth, taps, halo] : steps) {
    for (int blocks = 1; blocks * shape.threads() <= 512; ++blocks) {
      for (int stages = FewestStages(gpu); stages <= most_stages; ++stages) {
        for (bool resident : {true, false}) {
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
        // A block for each tile evens out the load, but only a neighbour can hide its start.
        variants.emplace_back(Knobs(variants.back()))["one_tile"] = 1;
      }
    }
  }
  return variants;
}

// The best of each shape, where one that shares a multiprocessor counts as another.
std::vector<Knobs> Varied(const std::vector<Knobs>& ranked) {
  auto shape_of = [](const Knobs& knobs) {
    return std::tuple(knobs.at("rows"), knobs.at("channels"), knobs.at("row_warps"),
                      knobs.at("blocks") > 1);
  };
  auto pace_of = [](const Knobs& knobs) {
    return std::pair(knobs.at("stages"), knobs.count("one_tile") && knobs.at("blocks") > 1);
  };
  std::vector<Knobs> firsts;
  std::map<size_t, Knobs> seconds;
  for (const Knobs& knobs : ranked) {
    const size_t i =
        std::find_if(firsts.begin(), firsts.end(),
                     [&](const Knobs& first) { return shape_of(first) == shape_of(knobs); }) -
        firsts.begin();
    if (i == firsts.size()) {
      if (i < kMostShapes) firsts.push_back(knobs);
    } else if (i < kShapesTriedTwice && pace_of(knobs) != pace_of(firsts[i])) {
      seconds.emplace(i, knobs);
    }
  }
  for (auto& [i, knobs] : seconds) firsts.push_back(std::move(knobs));
  return firsts;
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
      for (Knobs& knobs : Variants(task, shape, gpu)) {
        const Plan plan(task, knobs);
        if (Fits(task, plan, gpu))
          estimates.emplace_back(Estimate(task, plan, gpu), std::move(knobs));
      }
    }
    const std::vector<Knobs> ranked = Cheapest(std::move(estimates), SIZE_MAX);
    const auto safest = std::find_if(ranked.begin(), ranked.end(), [&](const Knobs& knobs) {
      return !MaySpill(task, Plan(task, knobs), gpu);
    });
    std::vector<Knobs> candidates = Varied(ranked);
    if (safest != ranked.end()) {
      candidates.erase(std::remove(candidates.begin(), candidates.end(), *safest),
                       candidates.end());
      candidates.insert(candidates.begin(), *safest);
    }
    return candidates;
  }

  // Narrow layers waste most of a tile, and one that fills no wave is bound by latency.
  bool RarelyWins(const Task& task, const cuda::Gpu& gpu) const override {
    return task.input().channels <= 4 || task.output().padded_channels() <= 32 ||
           (!uses_dp4a() && Tiles(task, 64, 64) <= gpu.multiprocessors);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const Plan plan(task, knobs);
    KernelSpec spec;
    spec.file = "conv_persistent";
    spec.definitions.DefineLayer(*task.region, task.layer())
        .Define(knobs)
        .Define("kUsesDp4a", uses_dp4a())
        .Define("kLoadsOperandsEarly", EarlyOperandRegisters(task, plan.shape) > 0);
    DefinePrefetchedSkip(spec.definitions, task);
    spec.ReadWeightsAs(MatrixLayout(*task.region, task.layer()));
    spec.blocks = plan.tiles;
    spec.threads = plan.shape.threads();
    spec.shared_bytes = plan.shared_bytes;
    spec.most_resident = plan.one_tile ? 0 : plan.blocks;
    spec.grid_unit = plan.channel_tiles;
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
