#include "engine/instance.h"

#include <algorithm>

#include "support/error.h"

namespace ci8 {
namespace {

constexpr int64_t kMostLanes = 8;
// For the lanes after the first. Work that large fills the GPU alone.
constexpr int64_t kMostSpareBytes = int64_t{1} << 30;

size_t MostLanes(const Schedule& schedule) {
  if (!schedule.allows_overlap()) return 1;
  return std::min(kMostLanes, 1 + kMostSpareBytes / std::max<int64_t>(schedule.arena_size(), 1));
}

}  // namespace

Instance::Instance(const Assignment& assignment, Stages stages)
    : device_(assignment.toolchain.device()),
      schedule_(assignment, std::move(stages)),
      most_lanes_(MostLanes(schedule_)) {
  places_.emplace_front(schedule_, device_, true);
}

bool Instance::AddLane() {
  if (places_.size() == most_lanes_) return false;
  try {
    places_.emplace_back(schedule_, device_, false);
    return true;
  } catch (const OutOfMemory&) {
    most_lanes_ = places_.size();
    return false;
  }
}

// Any lane would be right, since each orders its own runs.
Instance::Place& Instance::Choose(CUstream stream) {
  std::lock_guard lock(mutex_);
  auto chosen = std::find_if(places_.begin(), places_.end(),
                             [&](const Place& place) { return place.stream == stream; });
  if (chosen == places_.end()) {
    chosen = std::find_if(places_.begin(), places_.end(),
                          [](const Place& place) { return !place.busy(); });
  }
  if (chosen == places_.end()) {
    AddLane();
    chosen = std::prev(places_.end());
  }
  places_.splice(places_.begin(), places_, chosen);
  chosen->stream = stream;
  ++chosen->callers;
  return *chosen;
}

bool Instance::IsBusyBeside(CUstream stream) {
  std::lock_guard lock(mutex_);
  const auto other = std::find_if(places_.begin(), places_.end(),
                                  [&](const Place& place) { return place.stream != stream; });
  return other != places_.end() && other->busy();
}

void Instance::Run(const std::vector<CUdeviceptr>& arguments, CUstream stream) {
  const auto leave = [](Place* place) { --place->callers; };
  const std::unique_ptr<Place, decltype(leave)> place(&Choose(stream), leave);
  place->lane.Run(arguments, stream);
}

}  // namespace ci8
