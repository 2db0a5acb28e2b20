#include "tuner/contest.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "support/error.h"
#include "support/parallel.h"
#include "tuner/lineup.h"
#include "tuner/progress.h"
#include "tuner/trial.h"

namespace ci8 {
namespace {

struct Field {
  Lineup lineup;
  std::vector<std::unique_ptr<Runner>> baseline;
};

// For failures that no other tactic can make up for.
template <class Work>
void NamingLayer(const Task& task, Work work) {
  auto named = [&](const std::exception& error) {
    return Concat("while tuning layer '", task.layer().name, "': ", error.what());
  };
  try {
    work();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(named(error));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(named(error));
  }
}

void BuildBaseline(const Task& task, Field& field, Toolchain& toolchain) {
  for (int i = 0; i < task.span.count; ++i) {
    const Task single{task.region, {task.span.first + i, 1}, task.batch};
    const Tactic& tactic = BaselineTactic(single.layer());
    field.baseline.push_back(
        tactic.Build(single, tactic.Candidates(single, toolchain)[0], toolchain));
  }
}

Choice Race(const Task& task, Field field, const TestData& data, CUdeviceptr constants,
            const Settings& settings) {
  Trial trial(task, field.baseline, data, constants, settings.tf32);
  Choice choice;
  double best = INFINITY;
  for (Entrant& entrant : field.lineup.entrants) {
    settings.check_interrupt();
    if (entrant.runner) {
      Try(entrant.outcome, [&] {
        entrant.outcome.microseconds = trial.Measure(*entrant.runner, best);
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

std::vector<Choice> HoldContests(const std::vector<Contest>& contests, Toolchain& toolchain,
                                 CUdeviceptr constants, const Settings& settings) {
  if (contests.empty()) return {};
  const auto caller = std::this_thread::get_id();
  auto in_parallel = [&](const char* activity, const std::vector<std::function<void()>>& jobs) {
    Progress progress(activity, jobs.size());
    ParallelFor(jobs.size(), [&](int64_t index) {
      if (std::this_thread::get_id() == caller) settings.check_interrupt();
      const cuda::Device::Scope scope(toolchain.device());
      jobs[index]();
      progress.Advance();
    });
  };

  std::vector<Field> fields(contests.size());
  std::optional<TestData> data;
  std::vector<std::function<void()>> jobs;
  bool data_ordered = false;
  auto order_trial = [&](size_t i) {
    if (!std::exchange(data_ordered, true)) jobs.push_back([&] { data.emplace(toolchain); });
    jobs.push_back([&, i] {
      NamingLayer(contests[i].task, [&] { BuildBaseline(contests[i].task, fields[i], toolchain); });
    });
  };
  // Such a contest is sure of its race, so its baseline compiles while cuDNN loads.
  auto is_first = [&](size_t i) { return contests[i].earlier.outcomes.empty(); };
  for (size_t i = 0; i < contests.size(); ++i) {
    jobs.push_back([&, i] { fields[i].lineup = LineUp(contests[i], toolchain); });
    if (is_first(i)) order_trial(i);
  }
  in_parallel("preparing", std::exchange(jobs, {}));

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
  in_parallel("compiling candidates", jobs);

  std::vector<Choice> choices;
  Progress progress("timing layers", contests.size());
  for (size_t i = 0; i < contests.size(); ++i, progress.Advance()) {
    if (fields[i].lineup.entrants.empty()) {
      choices.push_back({fields[i].lineup.standing});
      continue;
    }
    const DiskCache::Turn turn(toolchain.cache(), settings.check_interrupt);
    NamingLayer(contests[i].task, [&] {
      choices.push_back(Race(contests[i].task, std::move(fields[i]), *data, constants, settings));
    });
  }
  return choices;
}

}  // namespace ci8
