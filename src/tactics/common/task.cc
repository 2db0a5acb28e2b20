#include "tactics/common/task.h"

#include <algorithm>

#include "jit/source_builder.h"
#include "program/view.h"
#include "support/error.h"
#include "tactics/common/hopper_epilogue.h"

namespace ci8 {

std::string Describe(const Tensor& tensor) {
  std::string place;
  if (!tensor.in_arena()) place = Concat(" ", kStorageNames[static_cast<int>(tensor.storage)]);
  if (tensor.is_port() && !tensor.batched) place += " unbatched";
  if (tensor.is_slice()) place = tensor.aligned() ? " slice" : " unaligned slice";
  return Concat(NameOf(tensor.dtype), "[", tensor.height, ",", tensor.width, ",", tensor.channels,
                place, "]");
}

const char* ShortName(const Step& step) {
  return step.kind == Step::Kind::kAddTensor ? "add" : step.name();
}

namespace {

using ci8::Describe;

std::string Describe(const Window& window) {
  const auto& [y, x] = window;
  return Concat(y.size, "x", x.size, " stride ", y.stride, ",", x.stride, " dilation ", y.dilation,
                ",", x.dilation, " pad ", y.pad_before, ",", x.pad_before, ",", y.pad_after, ",",
                x.pad_after);
}

std::string DescribeOperand(const Region& region, const Step& step) {
  if (step.tensor < 0 && step.saved < 0) return step.scales ? "by channel" : "number";
  return Concat(step.tensor >= 0 ? Describe(region.tensors[step.tensor]) : "saved",
                step.zero_point || step.scale != 1 ? " scaled" : "");
}

const char* Describe(Bound bound) {
  constexpr const char* kNames[] = {"none", "0", "given"};
  return kNames[static_cast<int>(bound)];
}

std::string Describe(const Region& region, const Step& step) {
  if (step.combines()) {
    return Concat(step.is_integer() ? "integer " : "", step.name(),
                  step.swapped ? " swapped " : " ", DescribeOperand(region, step));
  }
  if (step.tensor >= 0) {
    return Concat(ShortName(step), " ", Describe(region.tensors[step.tensor]),
                  step.zero_point ? " shifted" : "");
  }
  if (step.kind == Step::Kind::kClamp)
    return Concat("clamp ", Describe(KindOfBound(step.low)), ",", Describe(KindOfBound(step.high)));
  if (step.kind == Step::Kind::kRound) return Concat("round ", step.low, ",", step.high);
  return step.name();
}

std::string Describe(const Region& region, const View& view) {
  std::string text =
      Concat(Describe(region.tensors[view.tensor]), view.zero_point ? " shifted" : "",
             view.looks_up_pixels() ? " looked up" : "");
  for (size_t axis = 0; axis < view.axes.size(); ++axis) {
    text += Concat(" by ", RunLength(region, view, axis));
    for (const auto& [size, pixel, channel, table, open] : view.axes[axis]) {
      text += table < 0 ? Concat(" ", size, ":", pixel, ",", channel) : Concat(" ", size, ":table");
    }
  }
  return text;
}

std::string DescribeViews(const Region& region, const Layer& layer) {
  std::string text;
  for (const View& view : layer.views) text += " (" + Describe(region, view) + ")";
  return text;
}

std::string DescribeOp(const Region& region, const Layer& layer) {
  const std::string name = TraitsOf(layer.op).name;
  switch (layer.op) {
    case Layer::Op::kConv:
      return Concat(name, " ", Describe(layer.window), " groups ", layer.groups,
                    layer.zero_point ? " shifted" : "", layer.given_weights >= 0 ? " given" : "");
    case Layer::Op::kMaxPool:
    case Layer::Op::kAveragePool:
      return Concat(name, " ", Describe(layer.window), layer.count_padding ? " counted" : "");
    case Layer::Op::kReshape:
      return Concat(name, " ", layer.source_planar ? "chw" : "hwc", ",",
                    layer.result_planar ? "chw" : "hwc");
    case Layer::Op::kGather:
      return Concat(name, " ", layer.phase_rows, "x", layer.phase_columns);
    case Layer::Op::kRearrange:
    case Layer::Op::kEmbedding:
    case Layer::Op::kProduct:
    case Layer::Op::kFind:
      return name + DescribeViews(region, layer);
    case Layer::Op::kTopK:
      return Concat(name, layer.largest ? "" : " smallest", DescribeViews(region, layer));
    case Layer::Op::kSuppress:
      return Concat(name, layer.centered ? " centered " : " ", layer.most_overlap, ",",
                    layer.least_score, DescribeViews(region, layer));
    case Layer::Op::kReduce:
      return Concat(name, " ", kReductionNames[static_cast<int>(layer.reduction)],
                    DescribeViews(region, layer));
    case Layer::Op::kNormalize:
      return Concat(name, " groups ", layer.groups, layer.over_pixels ? " over pixels" : "",
                    layer.centered ? " centered" : "");
    case Layer::Op::kAttention:
      return Concat(name, DescribeViews(region, layer), " to ", Describe(region, layer.result));
    case Layer::Op::kPointwise:
    case Layer::Op::kInterpolate:
    case Layer::Op::kBatchMax:
    case Layer::Op::kSoftmax:
      break;
  }
  return name;
}

// Leaves out the rest of a slice's host.
double OwnBytes(const Tensor& tensor, int batch) {
  return (tensor.is_slice() ? tensor.Whole(tensor.dtype) : tensor).bytes(batch);
}

}  // namespace

const Layer& Task::main() const {
  for (int i = 1; i < span.count; ++i) {
    if (layer(i).op == Layer::Op::kConv) return layer(i);
  }
  return layer();
}

std::vector<int> Task::Reads() const {
  std::vector<int> known, reads;
  for (int i = 0; i < span.count; ++i) {
    for (int tensor : ReadsOf(layer(i))) {
      if (std::count(known.begin(), known.end(), tensor)) continue;
      known.push_back(tensor);
      reads.push_back(tensor);
    }
    known.push_back(layer(i).output);
  }
  return reads;
}

std::string Task::Signature() const {
  std::string text = Describe(input());
  const std::vector<int> writes = WritesOf(*region, span);
  for (int i = 0; i < span.count; ++i) {
    if (i > 0 && std::count(writes.begin(), writes.end(), layer(i - 1).output)) text += " stored";
    if (i > 0 && layer(i).input != layer(i - 1).output)
      text += ", " + Describe(region->tensors[layer(i).input]);
    text += " -> " + DescribeOp(*region, layer(i));
    for (const Step& step : layer(i).epilogue) text += "; " + Describe(*region, step);
    text += " -> " + Describe(region->tensors[layer(i).output]);
  }
  return text;
}

double Task::Bytes() const {
  double bytes = 0;
  for (int tensor : WritesOf(*region, span)) bytes += OwnBytes(region->tensors[tensor], batch);
  for (int tensor : Reads()) {
    // A stride beyond the window skips part of the input.
    auto share = [](const Axis& axis) { return std::min(1.0, 1.0 * axis.size / axis.stride); };
    const Window& window = layer().window;
    bytes += OwnBytes(region->tensors[tensor], batch) *
             (tensor == layer().input ? share(window.y) * share(window.x) : 1);
  }
  for (int i = 0; i < span.count; ++i) bytes += layer(i).weights.size;
  return bytes;
}

double Task::Operations() const {
  double operations = 0;
  for (int i = 0; i < span.count; ++i) {
    const std::vector<View>& views = layer(i).views;
    if (layer(i).op == Layer::Op::kProduct || layer(i).op == Layer::Op::kAttention) {
      const int64_t depth = views[0].size(2) + (views.size() > 2 ? views[2].size(2) : 0);
      operations += 2.0 * batch * views[0].size(0) * views[0].size(1) * views[1].size(1) * depth;
    }
    if (layer(i).op != Layer::Op::kConv) continue;
    const Tensor& result = region->tensors[layer(i).output];
    operations += 2.0 * batch * result.pixels() * result.channels * layer(i).window.taps() *
                  region->tensors[layer(i).input].channels / layer(i).groups;
  }
  return operations;
}

bool FeedsOnlyNext(const Region& region, int layer) {
  const int tensor = region.layers[layer].output;
  const size_t next = layer + 1;
  if (next == region.layers.size() || region.layers[next].input != tensor) return false;
  int uses = 0;
  for (size_t later = next; later < region.layers.size(); ++later) {
    for (int read : ReadsOf(region.layers[later])) uses += region.HostOf(read) == tensor;
  }
  return uses == 1 && region.tensors[tensor].in_arena() && !region.tensors[tensor].is_slice();
}

bool IsHandedOn(const Task& task, int index) {
  const int tensor = task.layer(index).output;
  int uses = 0;
  for (int later = index + 1; later < task.span.count; ++later) {
    for (int read : ReadsOf(task.layer(later))) uses += task.region->HostOf(read) == tensor;
  }
  return uses == 1 && task.region->tensors[tensor].in_arena();
}

bool IsProjection(const Task& task, int index) {
  if (index + 1 == task.span.count || !IsHandedOn(task, index)) return false;
  const Region& region = *task.region;
  const int output = task.layer(index).output;
  const Layer& next = task.layer(index + 1);
  const int step = WholeOperandStep(region, next, 1);
  return step >= 0 && next.epilogue[step].tensor == output &&
         WritesOf(region, {task.span.first + index, 2}).size() == 1;
}

int StepsBefore(const Task& task, int end) {
  int steps = 0;
  for (int i = 0; i < end; ++i) steps += task.layer(i).epilogue.size();
  return steps;
}

}  // namespace ci8
