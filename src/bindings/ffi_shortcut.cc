#include "bindings/ffi_shortcut.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "bindings/ffi_errors.h"
#include "bindings/ffi_streams.h"

namespace ci8 {
namespace {

namespace ffi = tvm::ffi;

char* DataOf(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

// A tensor as it was seen.
struct Form {
  char* data;
  size_t bytes;
  DLDataType dtype;
  DLDevice device;
  std::vector<int64_t> shape;

  explicit Form(const DLTensor& tensor)
      : data(DataOf(tensor)),
        bytes(ffi::GetDataSize(tensor)),
        dtype(tensor.dtype),
        device(tensor.device),
        shape(tensor.shape, tensor.shape + tensor.ndim) {}

  bool SameBytes(const Form& other) const {
    return data == other.data && bytes == other.bytes && dtype == other.dtype;
  }
  bool Fits(const DLTensor& tensor) const {
    return tensor.dtype == dtype && tensor.device.device_type == device.device_type &&
           tensor.device.device_id == device.device_id && ffi::IsContiguous(tensor) &&
           std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.ndim) &&
           reinterpret_cast<uintptr_t>(DataOf(tensor)) % std::max(dtype.bits / 8, 1) == 0;
  }
};

// None unless all are tensors.
template <class Values>
std::optional<std::vector<Form>> FormsOf(const Values& values) {
  std::vector<Form> forms;
  for (int i = 0; i < static_cast<int>(values.size()); ++i) {
    const auto tensor = values[i].template try_cast<DLTensor*>();
    if (!tensor || !*tensor) return std::nullopt;
    forms.emplace_back(**tensor);
  }
  return forms;
}

struct RegionCall {
  ffi::Function function;
  std::vector<ffi::Shape> sizes;  // the open ones, which follow from the inputs' shapes
  std::optional<std::vector<Form>> tensors;

  RegionCall(ffi::Function function, ffi::PackedArgs arguments) : function(std::move(function)) {
    std::vector<ffi::AnyView> others;
    for (int i = 0; i < arguments.size(); ++i) {
      const auto shape = arguments[i].as<ffi::Shape>();
      shape ? sizes.push_back(*shape) : others.push_back(arguments[i]);
    }
    tensors = FormsOf(others);
  }
};

thread_local std::vector<RegionCall>* traced = nullptr;

struct Shortcut {
  ffi::Function region;
  std::vector<ffi::Shape> sizes;
  std::vector<Form> of_region, of_model;  // the model's inputs, then its results
  std::vector<size_t> places;             // of each of the region's tensors among the model's
  size_t inputs;
  bool returns_tuple;
  std::shared_ptr<cuda::StreamMemory> memory;

  // Each of the region's tensors must be just one of the model's, and each result one of those.
  bool Match() {
    for (const Form& form : of_region) {
      auto same = [&](const Form& other) { return form.SameBytes(other); };
      if (!form.bytes || std::count_if(of_model.begin(), of_model.end(), same) != 1) return false;
      places.push_back(std::find_if(of_model.begin(), of_model.end(), same) - of_model.begin());
    }
    for (size_t result = inputs; result < of_model.size(); ++result) {
      if (std::count(places.begin(), places.end(), result) != 1) return false;
    }
    return true;
  }

  // The addresses of the tensors that were given, if they all fit.
  std::optional<std::vector<char*>> Accept(ffi::PackedArgs given) const {
    const size_t count = given.size();
    if (count != inputs && count != of_model.size()) return std::nullopt;
    std::vector<char*> data;
    for (size_t i = 0; i < count; ++i) {
      const auto tensor = given[i].try_cast<DLTensor*>();
      if (!tensor || !*tensor || !of_model[i].Fits(**tensor)) return std::nullopt;
      data.push_back(DataOf(**tensor));
      for (size_t other = 0; i >= inputs && other < i; ++other) {
        if (data[other] < data[i] + of_model[i].bytes &&
            data[i] < data[other] + of_model[other].bytes)
          return std::nullopt;
      }
    }
    return data;
  }

  void operator()(ffi::PackedArgs arguments, ffi::Any* result) const {
    const auto stream = reinterpret_cast<CUstream>(arguments[0].cast<int64_t>());
    auto data = Accept(arguments.Slice(1));
    if (!data) return;
    const int device = of_region[0].device.device_id;
    std::vector<ffi::Tensor> made;
    for (size_t i = data->size(); i < of_model.size(); ++i) {
      const Form& form = of_model[i];
      const ffi::ShapeView shape(form.shape.data(), form.shape.size());
      made.push_back(
          Translated([&] { return EmptyOnGpu(memory, shape, form.dtype, device, stream); }));
      data->push_back(static_cast<char*>(made.back().data_ptr()));
    }
    std::vector<DLTensor> tensors;
    for (size_t i = 0; i < places.size(); ++i) {
      const Form& form = of_region[i];
      tensors.push_back({(*data)[places[i]], form.device, static_cast<int>(form.shape.size()),
                         form.dtype, const_cast<int64_t*>(form.shape.data()), nullptr, 0});
    }
    std::vector<ffi::AnyView> views(sizes.begin(), sizes.end());
    for (DLTensor& tensor : tensors) views.emplace_back(&tensor);
    const StreamInForce in_force(device, stream);
    region.CallPacked(views.data(), views.size(), result);
    if (made.empty()) {
      *result = true;
    } else if (returns_tuple) {
      *result = ffi::Array<ffi::Tensor>(made);
    } else {
      *result = made[0];
    }
  }
};

}  // namespace

ffi::Function Traceable(ffi::Function region) {
  return ffi::Function::FromPacked([region](ffi::PackedArgs arguments, ffi::Any* result) {
    if (traced) traced->emplace_back(region, arguments);
    region.CallPacked(arguments, result);
  });
}

ffi::Function TraceFunction(const std::shared_ptr<cuda::StreamMemory>& memory) {
  return ffi::Function::FromPacked([memory](ffi::PackedArgs arguments, ffi::Any* result) {
    std::vector<RegionCall> calls;
    {
      const std::shared_ptr<void> tracing(nullptr, [](void*) { traced = nullptr; });
      traced = &calls;
      arguments[1].cast<ffi::Function>().CallPacked(arguments.Slice(2), result);
    }
    const auto tuple = result->try_cast<ffi::Array<ffi::Any>>();
    const auto inputs = FormsOf(arguments.Slice(2));
    const auto results = FormsOf(tuple.value_or(ffi::Array<ffi::Any>{*result}));
    if (calls.size() != 1 || !calls[0].tensors || !inputs || !results) return;
    Shortcut shortcut{
        calls[0].function, calls[0].sizes, *calls[0].tensors, *inputs, {}, inputs->size(),
        tuple.has_value(), memory};
    shortcut.of_model.insert(shortcut.of_model.end(), results->begin(), results->end());
    if (shortcut.Match()) arguments[0].cast<ffi::Function>()(ffi::Function::FromPacked(shortcut));
  });
}

}  // namespace ci8
