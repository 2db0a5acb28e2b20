#pragma once

#include <vector>

#include "tuner/assignment.h"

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
std::vector<Choice> HoldContests(const std::vector<Contest>& contests,
                                 const Assignment& assignment);

}  // namespace ci8
