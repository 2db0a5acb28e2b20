#pragma once

#include <memory>
#include <vector>

#include "tactics/common/queue.h"
#include "tuner/assignment.h"

namespace ci8 {

// Memory and a stream to time a whole region in. It holds zeros, which are valid as any input.
class WholeRun {
 public:
  using Runners = std::vector<std::shared_ptr<const Runner>>;

  WholeRun(const Assignment& assignment, const std::vector<Pick>& picks);

  CUstream stream() const { return stream_.get(); }

  // One runner for each pick, and none of cuDNN's.
  CapturedGraph Graph(const Runners& runners);

 private:
  CUdeviceptr Zeros(int64_t bytes);

  cuda::Stream stream_ = cuda::CreateStream();
  std::vector<cuda::Buffer> buffers_;
  int64_t workspace_size_ = 0;
  Memory memory_;
  Drain drain_{stream_.get()};
};

}  // namespace ci8
