#pragma once

#include <string>

#include "cuda/cards.h"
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

  const Card& card() const { return CardOf(feature_level); }
  bool stands_in() const { return feature_level != architecture; }
  bool has_mma() const { return card().products >= Products::kMma; }
  // No later architecture has it.
  bool has_wgmma() const { return card().products == Products::kWgmma && !stands_in(); }
};

// Creates no context.
Gpu DescribeGpu(int ordinal);

// The example of an architecture's row, for planning without a GPU.
Gpu TypicalGpu(int architecture);

// `real`, held to the instructions and the shared memory of an older architecture.
Gpu StandIn(Gpu real, int architecture);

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
