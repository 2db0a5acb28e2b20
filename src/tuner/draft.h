// A schedule for a first call, made without timing anything.
#pragma once

#include <vector>

#include "tuner/assignment.h"

namespace ci8 {

// Each task takes the cache's choice, or else the pick of `borrowed`, whose kernels are at hand, or
// else an estimate. Code that is new to this GPU is checked against the baseline first.
Stages Draft(const Assignment& assignment, const std::vector<Pick>& borrowed);

// The same with nothing borrowed, but for what must stay to keep the bits that `running` gives.
Stages Redraft(const Assignment& assignment, const std::vector<Pick>& running);

}  // namespace ci8
