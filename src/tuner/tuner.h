#pragma once

#include <memory>
#include <vector>

#include "support/settings.h"
#include "tuner/choice.h"

namespace ci8 {

// One task of a region's schedule, ready to launch.
struct Stage {
  Task task;
  Choice choice;
  std::unique_ptr<Runner> runner;
};

// The fastest way found to run the whole region. Choices come from the cache where it has them.
std::vector<Stage> Tune(const Region& region, int batch, Toolchain& toolchain,
                        CUdeviceptr constants, const Settings& settings);

}  // namespace ci8
