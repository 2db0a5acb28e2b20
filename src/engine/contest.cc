#include "engine/contest.h"

#include <cmath>
#include <thread>

#include "engine/progress.h"
#include "engine/trial.h"
#include "support/error.h"
#include "support/parallel.h"

namespace ci8 {
namespace {

struct Entrant {
  const Tactic* tactic;
  Outcome outcome;
  std::unique_ptr<Runner> runner;
};

struct Field {
  std::vector<Entrant> entrants;
  std::vector<std::unique_ptr<Runner>> baseline;
};

// Runs `attempt`, and records why it failed if it did.
template <class Attempt>
void Try(Outcome& outcome, Attempt attempt) {
  try {
    attempt();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Unsupported& error) {
    outcome.rejection = Concat("not supported: ", error.what());
  } catch (const std::runtime_error& error) {
    outcome.rejection = Concat("failed: ", error.what());
  }
}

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

std::vector<Entrant> Enter(const Contest& contest, Toolchain& toolchain) {
  std::vector<Entrant> entrants;
  if (contest.favourite) {
    entrants.push_back({&FindTactic(contest.favourite->tactic), *contest.favourite, nullptr});
    return entrants;
  }
  for (const Tactic* tactic : contest.tactics) {
    Outcome absent{tactic->name(), {}, 0, "not supported: it has no candidate for this layer"};
    std::vector<Knobs> candidates;
    Try(absent, [&] { candidates = tactic->Candidates(contest.task, toolchain); });
    if (contest.tactics.size() > 1) {
      candidates.resize(std::min(candidates.size(), tactic->Quota(contest.task, toolchain.gpu())));
    }
    if (candidates.empty()) entrants.push_back({tactic, absent, nullptr});
    for (Knobs& knobs : candidates) {
      entrants.push_back({tactic, {tactic->name(), std::move(knobs), 0, ""}, nullptr});
    }
  }
  return entrants;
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
  for (Entrant& entrant : field.entrants) {
    settings.check_interrupt();
    if (entrant.runner) {
      Try(entrant.outcome, [&] {
        entrant.outcome.microseconds = trial.Measure(*entrant.runner, best);
        best = std::min(best, entrant.outcome.microseconds);
      });
      trial.CheckDeviceAlive(entrant.outcome.tactic);
    }
    choice.outcomes.push_back(entrant.outcome);
  }
  choice.Sort();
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
  std::vector<std::function<void()>> jobs{[&] { data.emplace(toolchain); }};
  for (size_t i = 0; i < contests.size(); ++i) {
    jobs.push_back([&, i] { fields[i].entrants = Enter(contests[i], toolchain); });
    jobs.push_back([&, i] {
      NamingLayer(contests[i].task, [&] { BuildBaseline(contests[i].task, fields[i], toolchain); });
    });
  }
  in_parallel("preparing", std::exchange(jobs, {}));

  for (size_t i = 0; i < contests.size(); ++i) {
    for (Entrant& entrant : fields[i].entrants) {
      if (!entrant.outcome.rejection.empty()) continue;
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
    const DiskCache::Turn turn(toolchain.cache(), settings.check_interrupt);
    NamingLayer(contests[i].task, [&] {
      choices.push_back(Race(contests[i].task, std::move(fields[i]), *data, constants, settings));
    });
  }
  return choices;
}

}  // namespace ci8
