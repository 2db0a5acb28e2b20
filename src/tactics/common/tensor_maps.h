// Descriptions of tensors, as bytes, for Hopper's TMA, to match the copies of hopper.cuh.
#pragma once

#include "cuda/driver.h"
#include "kernels/common/params.h"
#include "program/program.h"

namespace ci8 {

// What one copy moves. Swizzled boxes are for wgmma, and 32, 64 or 128 bytes wide.
struct Box {
  int rows, bytes;
  bool swizzled;
};

TensorMap MapRows(CUdeviceptr data, const Tensor& tensor, int batch, Box box);

// Windows start from -pad_before to the last that fits pad_after. Padding reads as zero.
TensorMap MapWindows(CUdeviceptr data, const Tensor& tensor, int batch, const Window& window,
                     Box box);
bool CanMapWindows(const Window& window);

// Reads up to kWeightOverreadRows filters past the last, which must be allocated.
TensorMap MapWeights(CUdeviceptr data, int filters, int64_t depth, Box box, int slab);
constexpr int kWeightOverreadRows = 48;

}  // namespace ci8
