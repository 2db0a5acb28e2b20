#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "cuda/device.h"
#include "cudnn/plan.h"
#include "jit/disk_cache.h"
#include "jit/prebuilt.h"
#include "support/settings.h"

namespace ci8 {

// Makes GPU code for one device: shared while it is in use, else taken from the library or the
// cache, else compiled. Any thread may call it, with the device current.
class Toolchain {
 public:
  Toolchain(const cuda::Device& device, const Settings& settings, const Prebuilt& prebuilt);

  const cuda::Device& device() const { return device_; }
  const cuda::Gpu& gpu() const { return gpu_; }
  bool allows_tf32() const { return allows_tf32_; }
  const DiskCache& cache() const { return cache_; }
  // What tuned choices are tied to: the GPU's model and, where cuDNN competes, its version too.
  // The second loads cuDNN.
  std::string GpuName() const;
  std::string Environment() const;

  std::shared_ptr<const cuda::Module> Kernels(const std::string& source);
  std::shared_ptr<const cudnn::Plan> CudnnPlan(const cudnn::ConvGraph& graph,
                                               const cudnn::EngineChoice& choice);

 private:
  struct Slot {
    std::mutex making;  // taken after mutex_ is released
    std::weak_ptr<const void> code;
  };

  template <class T, class Make>
  std::shared_ptr<const T> Share(const std::string& key, Make make);

  const cuda::Device& device_;
  cuda::Gpu gpu_;
  bool allows_tf32_;
  DiskCache cache_;
  const Prebuilt& prebuilt_;
  std::atomic<int> compiled_{0};
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Slot>> slots_;
  size_t next_sweep_ = 0;
};

}  // namespace ci8
