// Picks kernels without timing any. Needs no GPU.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tuner/cover.h"

namespace ci8 {

using TacticFilter = std::function<bool(const Task&, const std::string& tactic)>;

// The least that one of these options costs.
constexpr double kEstimateCost = 100;

// For each span, the first candidate of the tactic that most often wins there, among those that
// `works` passes. A pick of cuDNN has no knobs yet, since only cuDNN can name them.
std::vector<Option> Estimate(const Region& region, int batch, const cuda::Gpu& gpu,
                             const Settings& settings, const TacticFilter& works);

// The same for a region with open sizes. It prefers kernels that take those as arguments.
std::vector<Option> EstimateForAnySize(const Region& region, int batch, const cuda::Gpu& gpu,
                                       const Settings& settings, const TacticFilter& works);

// Whether a first call should wait for cuDNN's plan: it is far faster, or the user has asked for
// it.
bool NeedsCudnn(const Pick& pick, const cuda::Gpu& gpu, const Settings& settings);

}  // namespace ci8
