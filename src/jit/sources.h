#pragma once

#include <vector>

#include "cuda/nvrtc.h"

namespace ci8 {

// The device code of this folder, which the build embeds as text.
const std::vector<cuda::SourceFile>& KernelSources();

}  // namespace ci8
