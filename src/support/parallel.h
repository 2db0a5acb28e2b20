#pragma once

#include <cstdint>
#include <functional>

namespace ci8 {

int64_t UsableCores();

// Calls `work` for each index below `count`, on this thread and on one more for each other core.
// The first exception stops the rest and is rethrown here.
void ParallelFor(int64_t count, const std::function<void(int64_t)>& work,
                 int64_t most_threads = INT64_MAX);

}  // namespace ci8
