#include <algorithm>
#include <optional>

#include "program/weights.h"
#include "support/error.h"
#include "tactics/common/border_corrections.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"
#include "tactics/common/tensor_maps.h"

namespace ci8 {
namespace {

constexpr int kBarrierBytes = 512;
constexpr int kMostStages = 8;         // twice as many for teams
constexpr int kMostOperandStages = 4;  // for each team
constexpr int kBorrowedRegisters = 160;
constexpr size_t kMostCandidates = 7;
constexpr int64_t kMostBorderCorrections = 1 << 22;

// A warpgroup takes 64 rows. `blocks` share a multiprocessor, and `teams` a block.
struct Shape {
  int rows, channels, blocks, teams = 1;
  // Streaming from DRAM is faster with about 32 KiB in flight on a multiprocessor than with more.
  bool shallow = false;

  int warpgroups() const { return rows / 64 * teams; }
};

constexpr Shape kShapes[] = {{64, 64, 1},  {64, 64, 2},   {64, 64, 4},  {64, 128, 2},  {128, 64, 1},
                             {128, 64, 2}, {128, 128, 1}, {192, 64, 1}, {192, 128, 1}, {64, 32, 4},
                             {128, 32, 2}, {192, 32, 1},  {192, 32, 2}};

// These pay only where a multiprocessor has several tiles. The estimate cannot rank them.
constexpr Shape kShapesForManyTiles[] = {
    {64, 128, 1, 3}, {64, 128, 1, 2}, {64, 64, 1, 3}, {64, 128, 2, 1, true}};

// A skip of bytes or of float16 comes through shared memory.
int StageableStep(const Task& task) { return WholeOperandStep(*task.region, task.layer(), 2); }

// The bytes of one element of that tensor.
int StagedSize(const Task& task) {
  const int step = StageableStep(task);
  return step < 0 ? 1 : SizeOf(task.region->tensors[task.layer().epilogue[step].tensor].dtype);
}

// The padding after one line of a halo image doubles as that before the next.
int HaloSize(const Axis& axis, int size) {
  return size + std::max(axis.pad_before, axis.pad_after);
}

// The sizes that follow from a task and its knobs, as conv_wgmma.cu derives them.
struct Geometry {
  int rows, channels, depth, boxes, stages, operand_stages;
  bool resident, halo, shared_constants;
  WeightLayout layout;
  int halo_height, halo_width, input_rows, constant_bytes, operand_pitch;
  int64_t weight_boxes, steps, channel_tiles, tiles;

  Geometry(const Task& task, const Knobs& knobs)
      : rows(knobs.at("rows")),
        channels(knobs.at("channels")),
        depth(knobs.at("depth")),
        boxes(knobs.at("boxes")),
        stages(knobs.at("stages")),
        operand_stages(knobs.at("operand_stages")),
        resident(knobs.at("resident")),
        halo(knobs.at("halo")),
        shared_constants(knobs.at("shared_constants")),
        layout(MatrixLayout(*task.region, task.layer(), depth)) {
    const auto& [y, x] = task.layer().window;
    halo_height = HaloSize(y, task.input().height);
    halo_width = HaloSize(x, task.input().width);
    input_rows = rows + (halo ? (y.extent() - 1) * halo_width + x.extent() - 1 : 0);
    constant_bytes = shared_constants ? 4 * channels * ConstantsPerChannel(task.layer()) : 0;
    operand_pitch = channels * StagedSize(task);
    const int64_t boxes_per_tap = CeilDiv(layout.tap_depth * SizeOf(task.input().dtype), depth);
    weight_boxes = y.size * x.size * boxes_per_tap;
    steps = halo ? boxes_per_tap : weight_boxes / boxes;
    channel_tiles = CeilDiv(task.output().padded_channels(), channels);
    const int64_t all_rows =
        halo ? int64_t{task.batch} * halo_height * halo_width : task.output_rows();
    tiles = CeilDiv(all_rows, rows) * channel_tiles;
  }

  int64_t SharedBytes() const {
    return stages * RoundUp(boxes * input_rows * depth, 1024) +
           (resident ? weight_boxes : stages * weight_boxes / steps) * channels * depth +
           operand_stages * rows * operand_pitch + kBarrierBytes + constant_bytes;
  }
};

bool CanUseHalo(const Task& task, const Geometry& geometry) {
  const auto& [y, x] = task.layer().window;
  return y.size * x.size > 1 && y.size * x.size <= 25 && y.stride == 1 && x.stride == 1 &&
         !task.input().open.pixels() && task.output().height <= geometry.halo_height &&
         task.output().width <= geometry.halo_width && geometry.input_rows <= 1024 &&
         geometry.tiles * geometry.rows <= kMaxPixels;
}

enum Weights { kStreamed, kResident, kResidentWithHalo, kStreamedWithHalo };

// All but the rings' sizes.
Knobs KnobsOf(const Task& task, const Shape& shape, Weights weights, int boxes) {
  const int tap_bytes = DepthBytes(task) / task.layer().window.taps();
  // The sums of 128 channels and two constants for each fill 160 registers. Three warpgroups have
  // that many only with the producer's.
  const bool wide = shape.channels == 128;
  const bool shared_constants =
      wide && (ConstantsPerChannel(task.layer()) > 2 || StagedSize(task) > 1);
  const bool borrows = wide && !shared_constants && shape.warpgroups() == 3;
  return {{"rows", shape.rows},
          {"channels", shape.channels},
          {"blocks", shape.blocks},
          {"teams", shape.teams},
          {"registers", borrows ? kBorrowedRegisters : 0},
          {"shared_constants", shared_constants},
          {"depth", tap_bytes <= 32                                                ? 32
                    : RoundUp(tap_bytes, 64) % 128 || weights == kStreamedWithHalo ? 64
                                                                                   : 128},
          {"boxes", boxes},
          {"resident", weights == kResident || weights == kResidentWithHalo},
          {"halo", weights == kResidentWithHalo || weights == kStreamedWithHalo},
          {"stages", 0},
          {"operand_stages", 0}};
}

// A cache of the first release lacks these knobs. Its rings leave no room for shared constants.
Knobs WithDefaults(Knobs knobs) {
  const bool borrows = knobs.at("channels") == 128 && knobs.at("rows") == 192;
  knobs.insert({{"teams", 1},
                {"boxes", 1},
                {"shared_constants", 0},
                {"registers", borrows ? kBorrowedRegisters : 0}});
  return knobs;
}

// Gives the rings as many slots as are useful and fit.
std::optional<Knobs> FitRings(const Task& task, const Shape& shape, Weights weights,
                              const cuda::Gpu& gpu, int boxes = 1) {
  Knobs knobs = KnobsOf(task, shape, weights, boxes);
  Geometry geometry(task, knobs);
  if (geometry.weight_boxes % boxes || (geometry.halo && !CanUseHalo(task, geometry)))
    return std::nullopt;
  const int64_t visits =
      std::max<int64_t>(CeilDiv(geometry.tiles, gpu.multiprocessors * shape.blocks),
                        task.input().open.pixels() ? 3 : 1);
  const int budget =
      std::min(gpu.shared_per_block, gpu.shared_per_multiprocessor / shape.blocks - 1024) -
      TableBytes(task.layer());
  const int most_stages = shape.shallow ? 3 : kMostStages * std::min(shape.teams, 2);
  const int most_operands = shape.shallow ? 2 : kMostOperandStages * shape.teams;
  const int useful = std::min<int64_t>(geometry.steps * visits, most_stages);
  const bool stages_operand = !geometry.halo && StageableStep(task) >= 0;
  if (shape.shallow && !(stages_operand && geometry.steps == 1)) return std::nullopt;

  // The two rings grow in turn, so that they reach about as many tiles ahead.
  geometry.stages = std::min(useful, geometry.halo ? 2 : 3);
  geometry.operand_stages = stages_operand * shape.teams;
  if (geometry.SharedBytes() > budget) return std::nullopt;
  auto grow = [&](int& slots, int more, int64_t most) {
    if (slots + more > most) return false;
    slots += more;
    return geometry.SharedBytes() <= budget || (slots -= more, false);
  };
  for (bool grown = true; grown;) {
    const int64_t reach = std::min<int64_t>(visits, geometry.stages / geometry.steps + 1);
    grown = (stages_operand &&
             grow(geometry.operand_stages, shape.teams, std::min<int64_t>(reach, most_operands))) ||
            grow(geometry.stages, 1, useful);
  }
  knobs["stages"] = geometry.stages;
  knobs["operand_stages"] = geometry.operand_stages;
  return knobs;
}

bool SuitsChannels(const Task& task, const Shape& shape) {
  const int channels = task.output().padded_channels();
  return shape.channels <= std::min<int64_t>(RoundUp(channels, 64), WidestTile(task.layer())) &&
         (shape.channels == 32) == (channels <= 32);
}

std::vector<Knobs> ProposeForManyTiles(const Task& task, const cuda::Gpu& gpu) {
  std::vector<Knobs> candidates;
  for (const Shape& shape : kShapesForManyTiles) {
    if (!SuitsChannels(task, shape) ||
        Tiles(task, shape.rows, shape.channels) <= 2 * gpu.multiprocessors * shape.blocks)
      continue;
    if (shape.channels == 64 && !candidates.empty()) continue;
    auto knobs =
        shape.channels == 64 ? FitRings(task, shape, kResidentWithHalo, gpu) : std::nullopt;
    // A team multiplies alone, so the time between its steps is lost. Longer steps lose less, but
    // leave fewer slots to copy ahead into. Two teams try the one, and three the other.
    for (int boxes = shape.teams == 2 ? 4 : 1; boxes > 0 && !knobs; --boxes) {
      knobs = FitRings(task, shape, kResident, gpu, boxes);
      if (knobs && boxes > 1 && knobs->at("stages") < 4) knobs.reset();
    }
    if (knobs) candidates.push_back(*knobs);
  }
  return candidates;
}

// A deep layer with few tiles is bound by what each multiprocessor can fetch, so it uses more.
std::vector<Knobs> ProposeForFewTiles(const Task& task, const cuda::Gpu& gpu) {
  std::vector<Knobs> candidates;
  if (task.output().padded_channels() <= 32 || Tiles(task, 64, 32) > gpu.multiprocessors ||
      DepthBytes(task) < 768)
    return candidates;
  for (const auto& [shape, weights] : {std::pair{Shape{64, 32, 1}, kResident},
                                       {{64, 32, 2}, kStreamed},
                                       {{64, 64, 1}, kStreamed}}) {
    auto knobs = FitRings(task, shape, weights, gpu, 2);
    if (!knobs) knobs = FitRings(task, shape, weights, gpu, 3);
    if (knobs) candidates.push_back(*knobs);
  }
  return candidates;
}

// Where no tile's weights fit beside a halo and there is one wave, copies take most of the time.
std::optional<Knobs> ProposeForLongFilters(const Task& task, const cuda::Gpu& gpu) {
  if (FitRings(task, {64, 64, 1}, kResidentWithHalo, gpu)) return std::nullopt;
  for (const Shape& shape : {Shape{64, 32, 1}, {64, 64, 1}, {128, 64, 1}}) {
    const auto knobs = FitRings(task, shape, kStreamedWithHalo, gpu);
    if (knobs && Geometry(task, *knobs).tiles <= gpu.multiprocessors) return knobs;
  }
  return std::nullopt;
}

// Clocks on the busiest multiprocessor, roughly. It only has to rank the winner among the first.
double Estimate(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) {
  const Geometry g(task, knobs);
  const double tiles = CeilDiv(g.tiles, gpu.multiprocessors), depth = g.weight_boxes * g.depth;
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
      layer.window.taps() * geometry.layout.tap_depth * SizeOf(task.input().dtype),
      {geometry.channels, geometry.depth, true},
      SlabChannels(geometry.channels, SizeOf(task.region->tensors[layer.output].dtype)));
  if (geometry.operand_stages) {
    const int added = layer.epilogue[StageableStep(task)].tensor;
    maps.operand = MapRows(memory.tensors[added], task.region->tensors[added], task.batch,
                           {geometry.rows, geometry.operand_pitch, false});
  }
}

class Wgmma final : public KernelTactic {
 public:
  const char* name() const override { return "wgmma"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const Layer& layer = region.layers[first];
    return gpu.has_wgmma() && SuitsMma(region, layer) && CanMapWindows(layer.window) &&
           (!BorderCorrections::AreNeeded(layer) ||
            BorderCorrections(region, layer).size() <= kMostBorderCorrections);
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    std::vector<std::pair<double, Knobs>> estimates;
    for (const Shape& shape : kShapes) {
      if (!SuitsChannels(task, shape)) continue;
      auto whole = FitRings(task, shape, kResident, gpu);
      if (!whole) whole = FitRings(task, shape, kStreamed, gpu);
      for (const auto& knobs : {whole, FitRings(task, shape, kResidentWithHalo, gpu)}) {
        if (knobs) estimates.push_back({Estimate(task, *knobs, gpu), *knobs});
      }
    }
    std::vector<Knobs> candidates = ProposeForManyTiles(task, gpu);
    // Two of those displace one of the others, to keep tuning short.
    const size_t room = kMostCandidates - candidates.size() / 2;
    for (Knobs& knobs : Cheapest(std::move(estimates), room))
      candidates.push_back(std::move(knobs));
    for (Knobs& knobs : ProposeForFewTiles(task, gpu)) candidates.push_back(std::move(knobs));
    if (const auto knobs = ProposeForLongFilters(task, gpu)) candidates.push_back(*knobs);
    return candidates;
  }

  KernelSpec Specify(const Task& task, const Knobs& given, const cuda::Gpu&) const override {
    const Knobs knobs = WithDefaults(given);
    const Geometry geometry(task, knobs);
    if (geometry.halo && !CanUseHalo(task, geometry))
      throw Unsupported("too many pixels for a halo");
    const BorderCorrections borders(*task.region, task.layer());
    const bool open = task.input().open.pixels();
    KernelSpec spec;
    spec.file = "conv_wgmma";
    // Only whole warpgroups can give up registers.
    spec.threads = 2 * geometry.rows * knobs.at("teams") + (knobs.at("registers") ? 128 : 32);
    spec.definitions
        .DefineLayer(*task.region, task.layer(), geometry.operand_stages ? StageableStep(task) : -1)
        .Define(knobs)
        .Define("kHaloHeight", geometry.halo ? geometry.halo_height : 0)
        .Define("kHaloWidth", geometry.halo ? geometry.halo_width : 0)
        .Define("kStagedSize", StagedSize(task))
        .Define("kInputRows", geometry.input_rows)
        .DefineSize("kFirstInnerY", borders.y.first_inner, open)
        .DefineSize("kLastInnerY", borders.y.last_inner, open)
        .DefineSize("kFirstInnerX", borders.x.first_inner, open)
        .DefineSize("kLastInnerX", borders.x.last_inner, open);
    spec.ReadWeightsAs(geometry.layout);
    if (BorderCorrections::AreNeeded(task.layer())) {
      spec.make_corrections = [borders] { return borders.Make(); };
    }
    spec.blocks = geometry.tiles;
    spec.shared_bytes = geometry.SharedBytes();
    spec.most_resident = knobs.at("blocks");
    spec.grid_unit = geometry.resident || geometry.shared_constants ? geometry.channel_tiles : 1;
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
