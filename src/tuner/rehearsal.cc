#include "tuner/rehearsal.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "tuner/quiet_gpu.h"
#include "tuner/whole_run.h"

namespace ci8 {
namespace {

constexpr size_t kFewestStages = 12;
constexpr double kLongestMicroseconds = 500;
constexpr size_t kFewestRivals = 3, kMostRivals = 6;  // more for a layer that is repeated
constexpr double kSlowestRival = 1.5;                 // times the winner, alone
constexpr double kLeastGain = 0.001;                  // of the network's time
// A rival must win each round. Timing the same graph twice differs by up to half a percent.
constexpr int kRounds = 4, kRunsInRound = 3;

using Runners = WholeRun::Runners;

// They take turns, so that a change of clocks affects them alike.
bool IsFaster(const Assignment& assignment, CUstream stream, const CapturedGraph& rival,
              const CapturedGraph& holder) {
  const auto gpu = QuietGpu::Of(assignment.toolchain.device());
  auto time = [&](const CapturedGraph& graph) {
    auto launch = [&] { graph.Launch(stream); };
    return gpu->Time(stream, launch, [&] {
      for (int i = 0; i < kRunsInRound; ++i) launch();
    });
  };
  const DiskCache::Turn turn(assignment.toolchain.cache(), assignment.settings.check_interrupt);
  for (int round = 0; round < kRounds; ++round) {
    const double rivals = std::min(time(rival), time(rival));
    if (rivals >= std::min(time(holder), time(holder)) * (1 - kLeastGain)) return false;
  }
  return true;
}

// cuDNN's kernels cannot be put in a graph without a capture.
bool IsWorthRehearsing(const std::vector<Pick>& picks) {
  double microseconds = 0;
  for (const Pick& pick : picks) {
    if (pick.choice.best().uses_cudnn()) return false;
    microseconds += pick.choice.best().microseconds;
  }
  return picks.size() >= kFewestStages && microseconds <= kLongestMicroseconds;
}

// `rank` is a place in their choice.
void Build(const Assignment& assignment, const std::vector<Pick>& picks, const Role& role,
           size_t rank, Runners& runners) {
  std::vector<std::function<void()>> jobs;
  for (size_t i : role) {
    jobs.push_back([&, i] {
      const Outcome& outcome = picks[i].choice.outcomes[rank];
      runners[i] =
          FindTactic(outcome.tactic).Build(picks[i].task, outcome.knobs, assignment.toolchain);
    });
  }
  assignment.InParallel(nullptr, jobs);
}

}  // namespace

std::vector<Role> Rehearse(const Assignment& assignment, std::vector<Pick>& picks,
                           const std::vector<Role>& roles) {
  std::vector<Role> changed;
  if (roles.empty() || !IsWorthRehearsing(picks)) return changed;
  Role everyone(picks.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  Runners runners(picks.size());
  Build(assignment, picks, everyone, 0, runners);
  WholeRun run(assignment, picks);
  CapturedGraph holder = run.Graph(runners);
  for (const Role& role : roles) {
    const std::vector<Outcome>& outcomes = picks[role[0]].choice.outcomes;
    size_t winner = 0;
    const size_t rivals =
        std::min({kFewestRivals - 1 + role.size(), kMostRivals, outcomes.size() - 1});
    for (size_t rank = 1; rank <= rivals; ++rank) {
      const Outcome& outcome = outcomes[rank];
      if (!outcome.usable() || outcome.uses_cudnn() ||
          outcome.microseconds > kSlowestRival * outcomes[0].microseconds) {
        continue;
      }
      Runners others = runners;
      Build(assignment, picks, role, rank, others);
      CapturedGraph rival = run.Graph(others);
      if (!IsFaster(assignment, run.stream(), rival, holder)) continue;
      holder = std::move(rival), runners = std::move(others), winner = rank;
    }
    if (winner == 0) continue;
    for (size_t i : role) {
      const auto first = picks[i].choice.outcomes.begin();
      std::rotate(first, first + winner, first + winner + 1);
    }
    changed.push_back(role);
  }
  return changed;
}

}  // namespace ci8
