#include "tuner/assignment.h"

#include <algorithm>
#include <thread>

#include "support/parallel.h"
#include "tuner/progress.h"

namespace ci8 {

void Assignment::InParallel(const char* activity,
                            const std::vector<std::function<void()>>& jobs) const {
  // The rest of the cores are the caller's.
  const int64_t in_background = std::clamp<int64_t>(UsableCores() / 2, 1, 4);
  const auto caller = std::this_thread::get_id();
  Progress progress(activity, settings.in_background() ? 0 : jobs.size());
  auto run = [&](int64_t index) {
    if (settings.in_background()) settings.give_way();
    if (std::this_thread::get_id() == caller) settings.check_interrupt();
    const cuda::Device::Scope scope(toolchain.device());
    jobs[index]();
    progress.Advance();
  };
  ParallelFor(jobs.size(), run, settings.in_background() ? in_background : INT64_MAX);
}

}  // namespace ci8
