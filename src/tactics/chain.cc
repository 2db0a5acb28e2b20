#include <algorithm>
#include <cstring>

#include "program/weights.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kSlabBytes = 64 * 64;
// Of the tensors that a thread holds whole in registers.
constexpr int kMostSlabs = 2;

struct Shape {
  int warpgroups, stages, rows = 16;  // the rows of a warp
};

// Streaming from DRAM is fastest with about 32 KiB in flight on a multiprocessor.
constexpr std::initializer_list<Shape> kShapes = {{3, 2}, {3, 3}, {4, 2}, {2, 4}};
// mma.sync needs registers for weights too. On Turing they also hold the stages. Warps of 32 rows
// may spill, so each follows a shape of 16 that fits wherever it does.
constexpr std::initializer_list<Shape> kAmpereShapes = {
    {2, 4}, {2, 2, 32}, {2, 2}, {2, 1, 32}, {3, 2}};
constexpr std::initializer_list<Shape> kTuringShapes = {{2, 2}, {3, 1}, {3, 2}, {4, 1}};

std::initializer_list<Shape> ShapesFor(const cuda::Gpu& gpu) {
  return gpu.has_wgmma() ? kShapes : gpu.card().copies_ahead ? kAmpereShapes : kTuringShapes;
}

int Slabs(const Region& region, int tensor) {
  return CeilDiv(region.tensors[tensor].padded_channels(), 64);
}

// The layers of a task, by their part in conv_chain.cu.
struct Parts {
  const Layer *window, *projection, *expansion, *reduction;
  int skip_step;  // of the expansion, or -1

  explicit Parts(const Task& task)
      : window(task.layer().window.taps() > 1 ? &task.layer() : nullptr),
        projection(task.span.count - !!window == 3 ? &task.layer(!!window) : nullptr),
        expansion(&task.layer(task.span.count - 2)),
        reduction(&task.last()),
        skip_step(WholeOperandStep(*task.region, *expansion, 1)) {}

  // The tensor that the expansion's epilogue reads, and the one that the kernel reads for it.
  // Without a skip, any tensor will do.
  int Added() const {
    return skip_step < 0 ? expansion->output : expansion->epilogue[skip_step].tensor;
  }
  int Skip() const { return projection ? projection->input : Added(); }
};

// A small window that keeps the image's size.
bool IsPlainWindow(const Region& region, const Layer& layer) {
  auto suits = [](const Axis& axis) {
    return axis.size <= 3 && axis.stride == 1 && axis.extent() <= 9 &&
           axis.pad_before + axis.pad_after + 1 == axis.extent();
  };
  return SuitsTensorCores(region, layer) && layer.groups == 1 && layer.given_weights < 0 &&
         suits(layer.window.y) && suits(layer.window.x) && Slabs(region, layer.input) <= kMostSlabs;
}

bool IsChain(const Task& task, const cuda::Gpu& gpu) {
  const Region& region = *task.region;
  const Parts parts(task);
  const int windows = !!parts.window, products = task.span.count - windows;
  if (products < 2 || products > 3) return false;
  for (int i = 0; i < task.span.count; ++i) {
    if (!(i < windows ? IsPlainWindow : IsPlainProduct)(region, task.layer(i))) return false;
    if (i + 1 < task.span.count && !IsHandedOn(task, i)) return false;
  }
  // Its copies travel with those of the skip.
  if (parts.window &&
      (!gpu.has_wgmma() || parts.skip_step < 0 || parts.expansion->input != parts.window->output ||
       WritesOf(region, task.span).front() == parts.window->output)) {
    return false;
  }
  if (parts.projection &&
      (!IsProjection(task, windows) || Slabs(region, parts.projection->input) > kMostSlabs)) {
    return false;
  }
  return StepsBefore(task, task.span.count) <= kMaxKernelSteps &&
         parts.reduction->input == parts.expansion->output &&
         Slabs(region, parts.expansion->input) <= kMostSlabs &&
         Slabs(region, parts.reduction->output) <= kMostSlabs;
}

int64_t SharedBytes(const Task& task, const Shape& shape, const cuda::Gpu& gpu) {
  int64_t bytes = kChainBarrierBytes;
  if (gpu.card().copies_ahead) bytes += shape.warpgroups * shape.stages * 4 * shape.rows * 64;
  for (int i = 0; i < task.span.count; ++i) {
    const Layer& layer = task.layer(i);
    const auto& [y, x] = layer.window;
    const int64_t slabs = Slabs(*task.region, layer.input);
    const int constants = ConstantsPerChannel(layer) + (layer.zero_point && layer.window.padded());
    bytes += Slabs(*task.region, layer.output) *
             (kSlabBytes * slabs * layer.window.taps() + 64 * 4 * constants);
    // As window_lines.cuh keeps them.
    if (layer.window.taps() > 1)
      bytes += 512 + 4 * shape.warpgroups * y.size * slabs * 64 * (15 + x.extent());
  }
  return bytes;
}

// Appends a layer's weights as the kernel keeps them in shared memory.
void AppendWeights(std::vector<char>& image, const Region& region, const Layer& layer) {
  const int depth = region.tensors[layer.input].padded_channels();
  const int filters = region.tensors[layer.output].padded_channels();
  const int columns = 64 * Slabs(region, layer.output), slabs = Slabs(region, layer.input);
  const int taps = layer.window.taps(), words = taps * slabs * columns * 16;
  const size_t start = image.size();
  image.resize(start + 4 * words);
  for (int word = 0; word < words; ++word) {
    // A thread holds 16 channels in a row. wgmma takes 4 of every 16 inputs from it, and gives it 2
    // of every 8 columns.
    const int tap = word / 16 / columns / slabs;
    const int channel = word / 16 / columns % slabs * 64 + word % 4 * 16 + word / 4 % 4 * 4;
    const int column = word / 16 % columns;
    const int filter = column / 64 * 64 + column % 8 / 2 * 16 + column % 64 / 8 * 2 + column % 2;
    if (filter >= filters || channel >= depth) continue;
    const int swizzled = word ^ (word / 32 % 4 * 4);
    std::memcpy(&image[start + 4 * swizzled],
                region.Data<char>(layer.weights) + (filter * taps + tap) * depth + channel, 4);
  }
}

SourceBuilder DefineChain(const Task& task) {
  const Region& region = *task.region;
  const Parts parts(task);
  const auto& [window, projection, expansion, reduction, skip_step] = parts;
  const Tensor &source = region.tensors[expansion->input], &skip = region.tensors[parts.Skip()];
  const Tensor &projected = region.tensors[parts.Added()],
               &input = region.tensors[reduction->input];
  auto steps_of = [](const Layer* layer) { return layer ? layer->epilogue : std::vector<Step>{}; };
  const int first_step = StepsBefore(task, !!window);
  const int second_step = StepsBefore(task, task.span.count - 2);
  const int third_step = StepsBefore(task, task.span.count - 1);
  SourceBuilder definitions;
  return definitions.Define("Seen", task.input())
      .Define("Source", source)
      .Define("Skip", skip)
      .Define("Projected", projected)
      .Define("Input", input)
      .Define("Output", task.output())
      .Define(task.layer().window)
      .Define(SavedLayout(region, *reduction))
      .Define("kSkipStep", skip_step < 0 ? -1 : second_step + skip_step)
      .Define("kProjects", projection != nullptr)
      .Define("kStoresInput", WritesOf(region, task.span).size() > 1)
      .Define("kWindowHasZeroPoint", window && window->zero_point != 0)
      .Define("kProjectionHasZeroPoint", projection && projection->zero_point != 0)
      .Define("kExpansionHasZeroPoint", expansion->zero_point != 0)
      .Define("kHasZeroPoint", reduction->zero_point != 0)
      .Define("WindowEpilogue", {region, steps_of(window), task.input().dtype, source})
      .Define("ProjectionEpilogue",
              {region, steps_of(projection), skip.dtype, projected, first_step})
      .Define("ExpansionEpilogue",
              {region, expansion->epilogue, source.dtype, input, second_step, skip_step})
      .Define("Epilogue", {region, reduction->epilogue, input.dtype, task.output(), third_step});
}

class Chain final : public KernelTactic {
 public:
  const char* name() const override { return "chain"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    for (int count : {4, 3, 2}) {
      const Task task{&region, {first, count}, 1};
      if (gpu.has_mma() && task.span.end() <= static_cast<int>(region.layers.size()) &&
          IsChain(task, gpu) && !Propose(task, gpu).empty()) {
        return count;
      }
    }
    return 0;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    int budget = gpu.shared_per_block;
    for (int i = 0; i < task.span.count; ++i) budget -= TableBytes(task.layer(i));
    std::vector<Knobs> candidates;
    for (const Shape& shape : ShapesFor(gpu)) {
      // Four warpgroups have 128 registers, which is too few for the sums of two slabs.
      if (shape.warpgroups == 4 && Slabs(*task.region, task.last().output) > 1) continue;
      if (SharedBytes(task, shape, gpu) > budget) continue;
      candidates.push_back({{"warpgroups", shape.warpgroups}, {"stages", shape.stages}});
      if (!gpu.has_wgmma()) candidates.back()["rows"] = shape.rows;
    }
    return candidates;
  }

  KernelSpec Specify(const Task& task, const Knobs& given, const cuda::Gpu& gpu) const override {
    Knobs knobs = given;
    knobs.insert({"rows", 16});
    const Shape shape{static_cast<int>(knobs.at("warpgroups")),
                      static_cast<int>(knobs.at("stages")), static_cast<int>(knobs.at("rows"))};
    KernelSpec spec;
    spec.file = "conv_chain";
    spec.definitions = DefineChain(task).Define(knobs).Append(
        gpu.has_wgmma() ? "#define USE_WGMMA 1" : "#define USE_WGMMA 0");
    spec.blocks = CeilDiv(task.output_rows(), 4 * shape.rows);
    spec.threads = 128 * shape.warpgroups;
    spec.shared_bytes = SharedBytes(task, shape, gpu);
    spec.most_resident = 1;
    spec.make_weights = [task] {
      std::vector<char> image;
      for (int i = 0; i < task.span.count; ++i) AppendWeights(image, *task.region, task.layer(i));
      return image;
    };
    return spec;
  }
};

}  // namespace

const Tactic& ChainTactic() {
  static const Chain tactic;
  return tactic;
}

}  // namespace ci8
