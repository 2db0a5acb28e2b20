#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "tactics/common/tactic.h"
#include "tuner/quiet_gpu.h"

namespace ci8 {

struct WrongOutput : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Unlike OutOfMemory, it stops only the candidate that wants the workspace.
struct NoRoomForWorkspace : std::runtime_error {
  NoRoomForWorkspace() : std::runtime_error("its workspace does not fit in memory") {}
};

// Names the layer in any failure of `work`, for those that no other tactic can make up for.
void NamingLayer(const Task& task, const std::function<void()>& work);

// The plainest runner for each layer of the task.
std::vector<std::unique_ptr<Runner>> BuildBaseline(const Task& task, Toolchain& toolchain);

// Buffers of seeded random values for a task's tensors.
class TestData {
 public:
  explicit TestData(Toolchain& toolchain);

  // Of its kernels.
  static std::string Source(const cuda::Gpu& gpu);

  cuda::Buffer Random(const Task& reader, int tensor, CUstream stream) const;

  struct Mismatch {
    unsigned long long different, far;
    float largest;
  };
  // `noise` is how much floats may differ, as a share of the largest.
  Mismatch Compare(const Tensor& tensor, int batch, CUdeviceptr actual, CUdeviceptr expected,
                   float limit, float noise, CUstream stream) const;

  void Pause(int microseconds, CUstream stream) const;
  QuietGpu& gpu() const { return *gpu_; }

 private:
  void Launch(const char* kernel, std::vector<void*> arguments, CUstream stream) const;

  std::shared_ptr<const cuda::Module> module_;
  cuda::Buffer counts_;
  std::shared_ptr<QuietGpu> gpu_;
};

// One task on test data, with the output that its baseline gives. cuDNN accepts graphs that it then
// miscomputes, so a candidate's time counts only once its output has matched.
class Trial {
 public:
  // `baseline` has a runner for each layer of the task.
  Trial(const Task& task, const std::vector<std::unique_ptr<Runner>>& baseline,
        const TestData& data, CUdeviceptr constants, bool tf32);

  // Throws if the runner fails or is wrong. Returns whether it gave the baseline's very bits.
  bool Check(const Runner& runner);

  // Microseconds a run, for one that has passed Check. One that is far slower than `best` is timed
  // less well.
  double Measure(const Runner& runner, bool uses_cudnn, double best);

  // A kernel's fault ends the whole CUDA context, so tuning cannot go on, and must save nothing.
  void CheckDeviceAlive(const std::string& tactic) const;

 private:
  // A tensor that the task stores, which its first `layers` make.
  struct Result {
    int tensor, layers;
    cuda::Buffer expected, actual;
  };

  void ReserveWorkspace(const Runner& runner);
  void PlaceOutput(int tensor, const cuda::Buffer& buffer);
  bool CheckOutput() const;

  const Task task_;
  const TestData& data_;
  const float noise_;
  cuda::Stream stream_ = cuda::CreateStream();
  std::vector<cuda::Buffer> buffers_;
  std::vector<Result> results_;
  cuda::Buffer workspace_;
  int64_t workspace_size_ = 0;
  Memory memory_;
  Drain drain_{stream_.get()};
};

}  // namespace ci8
