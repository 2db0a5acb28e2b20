// How threads share rows that they keep in registers, for the kernels that use rows.cuh.
#pragma once

#include "tactics/common/kernel.h"

namespace ci8 {

struct Rows {
  int64_t count;
  int span;    // channels, with any padding
  int vector;  // channels in one load
};

// The knobs vector, lanes and rows, cheapest first. There are none if a row is too long.
std::vector<Knobs> ProposeTeams(const Rows& rows, int most_rows, size_t most, const cuda::Gpu& gpu);

// Defines the knobs and kThreads.
KernelSpec SpecifyTeams(std::string file, int64_t teams, const Knobs& knobs);

}  // namespace ci8
