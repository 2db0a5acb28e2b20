#pragma once

#include <string>

#include "support/settings.h"

namespace ci8 {

// JSON: the driver, the GPUs, NVRTC, cuDNN and the cache that the runtime would use. A part that
// cannot be used has an "error".
std::string DescribeEnvironment(const Settings& settings);

}  // namespace ci8
