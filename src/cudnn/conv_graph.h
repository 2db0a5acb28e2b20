// What a convolution layer asks of cuDNN, as plain data. Nothing here calls cuDNN.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "program/program.h"

namespace ci8::cudnn {

struct GraphTensor {
  enum class Role { kVirtual, kInput, kWeights, kOutput, kRegionTensor, kVector };
  Role role;
  int index;  // of the region's tensor, or in ConvGraph::vectors
  DType dtype;
  std::array<int64_t, 4> dimensions, strides;  // both in NCHW order
};

struct GraphOp {
  enum class Kind { kConv, kMultiply, kAdd, kMax, kMin, kRelu, kIdentity };
  Kind kind;
  DType compute;
  int first, second, result;  // tensors; `second` is -1 for a unary op
};

struct ConvGraph {
  std::vector<GraphTensor> tensors;
  std::vector<GraphOp> ops;
  Window window;
  std::vector<float> vectors;  // per-channel operands, each for the padded channels

  // cuDNN reads no uint8 and pads with zeros. Any other input is first copied to this form.
  Tensor input;
  bool copies_input = false;
  // The steps that cuDNN cannot take, and any store to the caller's tensor, are left to a
  // pointwise kernel that reads this.
  Tensor output;
  bool leaves_tail = false;
  std::vector<Step> tail;

  // JSON that covers all that a plan depends on.
  std::string Describe() const;
};

// Throws Unsupported. Without `fuse`, the whole epilogue is left to the tail.
ConvGraph MakeConvGraph(const Region& region, const Layer& layer, int batch, bool fuse);

}  // namespace ci8::cudnn
