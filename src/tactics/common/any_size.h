// Kernels that take a region's open sizes as arguments, and so are compiled once for them all.
#pragma once

#include "tactics/common/tactic.h"

namespace ci8 {

// The knob that asks for such a kernel. The others then hold at every size.
constexpr char kAnySize[] = "any_size";

// The task is of a region's twin for any size.
bool ServesAnySize(const Tactic& tactic, const Task& task);

}  // namespace ci8
