#include "bindings/arguments.h"

#include <algorithm>

#include "support/error.h"

namespace ci8 {
namespace {

std::string NameOf(DLDataType type) {
  // TVM 0.19 calls it an integer of one bit, and stores it in a byte too.
  if (type.code == kDLBool || (type.code == kDLUInt && type.bits == 1)) return "bool";
  const char* kind = type.code == kDLInt     ? "int"
                     : type.code == kDLUInt  ? "uint"
                     : type.code == kDLFloat ? "float"
                                             : "other";
  return kind + std::to_string(type.bits * type.lanes);
}

template <class Sizes>
std::string Join(const std::string& first, Sizes begin, Sizes end) {
  std::string text = first;
  for (; begin != end; ++begin) text += Concat(text.empty() ? "" : ", ", *begin);
  return "[" + text + "]";
}

bool IsDense(const DLTensor& tensor) {
  int64_t expected = 1;
  for (int axis = tensor.ndim - 1; tensor.strides && axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

}  // namespace

int DeviceOf(const DLTensor& tensor) {
  const DLDeviceType type = tensor.device.device_type;
  if (type == kDLCUDA || type == kDLCUDAManaged) return tensor.device.device_id;
  if (type == kDLCPU || type == kDLCUDAHost) return Call::kHost;
  throw UsageError("tensors must be on a CUDA device or the CPU");
}

bool IsEmpty(const DLTensor* tensor) {
  return std::count(tensor->shape, tensor->shape + tensor->ndim, 0) > 0;
}

void CheckCount(const Region& region, const std::vector<const DLTensor*>& tensors) {
  const size_t inputs = region.inputs.size();
  if (tensors.size() != inputs + region.outputs.size()) {
    throw UsageError(Concat(region.name, " takes ", inputs, " inputs and ", region.outputs.size(),
                            " outputs, and got ", tensors.size(), " tensors"));
  }
}

Call CheckArguments(const Region& region, const std::vector<const DLTensor*>& tensors) {
  CheckCount(region, tensors);
  const size_t inputs = region.inputs.size();
  auto port_of = [&](size_t i) -> const Port& {
    return i < inputs ? region.inputs[i] : region.outputs[i - inputs];
  };
  size_t leader = 0;  // outputs always have the batch axis
  while (!region.tensors[port_of(leader).tensor].batched) ++leader;
  const int64_t batch =
      region.batch || tensors[leader]->ndim == 0 ? region.batch : tensors[leader]->shape[0];
  Call call{0, {}, DeviceOf(*tensors[0]), nullptr};
  for (size_t i = 0; i < tensors.size(); ++i) {
    const DLTensor& tensor = *tensors[i];
    const Port& port = port_of(i);
    const bool batched = region.tensors[port.tensor].batched;
    const DType dtype = region.tensors[port.tensor].dtype;
    const char* type = region.tensors[port.tensor].is_bool ? "bool" : NameOf(dtype);
    auto refuse = [&](const std::string& why) {
      return UsageError(Concat(i < inputs ? "input " : "output ", i < inputs ? i : i - inputs,
                               " of ", region.name, " ", why));
    };
    const int64_t* shape = tensor.shape;
    if (NameOf(tensor.dtype) != type || tensor.ndim == 0 || (batched && shape[0] != batch) ||
        !std::equal(port.shape.begin(), port.shape.end(), shape + batched, shape + tensor.ndim)) {
      throw refuse(
          Concat("must be ", type,
                 Join(batched ? std::to_string(batch) : "", port.shape.begin(), port.shape.end()),
                 ", and is ", NameOf(tensor.dtype), Join("", shape, shape + tensor.ndim)));
    }
    void* data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    if (batch > 0 && !IsDense(tensor)) throw refuse("must be contiguous");
    if (reinterpret_cast<uintptr_t>(data) % SizeOf(dtype))
      throw refuse("is misaligned for its type");
    if (DeviceOf(tensor) != call.device) throw refuse("is not on the same device as input 0");
    call.arguments.push_back(data);
  }
  int64_t most_pixels = 1;
  for (const Tensor& tensor : region.tensors) {
    if (tensor.batched) most_pixels = std::max(most_pixels, tensor.pixels());
  }
  if (batch > kMaxPixels / most_pixels) {
    throw UsageError(Concat("a batch of ", batch, " is too large: at most ",
                            kMaxPixels / most_pixels, " images go in one call"));
  }
  call.batch = batch;
  return call;
}

}  // namespace ci8
