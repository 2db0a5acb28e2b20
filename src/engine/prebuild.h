// Compiles the kernels of first calls ahead of time, for a card that need not be at hand.
#pragma once

#include <string>
#include <vector>

#include "cuda/device.h"
#include "jit/prebuilt.h"
#include "program/program.h"

namespace ci8 {

// Any other batch size borrows from the nearest of these.
std::vector<int> PrebuiltBatches(const Region& region);

std::string PrebuiltPicksKey(const std::string& fingerprint, int batch, const cuda::Gpu& gpu);

// Adds the estimate's picks, their kernels and those that check them. Returns how many it compiled.
// A region with open sizes gets those of AnySizeKernels.
int Prebuild(const Program& program, const cuda::Gpu& gpu, Prebuilt& prebuilt);

}  // namespace ci8
