// Times a layer's best few candidates within the whole network. Repeated alone, a short kernel
// finds its weights and its code in the caches, and overlaps only with itself. That can misorder
// them.
#pragma once

#include <vector>

#include "tuner/assignment.h"

namespace ci8 {

// The indices of picks that share one choice.
using Role = std::vector<size_t>;

// Puts a rival first in a role's choice if the network is faster with it. Returns those roles.
std::vector<Role> Rehearse(const Assignment& assignment, std::vector<Pick>& picks,
                           const std::vector<Role>& roles);

}  // namespace ci8
