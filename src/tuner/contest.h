#pragma once

#include <vector>

#include "support/settings.h"
#include "tuner/choice.h"

namespace ci8 {

// A task and the tactics that compete for it.
struct Contest {
  Task task;
  std::vector<const Tactic*> tactics;
  Choice earlier = {};          // what is known already
  bool favourite_only = false;  // only checks the earlier winner
};

// Compiles the candidates in parallel, then checks and times them one at a time. A choice's winner
// comes from the race, if there was one; so if all its entrants fail, the choice is not usable.
// `constants` is the region's, on the device.
std::vector<Choice> HoldContests(const std::vector<Contest>& contests, Toolchain& toolchain,
                                 CUdeviceptr constants, const Settings& settings);

}  // namespace ci8
