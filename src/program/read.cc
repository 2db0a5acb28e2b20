// Turns saved bytes into a Program. Each number's range is checked here; validate.cc checks that
// they agree with each other.
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "program/program.h"
#include "program/validate.h"
#include "support/checksum.h"
#include "support/error.h"

namespace ci8 {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxExtent = 1 << 24;
constexpr int64_t kMaxWindow = 1 << 15;
constexpr int64_t kConstantAlignment = 256;

struct Preamble {
  char magic[4];
  uint32_t version;
  uint32_t checksum;
  uint32_t header_size;
};

int64_t Integer(const Json& value, int64_t low, int64_t high) {
  Require(value.is_number_integer() && value >= low && value <= high, "a number is out of range");
  return value.get<int64_t>();
}

int32_t Int32(const Json& value) { return Integer(value, INT32_MIN, INT32_MAX); }
int ZeroPoint(const Json& json) { return Integer(json.at("zero_point"), -128, 255); }

float Finite(const Json& value) {
  const double number = value.get<double>();
  Require(std::abs(number) <= std::numeric_limits<float>::max(), "a factor is not finite");
  return static_cast<float>(number);
}

const Json& List(const Json& value) {
  Require(value.is_array(), "a list is expected");
  return value;
}

// `names` are in the order of the enumeration.
template <class Enum, size_t N>
Enum OneOf(const Json& value, const char* const (&names)[N]) {
  const std::string name = value.get<std::string>();
  int index = 0;
  for (const char* known : names) {
    if (name == known) return static_cast<Enum>(index);
    ++index;
  }
  throw Damaged(Concat("'", name, "' is unknown"));
}

Constant ReadRange(const Json& json, int64_t available) {
  Constant range;
  range.offset = Integer(json.at("offset"), 0, available);
  range.size = Integer(json.at("size"), 0, available - range.offset);
  Require(range.offset % kConstantAlignment == 0, "a constant is misaligned");
  return range;
}

Tensor ReadTensor(const Json& json, const Region& region, int64_t tensors) {
  Tensor tensor;
  tensor.dtype = OneOf<DType>(json.at("dtype"), kDTypeNames);
  tensor.storage = OneOf<Storage>(json.at("storage"), kStorageNames);
  tensor.height = Integer(json.at("height"), 1, kMaxExtent);
  tensor.width = Integer(json.at("width"), 1, kMaxExtent);
  tensor.channels = Integer(json.at("channels"), 1, kMaxExtent);
  Require(tensor.pixels() <= INT32_MAX / tensor.padded_channels(), "a tensor is too large");
  tensor.batched = json.value("batched", true) && tensor.storage != Storage::kConstant;
  if (tensor.storage == Storage::kConstant) {
    tensor.data = ReadRange(json.at("data"), region.constants_size);
  }
  if (const Json within = json.value("within", Json()); !within.is_null()) {
    tensor.host = Integer(within.at("tensor"), 0, tensors - 1);
    tensor.first_channel = Integer(within.at("channel"), 0, kMaxExtent);
  }
  return tensor;
}

template <class Kind>
Kind KindNamed(const Json& value) {
  const std::string name = value.get<std::string>();
  for (int index = 0; const char* known = TraitsOf(static_cast<Kind>(index)).name; ++index) {
    if (name == known) return static_cast<Kind>(index);
  }
  throw Damaged(Concat("'", name, "' is unknown"));
}

int TensorIndex(const Json& value, const Region& region) {
  return Integer(value, 0, static_cast<int64_t>(region.tensors.size()) - 1);
}

Step ReadStep(const Json& json, const Region& region) {
  using Kind = Step::Kind;
  Step step;
  step.kind = KindNamed<Kind>(json.at("kind"));
  switch (step.kind) {
    case Kind::kAffine:
      step.bias = Finite(json.at("bias"));
      [[fallthrough]];
    case Kind::kLeakyRelu:
      step.scale = Finite(json.at("scale"));
      break;
    case Kind::kChannelAffine:
    case Kind::kIntegerAffine:
      step.scales = ReadRange(json.at("scales"), region.constants_size);
      step.biases = ReadRange(json.at("biases"), region.constants_size);
      break;
    case Kind::kAddTensor:
    case Kind::kIntegerAddTensor:
      step.scale = step.is_integer() ? Int32(json.at("scale")) : double{Finite(json.at("scale"))};
      [[fallthrough]];
    case Kind::kMultiplyTensor:
      step.tensor = TensorIndex(json.at("tensor"), region);
      [[fallthrough]];
    case Kind::kMultiplySaved:
      step.zero_point = ZeroPoint(json);
      break;
    case Kind::kClamp:
      step.low = json.at("low").is_null() ? -INFINITY : Finite(json.at("low"));
      step.high = json.at("high").is_null() ? INFINITY : Finite(json.at("high"));
      break;
    case Kind::kIntegerLookup:
      step.table = ReadRange(json.at("table"), region.constants_size);
      step.signed_table = json.at("signed").get<bool>();
      [[fallthrough]];
    case Kind::kRound:
      step.low = Integer(json.at("low"), -kMaxWindow, kMaxWindow);
      step.high = Integer(json.at("high"), -kMaxWindow, kMaxWindow);
      break;
    case Kind::kIntegerClamp:
      step.low = Int32(json.at("low"));
      step.high = Int32(json.at("high"));
      break;
    case Kind::kIntegerShift:
      step.bits = Integer(json.at("bits"), 0, 31);
      break;
    case Kind::kSigmoid:
    case Kind::kTanh:
    case Kind::kRoundAway:
    case Kind::kTruncate:
    case Kind::kRoundFloat16:
    case Kind::kSave:
      break;
  }
  return step;
}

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
    conv.corrections = ReadRange(json.at("corrections"), region.constants_size);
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

Layer ReadLayer(const Json& json, const Region& region) {
  using Op = Layer::Op;
  auto range = [&](const char* name) { return ReadRange(json.at(name), region.constants_size); };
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
  }
  return layer;
}

std::vector<Port> ReadPorts(const Json& json, const Region& region) {
  std::vector<Port> ports;
  for (const Json& entry : List(json)) {
    Port& port = ports.emplace_back();
    port.tensor = TensorIndex(entry.at("tensor"), region);
    for (const Json& size : List(entry.at("shape"))) {
      port.shape.push_back(Integer(size, 1, kMaxExtent));
    }
  }
  return ports;
}

Region ReadRegion(const Json& json, std::string_view constants) {
  Region region;
  region.name = json.at("name").get<std::string>();
  region.batch = json.at("batch").is_null() ? 0 : Integer(json.at("batch"), 1, kMaxPixels);
  const Constant range = ReadRange(json.at("constants"), constants.size());
  region.constants = constants.data() + range.offset;
  region.constants_size = range.size;
  const Json& tensors = List(json.at("tensors"));
  for (const Json& tensor : tensors) {
    region.tensors.push_back(ReadTensor(tensor, region, tensors.size()));
  }
  for (Tensor& tensor : region.tensors) {
    if (tensor.is_slice()) tensor.host_channels = region.tensors[tensor.host].channels;
  }
  for (const Json& layer : List(json.at("layers"))) {
    region.layers.push_back(ReadLayer(layer, region));
  }
  region.inputs = ReadPorts(json.at("inputs"), region);
  region.outputs = ReadPorts(json.at("outputs"), region);
  Validate(region);
  return region;
}

}  // namespace

Program::Program(std::string bytes) : bytes_(std::move(bytes)) {
  Preamble preamble;
  Require(bytes_.size() >= sizeof preamble, "it is cut short");
  std::memcpy(&preamble, bytes_.data(), sizeof preamble);
  Require(std::memcmp(preamble.magic, "CI8P", 4) == 0, "its signature is wrong");
  if (preamble.version > kFormatVersion) {
    throw UsageError(Concat("this program has format version ", preamble.version,
                            ", and this release reads up to ", kFormatVersion,
                            ": upgrade tvm_cudnn_int8"));
  }
  const std::string_view body = std::string_view(bytes_).substr(sizeof preamble);
  Require(preamble.version != 0 && Crc32(body) == preamble.checksum, "its checksum is wrong");
  Require(preamble.header_size <= body.size() &&
              (sizeof preamble + preamble.header_size) % kConstantAlignment == 0,
          "its header has a wrong size");
  try {
    const Json header = Json::parse(body.substr(0, preamble.header_size));
    executor_ = header.at("executor").get<std::string>();
    metadata_ = header.at("metadata").get<std::string>();
    for (const Json& region : List(header.at("regions"))) {
      regions_.push_back(ReadRegion(region, body.substr(preamble.header_size)));
    }
  } catch (const Json::exception& error) {
    throw Damaged(error.what());
  }
}

}  // namespace ci8
