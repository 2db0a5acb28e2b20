#pragma once

#include "program/program.h"

namespace ci8 {

// A pointwise layer takes int64 values straight to floats, unless it first needs integers.
inline bool ReadsInt64AsFloat(const Layer& layer, const Tensor& input, const Tensor& output) {
  return input.dtype == DType::kInt64 &&
         (layer.epilogue.empty() ? IsFloat(output.dtype) : !layer.epilogue[0].is_integer());
}

}  // namespace ci8
