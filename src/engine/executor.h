#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/instance.h"

namespace ci8 {

// One call of a region, already checked against its ports.
struct Call {
  static constexpr int kHost = -1;

  int batch;
  std::vector<void*> arguments;  // the inputs, then the outputs
  int device;                    // where they all are: a CUDA ordinal, or kHost
  CUstream stream;
};

// Runs one region, on the GPU or the CPU reference. Tensors on the other side are copied over and
// back. Any thread may call it.
class Executor {
 public:
  Executor(const Region& region, Settings settings)
      : region_(region), settings_(std::move(settings)) {}

  void Run(const Call& call);

  // Instance::Profile for the last call, or "null" if none has run on a GPU.
  std::string Profile();

 private:
  struct DeviceState {
    DeviceState(const Region& region, const cuda::Device& device, const Settings& settings);

    Toolchain toolchain;
    cuda::Buffer constants;
    std::list<Instance> instances;  // the most recently used first
  };

  void RunOnGpu(int ordinal, int batch, const std::vector<CUdeviceptr>& arguments, CUstream stream);
  void RunOnGpuFromHost(const Call& call);
  void RunOnReferenceFromGpu(const Call& call);
  bool RunIfTuned(int ordinal, int batch, const std::vector<CUdeviceptr>& arguments,
                  CUstream stream, bool capturing);
  void TuneAndRun(const cuda::Device& device, int batch, const std::vector<CUdeviceptr>& arguments,
                  CUstream stream);
  DeviceState& StateOf(const cuda::Device& device);
  bool EvictBeyond(DeviceState& state, size_t kept);
  int64_t ArgumentBytes(size_t index, int batch) const;

  const Region& region_;
  const Settings settings_;
  std::mutex tuning_mutex_;  // held while an instance is made; taken before mutex_
  std::mutex mutex_;         // held while enqueuing, and never while tuning; guards all below
  std::map<int, DeviceState> devices_;
  DeviceState* last_device_ = nullptr;
};

}  // namespace ci8
