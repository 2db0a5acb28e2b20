// cuDNN's graph API, opened on first use, and owners for its handles and descriptors.
#pragma once

#include <cudnn_graph.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "cuda/device.h"

namespace ci8::cudnn {

// Loads cuDNN and returns its version, as in 91400. Throws if it is missing or too old.
int64_t Version();

// A handle for one thread's use, taken from the device's pool. Pooled handles are never
// destroyed, since plans refer to the one that built them.
class Handle {
 public:
  explicit Handle(const cuda::Device& device);
  ~Handle();
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  cudnnHandle_t get() const { return handle_; }

 private:
  int ordinal_;
  cudnnHandle_t handle_;
};

// Calls throw Unsupported where cuDNN answers "not supported", and other errors where it fails.
// A descriptor keeps alive those that were set on it.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  template <class T>
  Descriptor& Set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return SetArray(name, type, &value, 1);
  }
  Descriptor& SetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                       const void* values, int64_t count);
  Descriptor& SetIntegers(cudnnBackendAttributeName_t name, const std::vector<int64_t>& values);
  Descriptor& SetChildren(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& values);
  Descriptor& Finalize();

  template <class T>
  T Get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type) const {
    T value{};
    GetArray(name, type, &value, 1);
    return value;
  }
  template <class T>
  std::vector<T> GetList(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                         int64_t most) const {
    std::vector<T> values(most);
    values.resize(std::min(GetArray(name, type, values.data(), most), most));
    return values;
  }
  std::string GetText(cudnnBackendAttributeName_t name) const;
  std::vector<Descriptor> GetChildren(cudnnBackendAttributeName_t name,
                                      cudnnBackendDescriptorType_t type, int64_t most) const;

  // For an execution plan.
  void Execute(const Handle& handle, const Descriptor& arguments, CUstream stream) const;

 private:
  int64_t GetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, void* values,
                   int64_t capacity) const;

  std::vector<Descriptor> children_;
  std::shared_ptr<void> raw_;
};

}  // namespace ci8::cudnn
