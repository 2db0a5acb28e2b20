#include "program/empty_tensors.h"

#include <algorithm>
#include <cstring>

namespace ci8 {
namespace {

Constant Make(const void* data, int64_t size, Region& region) {
  const int64_t offset = region.made->size();
  region.made->resize(offset + saved::kConstantAlignment);
  std::memcpy(region.made->data() + offset, data, size);
  return {offset, size, true};
}

// One element, which is 0.
Tensor ZeroOf(DType dtype, Region& region) {
  const int32_t bits = 0;
  Tensor zero{dtype == DType::kInt64 ? DType::kInt32 : dtype, Storage::kConstant, 1, 1, 1, false};
  zero.data = Make(&bits, zero.image_bytes(), region);
  return zero;
}

Damaged NoValue(const std::string& layer) {
  return Damaged(layer + " has no value for an empty tensor");
}

bool Sums(const Layer& layer) {
  return layer.op == Layer::Op::kProduct || layer.op == Layer::Op::kAttention ||
         (layer.op == Layer::Op::kReduce &&
          (layer.reduction == Reduction::kSum || layer.reduction == Reduction::kSumSquares));
}

// A list has room for indices even where there is nothing to list, and nothing uses those.
bool Selects(const Layer& layer) {
  return layer.op == Layer::Op::kFind || layer.op == Layer::Op::kSuppress ||
         layer.op == Layer::Op::kEmbedding;
}

void CountNoBoxes(Layer& layer, Region& region) {
  View count;
  count.tensor = region.tensors.size();
  count.axes = {{Mode{}}};
  region.tensors.push_back(ZeroOf(DType::kInt32, region));
  layer.views.resize(2);
  layer.views.push_back(count);
}

void ReplaceEmptyViews(Layer& layer, Region& region) {
  auto has_no_digits = [](const std::vector<Mode>& modes) {
    return std::any_of(modes.begin(), modes.end(), [](const Mode& mode) { return mode.size == 0; });
  };
  for (View& view : layer.views) {
    if (std::none_of(view.axes.begin(), view.axes.end(), has_no_digits)) continue;
    if (!Sums(layer) && !Selects(layer)) throw NoValue(layer.name);
    View zero;
    zero.tensor = region.tensors.size();
    for (std::vector<Mode>& modes : view.axes) {
      if (has_no_digits(modes)) modes = {Mode{}};
      for (Mode& mode : modes) mode = {mode.size};
      zero.axes.push_back(modes);
    }
    region.tensors.push_back(ZeroOf(region.tensors[view.tensor].dtype, region));
    view = zero;
  }
  if (layer.views.empty() || layer.input == layer.views[0].tensor) return;
  layer.input = layer.views[0].tensor;
  if (layer.op == Layer::Op::kSuppress && layer.views.size() > 1) CountNoBoxes(layer, region);
}

// Of a convolution or a gather whose input is empty, so that it sees nothing but padding.
void KeepOnlyPadding(Layer& layer, Region& region) {
  auto reads_inside = [&](Constant table) {
    const int32_t* indices = region.Data<int32_t>(table);
    return std::any_of(indices, indices + table.size / 4, [](int32_t at) { return at >= 0; });
  };
  const Tensor input = region.tensors[layer.input], output = region.tensors[layer.output];
  const bool is_conv = layer.op == Layer::Op::kConv;
  if (is_conv ? !WindowsFit(layer.window, input, output)
              : reads_inside(layer.rows) && reads_inside(layer.columns)) {
    throw NoValue(layer.name);
  }
  const DType sum = IsFloat(input.dtype) ? DType::kFloat32 : DType::kInt32;
  const int32_t outside[] = {-1, 0};
  View view;
  view.axes = {{{1, 0, 0, 0}, {static_cast<int>(output.pixels() * output.channels)}}};
  view.tables = Make(outside, sizeof outside, region);
  view.tensor = layer.input = region.tensors.size();
  region.tensors.push_back(ZeroOf(is_conv ? sum : input.dtype, region));
  layer.op = Layer::Op::kRearrange;
  layer.views = {view};
  layer.zero_point = 0, layer.given_weights = -1;
}

Layer ReadWithoutEmptyTensors(const saved::Json& json, Region& region) {
  const auto op = saved::KindNamed<Layer::Op>(json.at("op"));
  const bool has_no_input = !json.contains("views") &&
                            region.tensors[saved::TensorIndex(json.at("input"), region)].empty();
  if (has_no_input && op != Layer::Op::kConv && op != Layer::Op::kGather) {
    throw NoValue(json.at("name").get<std::string>());
  }
  Layer layer = saved::ReadLayer(json, region);
  has_no_input ? KeepOnlyPadding(layer, region) : ReplaceEmptyViews(layer, region);
  return layer;
}

}  // namespace

void ReadNeededLayers(const saved::Json& layers, Region& region) {
  const size_t tensors = region.tensors.size();
  auto is_empty = [&](const Port& port) { return region.tensors[port.tensor].empty(); };
  std::vector<bool> needed(tensors);
  for (std::vector<Port>* ports : {&region.inputs, &region.outputs}) {
    ports->erase(std::remove_if(ports->begin(), ports->end(), is_empty), ports->end());
    for (const Port& port : *ports) needed[region.HostOf(port.tensor)] = true;
  }
  for (auto json = layers.rbegin(); json != layers.rend(); ++json) {
    const int output = saved::TensorIndex(json->at("output"), region);
    if (region.tensors[output].empty() || !needed[region.HostOf(output)]) continue;
    region.layers.push_back(ReadWithoutEmptyTensors(*json, region));
    needed.resize(region.tensors.size());
    for (int tensor : ReadsOf(region.layers.back())) needed[region.HostOf(tensor)] = true;
  }
  std::reverse(region.layers.begin(), region.layers.end());
  for (size_t index = 0; index < tensors; ++index) {
    Tensor& tensor = region.tensors[index];
    if (!tensor.empty() && needed[region.HostOf(index)]) continue;
    // With no channels, it keeps its number, and a layer that reads it fails validation.
    tensor = ZeroOf(tensor.dtype, region);
    tensor.channels = tensor.data.size = 0;
  }
}

void FillEmptyTensors(Region& region) {
  for (Tensor& tensor : region.tensors) {
    if (tensor.empty()) tensor.channels = 1, tensor.data.size = tensor.image_bytes();
  }
}

}  // namespace ci8
