#include <algorithm>
#include <optional>

#include "program/weights.h"
#include "support/error.h"
#include "tactics/common/border_corrections.h"
#include "tactics/common/kernel_tactic.h"
#include "tactics/common/tensor_maps.h"

namespace ci8 {
namespace {

constexpr int kBarrierBytes = 256;
constexpr int kMostStages = 8;
constexpr int64_t kMostBorderCorrections = 1 << 22;

// A warpgroup takes 64 rows. `blocks` share a multiprocessor.
struct Shape {
  int rows, channels, blocks;
};

constexpr Shape kShapes[] = {{64, 64, 1},  {64, 64, 2},   {64, 64, 4},  {64, 128, 2},  {128, 64, 1},
                             {128, 64, 2}, {128, 128, 1}, {192, 64, 1}, {192, 128, 1}, {64, 32, 4},
                             {128, 32, 2}, {192, 32, 1},  {192, 32, 2}};

// The first step that reads an arena tensor of bytes in the output's shape, or -1.
int StageableStep(const Task& task) {
  const std::vector<Step>& steps = task.layer().epilogue;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i].tensor < 0) continue;
    const Tensor& added = task.region->tensors[steps[i].tensor];
    if (added.aligned() && SizeOf(added.dtype) == 1 && added.SameShape(task.output())) return i;
  }
  return -1;
}

// Tables come first in shared memory, and the rings start on the next kibibyte.
int TableBytes(const Layer& layer) {
  const auto tables = std::count_if(layer.epilogue.begin(), layer.epilogue.end(),
                                    [](const Step& step) { return step.table.size > 0; });
  return RoundUp(tables * kMaxTableBytes, 1024);
}

// The padding after one line of a halo image doubles as that before the next.
int HaloSize(const Axis& axis, int size) {
  return size + std::max(axis.pad_before, axis.pad_after);
}

// The sizes that follow from a task and its knobs, as conv_wgmma.cu derives them.
struct Geometry {
  int rows, channels, depth, stages, operand_stages;
  bool resident, halo;
  WeightLayout layout;
  int halo_height, halo_width, input_rows;
  int64_t weight_steps, steps, channel_tiles, tiles;

  Geometry(const Task& task, const Knobs& knobs)
      : rows(knobs.at("rows")),
        channels(knobs.at("channels")),
        depth(knobs.at("depth")),
        stages(knobs.at("stages")),
        operand_stages(knobs.at("operand_stages")),
        resident(knobs.at("resident")),
        halo(knobs.at("halo")),
        layout(MatrixLayout(*task.region, task.layer(), depth)) {
    const auto& [y, x] = task.layer().window;
    halo_height = HaloSize(y, task.input().height);
    halo_width = HaloSize(x, task.input().width);
    input_rows = rows + (halo ? (y.extent() - 1) * halo_width + x.extent() - 1 : 0);
    weight_steps = y.size * x.size * CeilDiv(layout.tap_depth, depth);
    steps = halo ? CeilDiv(layout.tap_depth, depth) : weight_steps;
    channel_tiles = CeilDiv(task.output().padded_channels(), channels);
    const int64_t all_rows =
        halo ? int64_t{task.batch} * halo_height * halo_width : task.output_rows();
    tiles = CeilDiv(all_rows, rows) * channel_tiles;
  }

  int64_t SharedBytes() const {
    return stages * RoundUp(input_rows * depth, 1024) +
           (resident ? weight_steps : stages) * channels * depth +
           operand_stages * rows * channels + kBarrierBytes;
  }
};

bool CanUseHalo(const Task& task, const Geometry& geometry) {
  const auto& [y, x] = task.layer().window;
  return y.size * x.size > 1 && y.size * x.size <= 25 && y.stride == 1 && x.stride == 1 &&
         task.output().height <= geometry.halo_height &&
         task.output().width <= geometry.halo_width && geometry.input_rows <= 1024 &&
         geometry.tiles * geometry.rows <= kMaxPixels;
}

// Gives the rings as many slots as are useful and fit.
std::optional<Knobs> FitRings(const Task& task, const Shape& shape, bool resident, bool halo,
                              const cuda::Gpu& gpu) {
  const int tap_depth = MatrixLayout(*task.region, task.layer()).tap_depth;
  Knobs knobs{{"rows", shape.rows},
              {"channels", shape.channels},
              {"blocks", shape.blocks},
              {"depth", tap_depth <= 32                ? 32
                        : RoundUp(tap_depth, 64) % 128 ? 64
                                                       : 128},
              {"resident", resident},
              {"halo", halo},
              {"stages", 0},
              {"operand_stages", 0}};
  Geometry geometry(task, knobs);
  if (halo && !CanUseHalo(task, geometry)) return std::nullopt;
  const int64_t visits = CeilDiv(geometry.tiles, gpu.multiprocessors * shape.blocks);
  const int budget =
      std::min(gpu.shared_per_block, gpu.shared_per_multiprocessor / shape.blocks - 1024) -
      TableBytes(task.layer());
  const int useful = std::min<int64_t>(geometry.steps * visits, kMostStages);
  const bool stages_operand = !halo && StageableStep(task) >= 0;

  // The two rings grow in turn, so that they reach about as many tiles ahead.
  geometry.stages = std::min(useful, halo ? 2 : 3);
  geometry.operand_stages = stages_operand;
  if (geometry.SharedBytes() > budget) return std::nullopt;
  auto grow = [&](int& slots, int64_t most) {
    if (slots >= most) return false;
    ++slots;
    return geometry.SharedBytes() <= budget || (--slots, false);
  };
  for (bool grown = true; grown;) {
    const int64_t reach = std::min<int64_t>(visits, geometry.stages / geometry.steps + 1);
    grown = (stages_operand && grow(geometry.operand_stages, std::min<int64_t>(reach, 4))) ||
            grow(geometry.stages, useful);
  }
  knobs["stages"] = geometry.stages;
  knobs["operand_stages"] = geometry.operand_stages;
  return knobs;
}

// Clocks on the busiest multiprocessor, roughly. It only has to rank the winner among the first.
double Estimate(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) {
  const Geometry g(task, knobs);
  const double tiles = CeilDiv(g.tiles, gpu.multiprocessors), depth = g.weight_steps * g.depth;
  const double weight_loads = g.resident ? std::min<double>(tiles, knobs.at("blocks")) : tiles;
  const double multiply = tiles * g.rows * g.channels * depth / 4096;
  const double copy =
      (tiles * g.steps * g.input_rows * g.depth + weight_loads * g.channels * depth) / 48;
  const double warps = g.rows / 16 * std::min<double>(tiles, knobs.at("blocks"));
  const double finish = tiles * g.rows * g.channels / std::min(16.0, 1.2 * warps);
  return std::max(multiply, copy) + finish;
}

void EncodeMaps(const Task& task, const Geometry& geometry, const Memory& memory,
                KernelCall& call) {
  TensorMaps& maps = call.maps;
  const Layer& layer = task.layer();
  const CUdeviceptr input = memory.tensors[layer.input];
  const Box box{geometry.input_rows, geometry.depth, true};
  Window window = layer.window;
  if (geometry.halo) {
    for (Axis* axis : {&window.y, &window.x}) {
      *axis = {1, 1, 1, axis->pad_before, HaloSize(*axis, 0) - axis->pad_before};
    }
  }
  const bool plain =
      layer.window.taps() == 1 && !window.padded() && window.y.stride * window.x.stride == 1;
  maps.input = plain ? MapRows(input, task.input(), task.batch, box)
                     : MapWindows(input, task.input(), task.batch, window, box);
  maps.weights = MapWeights(
      reinterpret_cast<CUdeviceptr>(call.params.weights), task.output().padded_channels(),
      layer.window.taps() * geometry.layout.tap_depth, {geometry.channels, geometry.depth, true});
  if (geometry.operand_stages) {
    const int added = layer.epilogue[StageableStep(task)].tensor;
    maps.operand = MapRows(memory.tensors[added], task.region->tensors[added], task.batch,
                           {geometry.rows, SlabChannels(geometry.channels), false});
  }
}

class Wgmma final : public KernelTactic {
 public:
  const char* name() const override { return "wgmma"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const Layer& layer = region.layers[first];
    return gpu.has_wgmma() && SuitsTensorCores(region, layer) && CanMapWindows(layer.window) &&
           (!BorderCorrections::AreNeeded(layer) ||
            BorderCorrections(region, layer).size() <= kMostBorderCorrections);
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    std::vector<std::pair<double, Knobs>> estimates;
    for (const Shape& shape : kShapes) {
      const int channels = task.output().padded_channels();
      if (shape.channels > RoundUp(channels, 64) || (shape.channels == 32) != (channels <= 32))
        continue;
      if (shape.channels > WidestTile(task.layer())) continue;
      auto whole = FitRings(task, shape, true, false, gpu);
      if (!whole) whole = FitRings(task, shape, false, false, gpu);
      for (const auto& knobs : {whole, FitRings(task, shape, true, true, gpu)}) {
        if (knobs) estimates.push_back({Estimate(task, *knobs, gpu), *knobs});
      }
    }
    return Cheapest(std::move(estimates), 7);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const Geometry geometry(task, knobs);
    if (geometry.halo && !CanUseHalo(task, geometry))
      throw Unsupported("too many pixels for a halo");
    const BorderCorrections borders(*task.region, task.layer());
    KernelSpec spec;
    spec.file = "conv_wgmma";
    spec.threads = 2 * geometry.rows + 32;
    spec.definitions
        .DefineLayer(*task.region, task.layer(), geometry.operand_stages ? StageableStep(task) : -1)
        .Define(knobs)
        .Define("kHaloHeight", geometry.halo_height)
        .Define("kHaloWidth", geometry.halo_width)
        .Define("kInputRows", geometry.input_rows)
        .Define("kFirstInnerY", borders.y.first_inner)
        .Define("kLastInnerY", borders.y.last_inner)
        .Define("kFirstInnerX", borders.x.first_inner)
        .Define("kLastInnerX", borders.x.last_inner);
    spec.ReadWeightsAs(geometry.layout);
    if (BorderCorrections::AreNeeded(task.layer())) {
      spec.make_corrections = [borders] { return borders.Make(); };
    }
    spec.blocks = geometry.tiles;
    spec.shared_bytes = geometry.SharedBytes();
    spec.most_resident = knobs.at("blocks");
    spec.grid_unit = geometry.resident ? geometry.channel_tiles : 1;
    spec.encode_maps = [task, geometry](const Memory& memory, KernelCall& call) {
      EncodeMaps(task, geometry, memory, call);
    };
    return spec;
  }
};

}  // namespace

const Tactic& WgmmaTactic() {
  static const Wgmma tactic;
  return tactic;
}

}  // namespace ci8
