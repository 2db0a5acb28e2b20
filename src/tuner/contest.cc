#include "tuner/contest.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"
#include "tuner/lineup.h"
#include "tuner/progress.h"
#include "tuner/trial.h"

namespace ci8 {
namespace {

struct Field {
  Lineup lineup;
  std::vector<std::unique_ptr<Runner>> baseline;
};

Choice Race(const Task& task, Field field, const TestData& data, CUdeviceptr constants,
            const Settings& settings) {
  Trial trial(task, field.baseline, data, constants, settings.tf32);
  Choice choice;
  double best = INFINITY;
  for (Entrant& entrant : field.lineup.entrants) {
    settings.check_interrupt();
    if (entrant.runner) {
      Try(entrant.outcome, [&] {
        entrant.outcome.differs = !trial.Check(*entrant.runner);
        entrant.outcome.microseconds =
            trial.Measure(*entrant.runner, entrant.outcome.uses_cudnn(), best);
        entrant.outcome.Settle();
        best = std::min(best, entrant.outcome.microseconds);
      });
      trial.CheckDeviceAlive(entrant.outcome.tactic);
    }
    choice.outcomes.push_back(entrant.outcome);
  }
  choice.Sort();
  const bool has_winner = choice.usable();
  for (const Outcome& outcome : field.lineup.standing) {
    if (has_winner || !outcome.usable()) choice.outcomes.push_back(outcome);
  }
  std::stable_partition(choice.outcomes.begin(), choice.outcomes.end(),
                        std::mem_fn(&Outcome::usable));
  return choice;
}

}  // namespace

std::vector<Choice> HoldContests(const std::vector<Contest>& contests,
                                 const Assignment& assignment) {
  Toolchain& toolchain = assignment.toolchain;
  const Settings& settings = assignment.settings;
  std::vector<Field> fields(contests.size());
  std::optional<TestData> data;
  std::vector<std::function<void()>> jobs;
  bool data_ordered = false;
  auto order_trial = [&](size_t i) {
    if (!std::exchange(data_ordered, true)) jobs.push_back([&] { data.emplace(toolchain); });
    jobs.push_back([&, i] { fields[i].baseline = BuildBaseline(contests[i].task, toolchain); });
  };
  // Such a contest is sure of its race, so its baseline compiles while cuDNN loads.
  auto is_first = [&](size_t i) { return contests[i].earlier.outcomes.empty(); };
  for (size_t i = 0; i < contests.size(); ++i) {
    jobs.push_back([&, i] { fields[i].lineup = LineUp(contests[i], toolchain); });
    if (is_first(i)) order_trial(i);
  }
  assignment.InParallel("preparing", std::exchange(jobs, {}));

  for (size_t i = 0; i < contests.size(); ++i) {
    if (!is_first(i) && !fields[i].lineup.entrants.empty()) order_trial(i);
    for (Entrant& entrant : fields[i].lineup.entrants) {
      if (!entrant.outcome.usable()) continue;
      jobs.push_back([&, i] {
        Try(entrant.outcome, [&] {
          entrant.runner =
              entrant.tactic->Build(contests[i].task, entrant.outcome.knobs, toolchain);
        });
      });
    }
  }
  assignment.InParallel("compiling candidates", jobs);

  std::vector<Choice> choices;
  Progress progress("timing layers", settings.in_background() ? 0 : contests.size());
  for (size_t i = 0; i < contests.size(); ++i, progress.Advance()) {
    if (fields[i].lineup.entrants.empty()) {
      choices.push_back({fields[i].lineup.standing});
      continue;
    }
    const DiskCache::Turn turn(toolchain.cache(), settings.check_interrupt);
    NamingLayer(contests[i].task, [&] {
      choices.push_back(
          Race(contests[i].task, std::move(fields[i]), *data, assignment.constants, settings));
    });
  }
  return choices;
}

}  // namespace ci8
