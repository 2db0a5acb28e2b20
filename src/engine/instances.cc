#include "engine/instances.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/prebuild.h"
#include "support/error.h"
#include "tactics/common/any_size.h"
#include "tuner/draft.h"
#include "tuner/estimate.h"
#include "tuner/saved_picks.h"
#include "tuner/tuner.h"

namespace ci8 {
namespace {

using Tuning = Settings::Tuning;

// Each batch size has arenas of its own.
constexpr size_t kMostInstances = 8;
// Kernels for a batch size this far off are replaced by an estimate before tuning begins.
constexpr double kNearRatio = 2;
// Those that sum floats cannot be replaced in the background, so they are borrowed only this far.
constexpr double kFarRatio = 6;
// Any batch size up to 192 is within that of one of these.
constexpr int kSpareBatches[] = {1, 32};

double Ratio(double first, double second) { return std::max(first / second, second / first); }

}  // namespace

Instances::Instances(const Region& region, const cuda::Device& device, Workshop& workshop,
                     AnySizeKernels* any_size)
    : region_(region),
      fingerprint_(Fingerprint(region)),
      workshop_(workshop),
      any_size_(any_size),
      toolchain_(workshop.ToolchainOf(device)),
      constants_(workshop.ConstantsOf(region, device)) {}

Instances::~Instances() {
  for (const Job& job : jobs_) job->Cancel();
  for (const Job& job : jobs_) job->Stop();
}

Assignment Instances::AssignmentFor(int batch, const Settings& settings) const {
  return {region_, batch, toolchain_, constants_->get(), settings};
}

std::string Instances::NameOf(int batch) const {
  return Concat(fingerprint_, " ", device().ordinal(), " ", batch);
}

std::list<Instances::Entry>::iterator Instances::Find(int batch) {
  return std::find_if(entries_.begin(), entries_.end(),
                      [&](const Entry& entry) { return entry.batch == batch; });
}

Instances::InUse Instances::Use(int batch, bool capturing) {
  std::lock_guard lock(mutex_);
  const auto entry = Find(batch);
  if (entry == entries_.end()) return {};
  entries_.splice(entries_.begin(), entries_, entry);
  if (capturing && !std::exchange(entry->captured, true))
    in_callers_graphs_.push_back(entry->instance);
  return {entry->instance, entry->narrow};
}

void Instances::Run(int batch, const std::vector<CUdeviceptr>& arguments, CUstream stream) {
  const bool capturing = cuda::IsCapturing(stream);
  auto [instance, narrow] = Use(batch, capturing);
  if (capturing) {
    if (instance) return RunCaptured(*instance, arguments, stream);
    throw UsageError(
        Concat("the first call at batch ", batch, " compiles and allocates, which cannot ",
               "happen under CUDA graph capture: call the model once before capturing"));
  }
  if (ever_captured_) captured_arenas_.FreeIdle();
  if (!instance) {
    std::lock_guard making(making_mutex_);
    // The thread that this one waited for may have made the same size.
    instance = Use(batch, false).instance;
    if (!instance) return MakeAndRun(batch, arguments, stream);
  }
  if (narrow && (narrow->IsBusyBeside(stream) || instance->IsBusyBeside(stream)))
    return narrow->Run(arguments, stream);
  if (!narrow && instance->schedule().is_small() && instance->IsBusyBeside(stream))
    NoteOverlap(batch);
  instance->Run(arguments, stream);
}

void Instances::RunCaptured(const Instance& instance, const std::vector<CUdeviceptr>& arguments,
                            CUstream stream) {
  ever_captured_ = true;
  const Schedule& schedule = instance.schedule();
  const auto arena = captured_arenas_.Take(schedule.arena_size(), device().ordinal(), stream);
  Memory memory = schedule.MemoryIn(arena->address);
  schedule.Bind(arguments, memory);
  schedule.LaunchAll(memory, stream);
}

// From the nearest batch size whose kernels are loaded, or were built with the library.
Instances::Borrowed Instances::Borrow(int batch) {
  const Settings& settings = workshop_.settings();
  Borrowed best{{}, INFINITY};
  // With tuning off, nothing would replace them.
  if (settings.tuning == Tuning::kBackground) {
    std::lock_guard lock(mutex_);
    for (const Entry& entry : entries_) {
      if (const double ratio = Ratio(entry.batch, batch); ratio < best.ratio)
        best = {entry.instance->schedule().stages().picks(), ratio};
    }
    for (const auto& [made_for, stages] : spares_) {
      if (const double ratio = Ratio(made_for, batch); ratio < best.ratio)
        best = {stages.picks(), ratio};
    }
  }
  for (const int built : PrebuiltBatches(region_)) {
    const double ratio = Ratio(built, batch);
    const auto text =
        workshop_.prebuilt().Get(PrebuiltPicksKey(fingerprint_, built, toolchain_.gpu()));
    if (text && ratio < best.ratio && settings.tactics.empty())
      best = {ReadPicks(*text, region_, batch, toolchain_.gpu()), ratio};
  }
  std::vector<Pick> picks;
  for (Pick& pick : best.picks) {
    const Outcome& used = pick.choice.best();
    if (used.uses_cudnn() || (best.ratio > kFarRatio && !IsExact(pick.task, used))) continue;
    Outcome untimed{used.tactic, used.knobs};
    untimed.differs = used.differs;
    picks.push_back({{&region_, pick.task.span, batch}, {{untimed}}, pick.checked});
    if (NeedsCudnn(picks.back(), toolchain_.gpu(), settings)) picks.pop_back();
  }
  return {std::move(picks), best.ratio};
}

// The estimate for a model's first call. Those for far batch sizes are compiled beside it, since
// its own kernels would be several times too slow there.
std::vector<Pick> Instances::DraftWithSpares(const Assignment& assignment) {
  std::vector<int> batches{assignment.batch};
  std::copy_if(std::begin(kSpareBatches), std::end(kSpareBatches), std::back_inserter(batches),
               [&](int batch) { return batch != assignment.batch; });
  std::vector<std::vector<Pick>> sets;
  for (const int batch : batches) {
    auto works = [&](const Task&, const std::string& tactic) {
      return batch == assignment.batch || tactic != "cudnn";
    };
    sets.push_back(CheapestCover(
        region_, Estimate(region_, batch, toolchain_.gpu(), assignment.settings, works)));
    // Their checks must need no more memory than the call.
    for (Pick& pick : sets.back()) pick.task.batch = std::min(batch, assignment.batch);
  }
  std::vector<Stages> drafts = DraftEach(assignment, std::move(sets));
  const std::vector<Pick> own = drafts[0].picks();
  for (size_t i = 0; i < drafts.size(); ++i) spares_[batches[i]] = std::move(drafts[i]);
  return own;
}

// What tuning has found at a batch size nearby, and otherwise kernels for any size.
std::vector<Pick> Instances::BorrowAtOpenSize(const Assignment& assignment) {
  std::vector<Pick> picks = any_size_->PicksFor(assignment);
  const Borrowed nearest = Borrow(assignment.batch);
  for (const Pick& pick : nearest.picks) {
    if (nearest.ratio <= kNearRatio && !pick.choice.best().knobs.count(kAnySize))
      picks.insert(picks.begin(), pick);
  }
  return picks;
}

// Other threads see the instance only once its first run has worked.
void Instances::MakeAndRun(int batch, const std::vector<CUdeviceptr>& arguments, CUstream stream) {
  const BackgroundJob::Pause pause;
  const Settings& settings = workshop_.settings();
  const Assignment assignment = AssignmentFor(batch, settings);
  bool redraft = false;
  auto make_stages = [&]() -> Stages {
    if (settings.tuning == Tuning::kWait) return Tune(assignment);
    if (const auto kept = workshop_.Kept(NameOf(batch))) {
      std::vector<Pick> picks = ReadPicks(*kept, region_, batch, toolchain_.gpu());
      for (Pick& pick : picks) pick.checked = true;
      return {BuildStages(assignment, std::move(picks)), false};
    }
    if (any_size_) return Draft(assignment, [&](bool) { return BorrowAtOpenSize(assignment); });
    const Borrowed borrowed = Borrow(batch);
    redraft = !borrowed.picks.empty() && borrowed.ratio > kNearRatio;
    const bool is_cold =
        std::isinf(borrowed.ratio) && !region_.batch && settings.tuning == Tuning::kBackground;
    return Draft(assignment, [&](bool mostly_known) {
      return is_cold && !mostly_known ? DraftWithSpares(assignment) : borrowed.picks;
    });
  };
  auto attempt = [&] {
    const auto instance = std::make_shared<Instance>(assignment, make_stages());
    instance->Run(arguments, stream);
    const Stages& stages = instance->schedule().stages();
    if (!stages.tuned) workshop_.Keep(NameOf(batch), WritePicks(stages.picks()));
    std::lock_guard lock(mutex_);
    entries_.push_front({batch, instance});
    StartImproving(entries_.front(), redraft);
  };
  EvictBeyond(kMostInstances - 1);
  try {
    attempt();
  } catch (const OutOfMemory&) {
    if (!EvictBeyond(0)) throw;
    attempt();
  }
}

// Returns whether any went. If none is to be kept, memory is short, so it waits for their jobs.
bool Instances::EvictBeyond(size_t kept) {
  std::list<Entry> evicted;  // they wait for their last runs after the lock is released
  {
    std::lock_guard lock(mutex_);
    size_t place = 0;
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto entry = next++;
      if (place++ >= kept && !entry->captured) evicted.splice(evicted.end(), entries_, entry);
    }
  }
  for (const Entry& entry : evicted) {
    if (entry.job) kept ? entry.job->Cancel() : entry.job->Stop();
  }
  return !evicted.empty();
}

std::string Instances::Profile() {
  std::unique_lock lock(mutex_);
  if (entries_.empty()) return "null";
  const InUse last{entries_.front().instance, entries_.front().narrow};
  lock.unlock();
  nlohmann::json profile = last.instance->schedule().Profile();
  if (last.narrow) profile["narrow"] = last.narrow->schedule().Profile();
  return profile.dump();
}

}  // namespace ci8
