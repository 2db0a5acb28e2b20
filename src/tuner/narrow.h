// Kernels for calls that overlap. At a small batch size, the fastest kernel spreads its work over
// the whole GPU and leaves no room for other calls. One that suits a larger batch size takes fewer
// multiprocessors there, for a little longer.
#pragma once

#include <optional>
#include <vector>

#include "tuner/assignment.h"

namespace ci8 {

// They give the same bits as `running`, which has none of cuDNN's. There are none unless they serve
// several streams faster.
std::optional<Stages> TuneNarrow(const Assignment& assignment, const std::vector<Pick>& running);

}  // namespace ci8
