#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "cuda/device.h"
#include "cudnn/plan.h"
#include "jit/disk_cache.h"
#include "support/settings.h"

namespace ci8 {

// Makes GPU code for one device: shared while it is in use, else read from disk, else compiled.
// Any thread may call it, with the device current.
class Toolchain {
 public:
  Toolchain(const cuda::Device& device, const Settings& settings);

  const cuda::Device& device() const { return device_; }
  const cuda::Gpu& gpu() const { return gpu_; }
  bool allows_tf32() const { return allows_tf32_; }
  const DiskCache& cache() const { return cache_; }
  // Names the GPU model and the cuDNN version, which tuned choices and plans are tied to.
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
  std::mutex mutex_;
  std::map<std::string, Slot> slots_;
};

}  // namespace ci8
