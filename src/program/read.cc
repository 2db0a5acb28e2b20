// Turns saved bytes into a Program.
#include "program/read.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "program/empty_tensors.h"
#include "program/open_sizes.h"
#include "support/checksum.h"

namespace ci8 {
namespace {

using namespace saved;

struct Preamble {
  char magic[4];
  uint32_t version;
  uint32_t checksum;
  uint32_t header_size;
};

Tensor ReadTensor(const Json& json, const Region& region, int64_t tensors) {
  Tensor tensor;
  tensor.is_bool = json.at("dtype") == "bool";
  tensor.dtype = tensor.is_bool ? DType::kUInt8 : OneOf<DType>(json.at("dtype"), kDTypeNames);
  tensor.storage = OneOf<Storage>(json.at("storage"), kStorageNames);
  tensor.height = Integer(json.at("height"), 0, kMaxExtent);
  tensor.width = Integer(json.at("width"), 0, kMaxExtent);
  tensor.channels = Integer(json.at("channels"), 0, kMaxExtent);
  Require(tensor.pixels() <= INT32_MAX / std::max(tensor.padded_channels(), 1),
          "a tensor is too large");
  tensor.batched = json.value("batched", true) && tensor.storage != Storage::kConstant;
  if (tensor.storage == Storage::kConstant) {
    tensor.data = ReadRange(json.at("data"), region);
  }
  if (const Json within = json.value("within", Json()); !within.is_null()) {
    tensor.host = Integer(within.at("tensor"), 0, tensors - 1);
    tensor.first_channel = Integer(within.at("channel"), 0, kMaxExtent);
  }
  return tensor;
}

std::vector<Port> ReadPorts(const Json& json, const Region& region) {
  std::vector<Port> ports;
  for (const Json& entry : List(json)) {
    Port& port = ports.emplace_back();
    port.tensor = TensorIndex(entry.at("tensor"), region);
    for (const Json& size : List(entry.at("shape"))) {
      port.shape.push_back(Integer(size, 0, kMaxExtent));
    }
  }
  Require(!ports.empty(), "a region lacks inputs or outputs");
  return ports;
}

}  // namespace

Region saved::ReadRegion(const Json& json, std::string_view constants, std::vector<char> made,
                         bool may_be_empty) {
  Region region;
  region.made = std::make_shared<std::vector<char>>(std::move(made));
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
  region.inputs = ReadPorts(json.at("inputs"), region);
  region.outputs = ReadPorts(json.at("outputs"), region);
  const Json& layers = List(json.at("layers"));
  if (std::any_of(region.tensors.begin(), region.tensors.end(), std::mem_fn(&Tensor::empty))) {
    Require(may_be_empty, "a tensor is empty");
    ReadNeededLayers(layers, region);
  } else {
    for (const Json& layer : layers) region.layers.push_back(ReadLayer(layer, region));
  }
  Validate(region);
  FillEmptyTensors(region);
  return region;
}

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
    Json header = Json::parse(body.substr(0, preamble.header_size));
    executor_ = header.at("executor").get<std::string>();
    metadata_ = header.at("metadata").get<std::string>();
    if (header.contains("open_sizes")) {
      open_sizes_ = std::make_shared<OpenSizes>(header.at("open_sizes"));
    }
    const std::string_view constants = body.substr(preamble.header_size);
    List(header.at("regions"));
    for (Json& region : header.at("regions")) {
      auto& open = open_regions_.emplace_back();
      if (open_sizes_ && region.contains("formulas")) {
        open = std::make_shared<OpenRegion>(std::move(region), constants, *open_sizes_);
      }
      regions_.push_back(open ? open->BindExample() : ReadRegion(region, constants));
    }
  } catch (const Json::exception& error) {
    throw Damaged(error.what());
  }
}

}  // namespace ci8
