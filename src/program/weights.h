#pragma once

#include <vector>

#include "program/program.h"

namespace ci8 {

// As a program saves them.
WeightLayout SavedLayout(const Region& region, const Layer& conv);

// For tensor cores: the saved layout if there is one group, and else bands whose depth is a
// multiple of `unit`.
WeightLayout MatrixLayout(const Region& region, const Layer& conv, int unit = 16);

WeightLayout QuadLayout(const Region& region, const Layer& depthwise);

// `source` is the layer's constant, or the tensor that the caller gave.
std::vector<char> PackWeights(const Region& region, const Layer& conv, const WeightLayout& layout,
                              const char* source);

}  // namespace ci8
