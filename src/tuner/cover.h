// Chooses among the ways to divide a region into tasks.
#pragma once

#include <vector>

#include "tuner/assignment.h"

namespace ci8 {

struct Option {
  Pick pick;
  double cost;
};

// The picks that run every layer once at the least cost, or none if the options leave a gap.
std::vector<Pick> CheapestCover(const Region& region, const std::vector<Option>& options);

// Whether it gives the very bits that every other such way of running these layers gives.
bool IsExact(const Task& task, const Outcome& outcome);

// Narrows the options so that any cover of them gives the same bits as `running`.
std::vector<Option> WithSameBits(std::vector<Option> options, const std::vector<Pick>& running);

bool SameKernels(const std::vector<Pick>& first, const std::vector<Pick>& second);

}  // namespace ci8
