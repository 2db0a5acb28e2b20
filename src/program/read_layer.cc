#include "program/read.h"

namespace ci8::saved {
namespace {

Axis ReadAxis(const Json& json) {
  Axis axis;
  axis.size = Integer(json.at("size"), 1, kMaxWindow);
  axis.stride = Integer(json.at("stride"), 1, kMaxWindow);
  axis.dilation = Integer(json.at("dilation"), 1, kMaxWindow);
  axis.pad_before = Integer(json.at("pad_before"), 0, kMaxWindow);
  axis.pad_after = Integer(json.at("pad_after"), 0, kMaxWindow);
  return axis;
}

void ReadWeights(const Json& json, const Region& region, Layer& conv) {
  conv.groups = Integer(json.at("groups"), 1, kMaxExtent);
  if (conv.zero_point != 0) {
    conv.corrections = ReadRange(json.at("corrections"), region);
  }
  if (json.contains("given_weights")) {
    const Json& given = json.at("given_weights");
    auto stride = [&](int axis) { return Int32(List(given.at("strides")).at(axis)); };
    conv.given_weights = TensorIndex(given.at("tensor"), region);
    conv.weight_strides = {
        Int32(given.at("offset")), stride(0), stride(1), stride(2), stride(3), stride(4)};
    return;
  }
  conv.weights = ReadRange(json.at("weights"), region.constants_size);
  const int64_t depth = GroupDepth(conv, region.tensors[conv.input]);
  const int64_t length = depth * conv.window.taps();
  Require(length <= INT32_MAX, "a filter is too large");
  const int group_filters = region.tensors[conv.output].channels / conv.groups;
  conv.weight_strides = {0, group_filters * length, length, conv.window.x.size * depth, depth, 1};
}

Mode ReadMode(const Json& json) {
  Mode mode;
  mode.size = Integer(json.at("size"), 0, INT32_MAX);
  if (json.contains("table")) {
    mode.table = Integer(json.at("table"), 0, INT32_MAX / 2);
  } else {
    mode.pixel = Int32(json.at("pixel")), mode.channel = Int32(json.at("channel"));
  }
  return mode;
}

View ReadView(const Json& json, const Region& region) {
  View view;
  view.tensor = TensorIndex(json.at("tensor"), region);
  view.pixel = Int32(json.at("pixel")), view.channel = Int32(json.at("channel"));
  view.zero_point = ZeroPoint(json);
  view.scale = Finite(json.at("scale"));
  view.tables = ReadRange(json.at("tables"), region);
  for (const Json& modes : List(json.at("axes"))) {
    Require(!List(modes).empty() && modes.size() <= kMaxModes, "an axis has wrong modes");
    view.axes.emplace_back();
    for (const Json& mode : modes) view.axes.back().push_back(ReadMode(mode));
  }
  if (json.contains("pixel_table")) {
    view.pixel_table = ReadMode(json.at("pixel_table"));
    Require(view.looks_up_pixels(), "a view's table is missing");
  }
  return view;
}

void ReadViews(const Json& json, const Region& region, Layer& layer) {
  for (const Json& view : List(json.at("views"))) layer.views.push_back(ReadView(view, region));
  Require(!layer.views.empty() && layer.views[0].tensor == layer.input, "a layer has wrong views");
}

}  // namespace

Layer ReadLayer(const Json& json, const Region& region) {
  using Op = Layer::Op;
  auto range = [&](const char* name) { return ReadRange(json.at(name), region); };
  auto window = [&] {
    return Window{ReadAxis(json.at("window").at("y")), ReadAxis(json.at("window").at("x"))};
  };
  Layer layer;
  layer.name = json.at("name").get<std::string>();
  layer.op = KindNamed<Op>(json.at("op"));
  layer.input = TensorIndex(json.at("input"), region);
  layer.output = TensorIndex(json.at("output"), region);
  for (const Json& step : List(json.at("epilogue"))) {
    layer.epilogue.push_back(ReadStep(step, region));
  }
  switch (layer.op) {
    case Op::kConv:
      layer.window = window();
      layer.zero_point = ZeroPoint(json);
      ReadWeights(json, region, layer);
      break;
    case Op::kAveragePool:
      layer.zero_point = ZeroPoint(json);
      layer.count_padding = json.at("count_padding").get<bool>();
      [[fallthrough]];
    case Op::kMaxPool:
      layer.window = window();
      break;
    case Op::kPointwise:
    case Op::kBatchMax:
      break;
    case Op::kReshape:
      layer.source_planar = json.at("source_planar").get<bool>();
      layer.result_planar = json.at("result_planar").get<bool>();
      break;
    case Op::kGather:
      layer.rows = range("rows"), layer.columns = range("columns");
      layer.phase_rows = Integer(json.value("phase_rows", Json(1)), 1, kMaxWindow);
      layer.phase_columns = Integer(json.value("phase_columns", Json(1)), 1, kMaxWindow);
      layer.fill = json.at("fill").get<double>();
      break;
    case Op::kInterpolate:
      layer.rows = range("rows"), layer.row_fractions = range("row_fractions");
      layer.columns = range("columns"), layer.column_fractions = range("column_fractions");
      layer.zero_point = ZeroPoint(json);
      break;
    case Op::kSoftmax:
      layer.scale = Finite(json.at("scale"));
      break;
    case Op::kRearrange:
      layer.fill = json.at("fill").get<double>();
      [[fallthrough]];
    case Op::kEmbedding:
    case Op::kProduct:
    case Op::kFind:
      ReadViews(json, region, layer);
      break;
    case Op::kReduce:
      ReadViews(json, region, layer);
      layer.reduction = OneOf<Reduction>(json.at("kind"), kReductionNames);
      break;
    case Op::kNormalize:
      layer.groups = Integer(json.at("groups"), 1, kMaxExtent);
      layer.over_pixels = json.at("over_pixels").get<bool>();
      layer.centered = json.at("centered").get<bool>();
      layer.epsilon = Finite(json.at("epsilon"));
      layer.scale = Finite(json.at("scale"));
      layer.zero_point = ZeroPoint(json);
      break;
    case Op::kAttention:
      ReadViews(json, region, layer);
      layer.result = ReadView(json.at("result"), region);
      layer.scale = Finite(json.at("scale"));
      break;
    case Op::kTopK:
      ReadViews(json, region, layer);
      layer.largest = json.at("largest").get<bool>();
      break;
    case Op::kSuppress:
      ReadViews(json, region, layer);
      layer.centered = json.at("centered").get<bool>();
      layer.most_overlap = Finite(json.at("most_overlap"));
      if (!json.at("least_score").is_null()) layer.least_score = Finite(json.at("least_score"));
      break;
  }
  return layer;
}

}  // namespace ci8::saved
