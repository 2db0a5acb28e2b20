#pragma once

#include <string>

#include "program/program.h"
#include "support/error.h"

namespace ci8 {

struct Damaged : UsageError {
  explicit Damaged(const std::string& why)
      : UsageError("the saved int8 program is damaged (" + why + "): compile the model again"),
        why(why) {}

  std::string why;
};

inline void Require(bool holds, const char* why) {
  if (!holds) throw Damaged(why);
}

inline bool Holds(const Tensor& tensor, int zero_point) {
  if (tensor.dtype == DType::kInt8) return zero_point <= 127;
  return tensor.dtype == DType::kUInt8 ? zero_point >= 0 : zero_point == 0;
}

// Whether the output has a place for each of a convolution's windows, and no more.
bool WindowsFit(const Window& window, const Tensor& input, const Tensor& output);

void ValidateRearrange(const Region& region, const Layer& layer);
void ValidateEmbedding(const Region& region, const Layer& layer);
void ValidateReduce(const Region& region, const Layer& layer);
void ValidateProduct(const Region& region, const Layer& layer);
void ValidateAttention(const Region& region, const Layer& layer);
void ValidateSelection(const Region& region, const Layer& layer);

// Throws unless every executor can run the region without leaving its buffers.
void Validate(const Region& region);

}  // namespace ci8
