#pragma once

#include <dlpack/dlpack.h>

#include <vector>

#include "engine/executor.h"

namespace ci8 {

bool IsEmpty(const DLTensor* tensor);

// Throws a UsageError unless there is a tensor for each port.
void CheckCount(const Region& region, const std::vector<const DLTensor*>& tensors);

// Checks a region's inputs and outputs, in that order. Throws UsageError. Leaves the stream null.
Call CheckArguments(const Region& region, const std::vector<const DLTensor*>& tensors);

// A CUDA ordinal, or Call::kHost.
int DeviceOf(const DLTensor& tensor);

}  // namespace ci8
