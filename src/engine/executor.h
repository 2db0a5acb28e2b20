#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "engine/instances.h"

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
// back. Any thread may call it. Destroying it stops its tuning.
class Executor {
 public:
  // A region with open sizes is for one device, which `any_size` is for too.
  Executor(const Region& region, Workshop& workshop, AnySizeKernels* any_size = nullptr)
      : region_(region), workshop_(workshop), any_size_(any_size) {}

  void Run(const Call& call);

  // For the batch sizes that it holds.
  void WaitForTuning();

  // Schedule::Profile for the last call, or "null" if none has run on a GPU.
  std::string Profile();

 private:
  void RunOnGpu(int ordinal, int batch, const std::vector<CUdeviceptr>& arguments, CUstream stream);
  void RunOnGpuFromHost(const Call& call);
  void RunOnReferenceFromGpu(const Call& call);
  Instances& InstancesOn(const cuda::Device& device);
  int64_t ArgumentBytes(size_t index, int batch) const;

  const Region& region_;
  Workshop& workshop_;
  AnySizeKernels* const any_size_;
  std::mutex mutex_;  // guards devices_, which only grows
  std::map<int, Instances> devices_;
  std::atomic<Instances*> last_device_{nullptr};
};

}  // namespace ci8
