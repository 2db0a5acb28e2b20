#pragma once

#include <string>

#include "cuda/driver.h"

namespace ci8::cuda {

// What tactics need to know of a GPU. Plain data, so kernels can be planned without one.
struct Gpu {
  std::string name;
  int architecture;   // 90 for compute capability 9.0
  int feature_level;  // the architecture whose instructions kernels use; at most the real one
  int multiprocessors;
  int shared_per_block, shared_per_multiprocessor;
  double bytes_per_second, int8_operations_per_second;

  bool has_wgmma() const { return architecture == 90 && feature_level == 90; }
};

// Creates no context.
Gpu DescribeGpu(int ordinal);

// Throws for a GPU that is too old.
void RequireSupported(const Gpu& gpu);

// A GPU and its primary context, which TVM and PyTorch use too. Lives as long as the process.
class Device {
 public:
  static const Device& Get(int ordinal);

  int ordinal() const { return ordinal_; }
  const Gpu& gpu() const { return gpu_; }

  // Makes the device current, and keeps our allocations and waits from ending the stream
  // capture of another thread.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

 private:
  explicit Device(int ordinal);

  int ordinal_;
  CUcontext context_;
  Gpu gpu_;
};

}  // namespace ci8::cuda
