#pragma once

#include "tactics/common/kernel.h"

namespace ci8 {

// A convolution's weights on the device, in the layout that a tactic reads.
class DeviceWeights {
 public:
  DeviceWeights(const Region& region, const Layer& conv, const WeightLayout& layout,
                Toolchain& toolchain);

  // Their address. Those that the caller passes are packed by a kernel that this enqueues.
  CUdeviceptr Prepare(const Memory& memory, Queue& queue) const;

  CUdeviceptr Address(const Memory& memory) const {
    return packed_.get() ? packed_.get() : memory.constants + conv_.weights.offset;
  }

  // If so, a kernel must not start early: it would read them before they are packed.
  bool change() const { return packer_.has_value(); }

 private:
  const Layer& conv_;
  cuda::Buffer packed_;  // empty if the saved ones serve
  std::optional<Kernel> packer_;
};

KernelSpec SpecifyPacking(const Region& region, const Layer& conv, const WeightLayout& layout,
                          const cuda::Gpu& gpu);

}  // namespace ci8
