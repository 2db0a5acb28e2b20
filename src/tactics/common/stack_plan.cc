#include "tactics/common/stack_plan.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kMostTaps = 31;  // a word has a bit for each, and one to spare
constexpr int kMostChannels = 2048;

// The first tap's pixel for a row of the output, as Traffic::Corner has it but for the padding.
int64_t Corner(const Tensor& input, const Tensor& output, const Window& window, int64_t row) {
  const int64_t y = row % output.pixels() / output.width, x = row % output.width;
  return row / output.pixels() * input.pixels() + y * window.y.stride * input.width +
         x * window.x.stride;
}

// Whether later windows never start earlier, so that those of a tile lie in one run of pixels.
bool WindowsAscend(const Tensor& input, const Tensor& output, const Window& window) {
  auto rises_at = [&](int64_t row) {
    return Corner(input, output, window, row - 1) <= Corner(input, output, window, row);
  };
  return rises_at(output.width) && rises_at(output.pixels());
}

// The longest such run. Each line and each image that a tile enters adds a fixed jump, and a tile
// that starts as late as it can in an image enters the most of both.
int64_t RunLength(const Tensor& input, const Tensor& output, const Window& window, int rows) {
  int64_t longest = 0;
  const int64_t step = std::gcd<int64_t>(rows, output.pixels());
  const int64_t earliest = std::max<int64_t>(0, output.pixels() - rows - step * output.width);
  for (int64_t first = output.pixels() - step; first >= earliest; first -= step) {
    longest = std::max(longest, Corner(input, output, window, first + rows - 1) -
                                    Corner(input, output, window, first));
  }
  return longest + int64_t{window.y.extent() - 1} * input.width + window.x.extent();
}

bool CanBeStacked(const Region& region, const Layer& layer, bool is_first) {
  if (layer.op != Layer::Op::kConv || layer.given_weights >= 0) return false;
  const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
  for (const Tensor* tensor : {&input, &output}) {
    if (SizeOf(tensor->dtype) != 1 || !tensor->aligned() || tensor->channels > kMostChannels)
      return false;
  }
  if (layer.window.taps() == 1) return layer.groups == 1 && !layer.window.padded();
  return is_first && (layer.groups == 1 || IsDepthwise(region, layer)) &&
         layer.window.taps() <= kMostTaps && WindowsAscend(input, output, layer.window);
}

// The layer whose result is the input of this one, or -1 if that is fetched.
int SourceOf(const Task& task, int index) {
  if (index == 0 || IsProjection(task, index)) return -1;
  return index - 1 - IsProjection(task, index - 1);
}

}  // namespace

bool IsStack(const Task& task) {
  const Region& region = *task.region;
  for (int i = 0; i < task.span.count; ++i) {
    if (!CanBeStacked(region, task.layer(i), i == 0)) return false;
  }
  for (int i = 0; i < task.span.count; ++i) {
    const Layer& layer = task.layer(i);
    if (i + 1 < task.span.count && !IsHandedOn(task, i)) return false;
    const int source = SourceOf(task, i);
    if (source >= 0 && (layer.input != task.layer(source).output ||
                        layer.window.y.stride * layer.window.x.stride != 1))
      return false;
    // The `shortcut` tactic is for a projection with nothing before it.
    if (IsProjection(task, i) && (i == 0 || IsProjection(task, i - 1))) return false;
  }
  return StepsBefore(task, task.span.count) <= kMaxKernelSteps;
}

StackPlan::StackPlan(const Task& task, const StackShape& shape) : task(task), shape(shape) {
  int64_t partial_bytes = 0;
  for (int i = 0; i < task.span.count; ++i) {
    const Layer& layer = task.layer(i);
    StackLayer plan{};
    plan.depthwise = layer.groups > 1;
    plan.corrects = layer.zero_point != 0;
    plan.slice = RoundUp(CeilDiv(task.region->tensors[layer.output].channels, shape.cluster), 16);
    PlanTensors(i, plan);
    DivideAmongWarps(layer, plan);
    plan.weight_bytes = plan.slice * plan.steps * (plan.depthwise ? 2 : 32 * layer.window.taps());
    plan.weights_from = std::exchange(weight_bytes, weight_bytes + plan.weight_bytes);
    plan.weights_at = Reserve(plan.weight_bytes);
    const bool uncounted = plan.corrects && layer.window.padded();
    plan.constants_at = Reserve(4 * plan.slice * (ConstantsPerChannel(layer) + uncounted));
    if (plan.parts > 1)
      partial_bytes = std::max<int64_t>(partial_bytes, 4 * plan.parts * shape.rows * plan.slice);
    layers.push_back(plan);
  }
  partials_at = Reserve(partial_bytes);
}

int StackPlan::Reserve(int64_t bytes) {
  return std::exchange(shared_bytes, shared_bytes + RoundUp(bytes, 128));
}

void StackPlan::PlanTensors(int index, StackLayer& plan) {
  const Region& region = *task.region;
  const Layer& layer = task.layer(index);
  const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
  double moved = 0;
  if (const int source = SourceOf(task, index); source >= 0) {
    plan.source_channels = layers[source].slice, plan.source_at = layers[source].result_at;
  } else {
    const bool window = layer.window.taps() > 1;
    const int64_t rows = window ? RunLength(input, output, layer.window, shape.rows) : shape.rows;
    plan.fetched_rows = rows;
    plan.source_channels = plan.depthwise ? plan.slice : input.padded_channels();
    plan.source_at = Reserve((rows + window) * OddPitch(plan.source_channels));
    plan.places_at = Reserve(window * 8 * shape.rows);
    moved += rows * plan.source_channels;
  }

  const int slice_bytes = shape.rows * OddPitch(plan.slice);
  const int step = WholeOperandStep(region, layer, 1);
  const bool projected = index > 0 && IsProjection(task, index - 1);
  plan.skip_step = step < 0 ? -1 : StepsBefore(task, index) + step;
  plan.fetches_skip = step >= 0 && !projected;
  plan.skip_at = projected ? layers.back().result_at : Reserve(plan.fetches_skip * slice_bytes);

  plan.stores_result = std::count(writes_.begin(), writes_.end(), layer.output);
  plan.shares_result =
      shape.cluster > 1 && index + 1 < task.span.count && !IsProjection(task, index);
  plan.result_at = Reserve(int64_t{slice_bytes} * (plan.shares_result ? shape.cluster : 1));
  moved += (plan.fetches_skip + plan.stores_result) * slice_bytes;
  if (plan.shares_result) moved += 3 * (shape.cluster - 1) * slice_bytes, latency_ += 600;
  latency_ += moved / 48, work_ += moved / 96;
}

void StackPlan::DivideAmongWarps(const Layer& layer, StackLayer& plan) {
  const int taps = layer.window.taps(), all_blocks = shape.rows / 16, all_slabs = plan.slice / 16;
  const int least_steps = plan.depthwise
                              ? CeilDiv(taps, 2)
                              : CeilDiv(task.region->tensors[layer.input].padded_channels(), 32);
  const double finish = 16 * (3 + 1.5 * layer.epilogue.size());  // for 16 rows of a slab
  double best = INFINITY, best_work = 0;
  for (int blocks : {1, 2, 3, 4}) {
    for (int slabs : {1, 2, 3, 4}) {
      if (all_blocks % blocks || all_slabs % slabs || blocks * slabs > 8) continue;
      const int units = all_blocks / blocks * all_slabs / slabs;
      const int most_parts = plan.depthwise ? 1 : std::clamp(shape.warps / units, 1, least_steps);
      for (int parts = 1; parts <= most_parts; ++parts) {
        const int steps = RoundUp(least_steps, parts);
        const double own_steps = steps / parts * (plan.depthwise ? 1 : taps);
        const int loads = plan.depthwise ? blocks * slabs : blocks + slabs;
        const double shared_memory = 4 * loads * own_steps * units * parts;
        const double tensor_cores = 13 * blocks * slabs * own_steps * CeilDiv(units * parts, 4);
        const double adding = parts > 1 ? 100 + 16 * parts * all_blocks * all_slabs : 0;
        const double finishing = parts > 1 ? finish * all_blocks * all_slabs / 4
                                           : finish * blocks * slabs * CeilDiv(units, 4);
        const double waits = CeilDiv(units, shape.warps) * (150 + 20 * own_steps);
        const double work = std::max(shared_memory, tensor_cores) + adding + finishing / 2;
        if (work + finishing / 2 + waits >= best) continue;
        best = work + finishing / 2 + waits, best_work = work;
        plan.row_blocks = blocks, plan.slabs = slabs, plan.parts = parts, plan.steps = steps;
      }
    }
  }
  latency_ += best, work_ += best_work;
}

bool StackPlan::Fits(const cuda::Gpu& gpu) const {
  int tables = 0;
  for (int i = 0; i < task.span.count; ++i) tables += TableBytes(task.layer(i));
  return shared_bytes + tables <= gpu.shared_per_block;
}

double StackPlan::Clocks(const cuda::Gpu& gpu) const {
  const int places = ClustersAtOnce(shape.cluster, 1, gpu);
  const int resident =
      std::min<int64_t>(gpu.shared_per_multiprocessor / (shared_bytes + 2048), 16 / shape.warps);
  const int64_t tiles = CeilDiv(CeilDiv(task.output_rows(), shape.rows), places);
  const int64_t together = std::clamp<int64_t>(resident, 1, tiles);
  const int64_t rounds = CeilDiv(tiles, together), starts = shape.cluster > 1 ? rounds : 1;
  // With room to spare, weights arrive while the kernel before still runs.
  const double weights = together * weight_bytes / (resident > tiles ? 128.0 : 96.0);
  return starts * (1500 + weights) + rounds * (latency_ + (together - 1) * 0.7 * work_);
}

std::vector<char> StackPlan::MakeWeights() const {
  const Region& region = *task.region;
  std::vector<char> image(int64_t{shape.cluster} * weight_bytes);
  for (int i = 0; i < task.span.count * shape.cluster; ++i) {
    const int rank = i / task.span.count;
    const Layer& layer = task.layer(i % task.span.count);
    const StackLayer& plan = layers[i % task.span.count];
    const int taps = layer.window.taps(), depth = GroupDepth(layer, region.tensors[layer.input]);
    const int filters = region.tensors[layer.output].padded_channels() - rank * plan.slice;
    const char* from = region.Data<char>(layer.weights);
    char* to = &image[int64_t{rank} * weight_bytes + plan.weights_from];
    auto copy = [&](int at, int filter, int tap, int channel, int bytes) {
      if (filter >= filters || tap >= taps || channel >= depth) return;
      const int64_t row = int64_t{rank * plan.slice + filter} * taps + tap;
      std::memcpy(to + at, from + row * depth + channel, bytes);
    };
    if (plan.depthwise) {
      // [slab][step][four channels][tap of the step][channel]
      for (int at = 0; at < plan.weight_bytes; ++at) {
        const int filter = at / 32 / plan.steps * 16 + at / 8 % 4 * 4 + at % 4;
        copy(at, filter, at / 32 % plan.steps * 2 + at / 4 % 2, 0, 1);
      }
      continue;
    }
    // [slab][tap][step][lane][eight columns][half of the step]. The columns are in the order that
    // leaves each lane four consecutive channels.
    for (int word = 0; word < plan.weight_bytes / 4; ++word) {
      const int lane = word / 4 % 32, step = word / 128, column = lane / 4;
      const int filter = step / plan.steps / taps * 16 + column / 2 * 4 + (word & 2) + column % 2;
      copy(4 * word, filter, step / plan.steps % taps,
           step % plan.steps * 32 + word % 2 * 16 + lane % 4 * 4, 4);
    }
  }
  return image;
}

}  // namespace ci8
