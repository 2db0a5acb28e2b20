#pragma once

#include <vector>

#include "tuner/cover.h"

namespace ci8 {

// The fastest way found to run the whole region. Choices come from the cache where it has them.
// Given `running`, it is the fastest that gives the same bits as those picks.
Stages Tune(const Assignment& assignment, const std::vector<Pick>* running = nullptr);

// What the cache tells without a race.
struct Known {
  std::vector<Option> options;  // each costs its time
  bool all_timed;               // if only at a nearby batch size, or with other code
  bool final;                   // tuning would add nothing
};

Known RecallChoices(const Assignment& assignment);

std::vector<Stage> BuildStages(const Assignment& assignment, std::vector<Pick> picks);

}  // namespace ci8
