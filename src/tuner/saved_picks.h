// A whole region's picks as text, with only what it takes to build them again.
#pragma once

#include <string>
#include <vector>

#include "tuner/assignment.h"

namespace ci8 {

// Equal for regions that the same picks serve.
std::string Fingerprint(const Region& region);

std::string WritePicks(const std::vector<Pick>& picks);

// Leaves out those that this release, on this GPU, cannot run. They are not marked as checked.
std::vector<Pick> ReadPicks(const std::string& text, const Region& region, int batch,
                            const cuda::Gpu& gpu);

}  // namespace ci8
