// Runs a 1x1 convolution and the one that projects its skip as two sums of conv_wgmma.cu, so that
// the skip is neither written nor read.
#include <algorithm>
#include <cstring>

#include "support/error.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"
#include "tactics/common/tensor_maps.h"

namespace ci8 {
namespace {

constexpr int kBarrierBytes = 512, kMostStages = 16;
constexpr size_t kMostCandidates = 3;

struct Shape {
  int rows, channels, blocks, teams;
};

// Two sums of 128 channels need more registers than three warpgroups have.
constexpr Shape kShapes[] = {{64, 64, 1, 1}, {64, 64, 2, 1}, {128, 64, 1, 1}, {64, 128, 1, 2}};

bool IsOneTap(const Region& region, const Layer& layer) {
  return SuitsTensorCores(region, layer) && layer.groups == 1 && layer.given_weights < 0 &&
         layer.window.taps() == 1 && !layer.window.padded() && CanMapWindows(layer.window);
}

int Depth(const Task& task, int layer) {
  return task.region->tensors[task.layer(layer).input].padded_channels();
}

int64_t Boxes(const Task& task, int box) {
  return CeilDiv(Depth(task, 0), box) + CeilDiv(Depth(task, 1), box);
}

int64_t SharedBytes(const Task& task, const Knobs& knobs) {
  const int64_t box = knobs.at("depth"), channels = knobs.at("channels");
  return knobs.at("stages") * knobs.at("boxes") * knobs.at("rows") * box +
         Boxes(task, box) * box * channels + kBarrierBytes +
         4 * channels * (ConstantsPerChannel(task.layer(0)) + ConstantsPerChannel(task.layer(1)));
}

// A filter's weights for both sums lie in one row, each padded to whole boxes.
std::vector<char> JoinWeights(const Task& task, int box) {
  const int64_t filters = task.output().padded_channels(), pitch = Boxes(task, box) * box;
  std::vector<char> joined((filters + kWeightOverreadRows) * pitch);
  for (int64_t filter = 0; filter < filters; ++filter) {
    for (int i = 0; i < 2; ++i) {
      std::memcpy(&joined[filter * pitch + i * RoundUp(Depth(task, 0), box)],
                  task.region->Data<char>(task.layer(i).weights) + filter * Depth(task, i),
                  Depth(task, i));
    }
  }
  return joined;
}

void EncodeMaps(const Task& task, const Knobs& knobs, const Memory& memory, KernelCall& call) {
  const int box = knobs.at("depth"), channels = knobs.at("channels");
  auto map_input = [&](const Layer& layer) {
    const Box rows{static_cast<int>(knobs.at("rows")), box, true};
    const Tensor& input = task.region->tensors[layer.input];
    return layer.window.y.stride * layer.window.x.stride == 1
               ? MapRows(memory.tensors[layer.input], input, task.batch, rows)
               : MapWindows(memory.tensors[layer.input], input, task.batch, layer.window, rows);
  };
  call.maps.operand = map_input(task.layer(0));
  call.maps.input = map_input(task.layer(1));
  call.maps.weights =
      MapWeights(reinterpret_cast<CUdeviceptr>(call.params.weights),
                 task.output().padded_channels(), Boxes(task, box) * box, {channels, box, true},
                 SlabChannels(channels, SizeOf(task.output().dtype)));
  // The kernel's own epilogue comes first.
  const int next = SetSteps(call.params, 0, task.layer(1).epilogue, memory);
  SetSteps(call.params, next, task.layer(0).epilogue, memory);
}

class Shortcut final : public KernelTactic {
 public:
  const char* name() const override { return "shortcut"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    if (!gpu.has_wgmma() || first + 1 == static_cast<int>(region.layers.size())) return 0;
    const Task task{&region, {first, 2}, 1};
    const bool suits =
        IsOneTap(region, task.layer(0)) && IsOneTap(region, task.layer(1)) &&
        IsProjection(task, 0) && StepsBefore(task, 2) <= kMaxKernelSteps &&
        WholeOperandStep(region, task.last(), 2) == WholeOperandStep(region, task.last(), 1);
    return suits && !Propose(task, gpu).empty() ? 2 : 0;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const bool wide =
        RoundUp(Depth(task, 0), 64) % 128 == 0 && RoundUp(Depth(task, 1), 64) % 128 == 0;
    const int box = wide ? 128 : 64;
    const int depth = Boxes(task, box) * box;
    std::vector<std::pair<double, Knobs>> estimates;
    for (const auto& [rows, channels, blocks, teams] : kShapes) {
      if (channels > RoundUp(task.output().channels, 64)) continue;
      const int64_t visits = CeilDiv(Tiles(task, rows, channels), gpu.multiprocessors * blocks);
      const int budget =
          std::min(gpu.shared_per_block, gpu.shared_per_multiprocessor / blocks - 1024) -
          TableBytes(task.layer(0)) - TableBytes(task.layer(1));
      Knobs knobs{{"rows", rows},   {"channels", channels}, {"blocks", blocks},
                  {"teams", teams}, {"registers", 0},       {"shared_constants", 1},
                  {"depth", box},   {"boxes", 1},           {"resident", 1},
                  {"halo", 0},      {"operand_stages", 1},  {"stages", 0}};
      const int64_t room = (budget - SharedBytes(task, knobs)) / (rows * box);
      knobs["stages"] = std::min<int64_t>({room, visits * Boxes(task, box), kMostStages});
      if (knobs["stages"] < 2 || visits < teams) continue;
      if (channels == 128) knobs["registers"] = 232;
      const double multiply = rows * channels * depth / 4096.0, copy = rows * depth / 40.0;
      const double finish = rows * channels / (rows * blocks * teams > 64 ? 9.0 : 6.0);
      const double tile = blocks * teams > 1 ? std::max({multiply, copy, finish}) + finish / 4
                                             : std::max(multiply, copy) + finish;
      estimates.push_back({blocks * (visits * tile + channels * depth / 64.0), knobs});
    }
    return Cheapest(std::move(estimates), kMostCandidates);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const override {
    const Region& region = *task.region;
    const Layer& projection = task.layer();
    const Tensor& projected = region.tensors[projection.output];
    const Task last{&region, {task.span.first + 1, 1}, task.batch};
    KernelSpec spec =
        dynamic_cast<const KernelTactic&>(FindTactic("wgmma")).Specify(last, knobs, gpu);
    spec.definitions.Append("#define HAS_PROJECTION\nstruct Projection {")
        .Define("Input", task.input())
        .Define("Output", projected)
        .Define(projection.window)
        .Define("Epilogue", {region, projection.epilogue, task.input().dtype, projected,
                             static_cast<int>(last.layer().epilogue.size())})
        .Append(Concat("static constexpr bool kCorrects = ", projection.zero_point != 0, ";\n};"));
    spec.shared_bytes = SharedBytes(task, knobs);
    spec.layout.reset();
    spec.make_weights = [task, box = knobs.at("depth")] { return JoinWeights(task, box); };
    spec.encode_maps = [task, knobs](const Memory& memory, KernelCall& call) {
      EncodeMaps(task, knobs, memory, call);
    };
    return spec;
  }
};

}  // namespace

const Tactic& ShortcutTactic() {
  static const Shortcut tactic;
  return tactic;
}

}  // namespace ci8
