// A schedule for a first call, made without timing anything.
#pragma once

#include <functional>
#include <vector>

#include "tuner/assignment.h"

namespace ci8 {

// It is told whether the cache has choices for most layers, and is not asked if it has all.
using Lender = std::function<std::vector<Pick>(bool mostly_known)>;

// Each task takes the cache's choice, or else the pick of `borrow`, whose kernels are at hand, or
// else an estimate. Code that is new to this GPU is checked against the baseline first.
Stages Draft(const Assignment& assignment, const Lender& borrow);

// One schedule for each set of picks, whatever the cache has.
std::vector<Stages> DraftEach(const Assignment& assignment, std::vector<std::vector<Pick>> sets);

// The same with nothing borrowed, but for what must stay to keep the bits that `running` gives.
Stages Redraft(const Assignment& assignment, const std::vector<Pick>& running);

// Those of `wanted` that keep those bits, whatever the cache has.
Stages DraftAlike(const Assignment& assignment, const std::vector<Pick>& running,
                  const std::vector<Pick>& wanted);

}  // namespace ci8
