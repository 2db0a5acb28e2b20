#include "program/validate.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace ci8 {
namespace {

using Op = Layer::Op;

bool AxisFits(const Axis& axis, int input, int output) {
  const int64_t slack = int64_t{input} + axis.pad_before + axis.pad_after - axis.extent();
  return slack >= 0 && output == slack / axis.stride + 1;
}

void ValidateGivenWeights(const Region& region, const Layer& conv) {
  const Tensor &input = region.tensors[conv.input], &weights = region.tensors[conv.given_weights];
  Require(weights.is_port() && !weights.batched && conv.zero_point == 0 &&
              weights.dtype == (IsFloat(input.dtype) ? input.dtype : DType::kInt8),
          "given weights are of a wrong kind");
  const WeightStrides& strides = conv.weight_strides;
  const std::pair<int64_t, int> axes[] = {
      {strides.group, conv.groups},
      {strides.filter, region.tensors[conv.output].channels / conv.groups},
      {strides.y, conv.window.y.size},
      {strides.x, conv.window.x.size},
      {strides.channel, input.channels / conv.groups}};
  int64_t first = strides.offset, last = strides.offset;
  double count = 1;
  for (const auto& [stride, size] : axes) {
    (stride < 0 ? first : last) += stride * (size - 1);
    count *= size;
  }
  const int64_t available = weights.pixels() * weights.channels;
  Require(first >= 0 && last < available && count <= available, "weights lie outside their tensor");
}

void ValidateConv(const Region& region, const Layer& layer) {
  const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
  Require(input.aligned() && input.dtype != DType::kInt32, "a convolution has a wrong input");
  Require(input.channels % layer.groups == 0 && output.channels % layer.groups == 0,
          "groups do not divide the channels");
  Require(WindowsFit(layer.window, input, output), "a convolution has a wrong output size");
  const int64_t depth = int64_t{layer.window.taps()} * GroupDepth(layer, input);
  Require(depth <= INT32_MAX, "a filter is too large");
  Require(layer.corrections.size == (layer.zero_point ? 4 * output.padded_channels() : 0),
          "zero-point corrections have a wrong size");
  if (layer.given_weights >= 0) return ValidateGivenWeights(region, layer);
  Require(layer.weights.size == depth * output.padded_channels() * SizeOf(input.dtype),
          "weights have a wrong size");
}

// Every window must hold part of the input.
void ValidatePoolAxis(const Axis& axis, int input, int output) {
  Require(axis.dilation == 1 && axis.pad_before < axis.size &&
              int64_t{output - 1} * axis.stride - axis.pad_before < input,
          "a pooling window misses the input");
}

void ValidateIndices(const Region& region, Constant table, int lowest, int64_t input, int output) {
  const int32_t* indices = region.Data<int32_t>(table);
  Require(table.size == 4 * output &&
              std::all_of(indices, indices + output,
                          [&](int32_t index) { return index >= lowest && index < input; }),
          "an index misses the input");
}

void ValidateFill(const Tensor& input, const Layer& layer) {
  const double most = IsFloat(input.dtype) ? std::numeric_limits<float>::max() : INT32_MAX;
  Require(std::abs(layer.fill) <= most &&
              (SizeOf(input.dtype) > 1 || (layer.fill >= -128 && Holds(input, layer.fill))),
          "a fill is outside its type");
}

void ValidateResampling(const Region& region, const Layer& layer) {
  const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
  const int lowest = layer.op == Op::kGather ? -1 : 0;
  ValidateIndices(region, layer.rows, lowest, int64_t{input.height} * layer.phase_rows,
                  output.height);
  ValidateIndices(region, layer.columns, lowest, int64_t{input.width} * layer.phase_columns,
                  output.width);
  const int64_t phases = layer.phase_rows * layer.phase_columns;
  Require(phases == 1 ? input.channels == output.channels
                      : input.aligned() && input.channels == phases * output.padded_channels(),
          "resampling changes the channels");
  Require(layer.op == Op::kGather || (layer.row_fractions.size == layer.rows.size &&
                                      layer.column_fractions.size == layer.columns.size),
          "fractions have a wrong size");
  ValidateFill(input, layer);
}

void ValidateOp(const Region& region, const Layer& layer) {
  const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
  Require((input.batched || !layer.views.empty()) && output.batched,
          "a layer lacks the batch axis");
  Require(Holds(input, layer.zero_point), "a zero point is outside its type");
  switch (layer.op) {
    case Op::kConv:
      return ValidateConv(region, layer);
    case Op::kMaxPool:
    case Op::kAveragePool:
      ValidatePoolAxis(layer.window.y, input.height, output.height);
      ValidatePoolAxis(layer.window.x, input.width, output.width);
      return Require(input.channels == output.channels, "a pool changes the channels");
    case Op::kSoftmax:
      Require(layer.scale > 0, "a softmax's scale is not positive");
      [[fallthrough]];
    case Op::kPointwise:
      return Require(input.SameShape(output), "a pointwise layer changes the shape");
    case Op::kBatchMax:
      return Require(input.SameShape(output) && IsFloat(input.dtype),
                     "a batch's maximum does not fit its input");
    case Op::kReshape:
      return Require(input.pixels() * input.channels == output.pixels() * output.channels,
                     "a reshape changes the size");
    case Op::kGather:
    case Op::kInterpolate:
      return ValidateResampling(region, layer);
    case Op::kRearrange:
      ValidateFill(input, layer);
      return ValidateRearrange(region, layer);
    case Op::kEmbedding:
      return ValidateEmbedding(region, layer);
    case Op::kReduce:
      return ValidateReduce(region, layer);
    case Op::kNormalize:
      return Require(
          input.SameShape(output) && input.channels % layer.groups == 0 && layer.epsilon >= 0,
          "a norm does not fit its input");
    case Op::kProduct:
      return ValidateProduct(region, layer);
    case Op::kAttention:
      return ValidateAttention(region, layer);
    case Op::kTopK:
    case Op::kFind:
    case Op::kSuppress:
      return ValidateSelection(region, layer);
  }
}

void ValidateOperand(const Step& step, const Tensor& operand, const Tensor& output) {
  auto fits = [](int size, int wanted) { return size == wanted || size == 1; };
  Require(fits(operand.height, output.height) && fits(operand.width, output.width) &&
              fits(operand.channels, output.channels) && Holds(operand, step.zero_point) &&
              !(step.is_integer() && IsFloat(operand.dtype)),
          "a step's tensor does not fit");
}

void ValidateEpilogue(const Region& region, const Layer& layer) {
  using Kind = Step::Kind;
  const Tensor& output = region.tensors[layer.output];
  Require(layer.epilogue.size() <= kMaxLayerSteps, "an epilogue is too long");
  bool saved[kRegisters] = {};
  for (const Step& step : layer.epilogue) {
    Require(step.low <= step.high, "a range is empty");
    if (step.kind == Kind::kSave) saved[step.saved] = true;
    for (int index : {step.saved, step.condition}) {
      Require(index < 0 || saved[index], "a value is used before it is saved");
    }
    Require(!step.combines() || !step.scales || step.scales.size == 4 * output.padded_channels(),
            "a per-channel operand has a wrong size");
    if (step.kind == Kind::kChannelAffine || step.kind == Kind::kIntegerAffine) {
      Require(
          step.scales.size == 4 * output.padded_channels() && step.biases.size == step.scales.size,
          "per-channel factors have a wrong size");
    }
    if (step.kind == Kind::kIntegerLookup) {
      Require(step.table.size == step.high - step.low + 1 && step.table.size <= kMaxTableSize,
              "a table has a wrong size");
    }
    if (step.tensor >= 0) ValidateOperand(step, region.tensors[step.tensor], output);
  }
}

void ValidateInt64(const Region& region, const Layer& layer) {
  auto is_wide = [&](int tensor) { return region.tensors[tensor].dtype == DType::kInt64; };
  const std::vector<int> reads = ReadsOf(layer);
  const bool pointwise = layer.op == Op::kPointwise;
  Require(std::none_of(reads.begin() + pointwise, reads.end(), is_wide) &&
              (pointwise || !is_wide(layer.output)),
          "int64 is not a pointwise layer's input or output");
}

void ValidateTensor(const Region& region, const Tensor& tensor) {
  Require(tensor.is_port() || (tensor.dtype != DType::kInt64 && !tensor.is_bool),
          "only a port may be int64 or bool");
  Require(tensor.batched || !tensor.in_arena(), "an arena tensor lacks the batch axis");
  Require(tensor.storage != Storage::kConstant || tensor.data.size == tensor.image_bytes(),
          "a constant tensor has a wrong size");
  if (!tensor.is_slice()) return;
  const Tensor& host = region.tensors[tensor.host];
  Require(tensor.in_arena() && host.in_arena() && !host.is_slice() && host.dtype == tensor.dtype &&
              host.height == tensor.height && host.width == tensor.width &&
              tensor.first_channel + tensor.channels <= host.channels,
          "a slice does not fit its host");
}

// The runs of each host's channels that hold values so far.
class Written {
 public:
  explicit Written(const Region& region) : region_(region), runs_(region.tensors.size()) {}

  bool Has(int index) const {
    const Tensor& tensor = region_.tensors[index];
    const auto& runs = runs_[region_.HostOf(index)];
    const auto after = runs.upper_bound(tensor.first_channel);
    return tensor.storage == Storage::kConstant ||
           (after != runs.begin() &&
            std::prev(after)->second >= tensor.first_channel + tensor.channels);
  }

  void Add(int index) {
    auto& runs = runs_[region_.HostOf(index)];
    int begin = region_.tensors[index].first_channel, end = begin + region_.tensors[index].channels;
    auto after = runs.upper_bound(begin);
    if (after != runs.begin()) {
      Require(std::prev(after)->second <= begin, "a tensor is written twice");
      if (std::prev(after)->second == begin) begin = std::prev(after)->first;
    }
    if (after != runs.end() && after->first <= end) {
      Require(after->first == end, "a tensor is written twice");
      end = after->second;
      runs.erase(after);
    }
    runs[begin] = end;
  }

 private:
  const Region& region_;
  std::vector<std::map<int, int>> runs_;
};

void ValidatePorts(const Region& region) {
  std::vector<int> ports(region.tensors.size());
  Require(!region.outputs.empty(), "every result is empty");
  for (const auto* list : {&region.inputs, &region.outputs}) {
    for (const Port& port : *list) {
      const Tensor& tensor = region.tensors[port.tensor];
      double elements = 1;
      for (int64_t size : port.shape) elements *= size;
      Require(elements == tensor.pixels() * tensor.channels, "a port has a wrong shape");
      ++ports[port.tensor];
    }
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    Require(ports[i] == region.tensors[i].is_port(), "ports and tensors do not match");
  }
}

}  // namespace

bool WindowsFit(const Window& window, const Tensor& input, const Tensor& output) {
  return AxisFits(window.y, input.height, output.height) &&
         AxisFits(window.x, input.width, output.width);
}

void Validate(const Region& region) {
  for (const Tensor& tensor : region.tensors) ValidateTensor(region, tensor);
  ValidatePorts(region);
  Written written(region);
  for (const Port& port : region.inputs) written.Add(port.tensor);
  for (const Layer& layer : region.layers) {
    for (int tensor : ReadsOf(layer)) Require(written.Has(tensor), "a tensor is read too early");
    written.Add(layer.output);
    ValidateInt64(region, layer);
    ValidateOp(region, layer);
    ValidateEpilogue(region, layer);
  }
  for (size_t i = 0; i < region.tensors.size(); ++i) {
    Require(written.Has(i), "a tensor is never written");
  }
}

}  // namespace ci8
