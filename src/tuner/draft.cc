#include "tuner/draft.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "tactics/common/any_size.h"
#include "tuner/estimate.h"
#include "tuner/lineup.h"
#include "tuner/tuner.h"

namespace ci8 {
namespace {

class Drafter {
 public:
  Drafter(const Assignment& assignment, Known known, Lender borrow,
          const std::vector<Pick>* running = nullptr)
      : assignment_(assignment),
        known_(std::move(known)),
        borrow_(std::move(borrow)),
        running_(running) {}

  Stages Make() {
    std::vector<Stage> earlier;  // their kernels stay loaded for the next attempt
    for (;;) {
      std::vector<Stage> stages;
      for (Pick& pick : CheapestCover(assignment_.region, Options()))
        stages.push_back({std::move(pick), nullptr});
      if (stages.empty()) throw std::runtime_error("no tactic can run " + last_failure_);
      BuildAndCheck(stages);
      const bool tuned = known_.final && failed_.empty();
      if (!NoteFailures(stages)) return {std::move(stages), tuned};
      earlier = std::move(stages);
    }
  }

  // What fails is left with a rejection.
  void BuildAndCheck(std::vector<Stage>& stages) const {
    struct Check {
      std::vector<Stage*> alike;
      std::vector<std::unique_ptr<Runner>> baseline;
    };
    std::map<std::string, Check> checks;
    std::vector<std::function<void()>> jobs;
    for (Stage& stage : stages) {
      if (!stage.checked && !IsBaseline(stage))
        checks[stage.task.Signature() + stage.choice.ToJson()].alike.push_back(&stage);
      stage.checked = true;
      jobs.push_back([&] {
        Try(stage.choice.outcomes[0], [&] {
          try {
            Build(stage);
          } catch (const std::out_of_range&) {
            throw Unsupported("it has no such candidate");
          }
        });
      });
    }
    // Equal layers share a kernel, and a thread that took the second would only wait for the first.
    std::set<std::string> seen;
    std::vector<std::function<void()>> firsts, repeats;
    for (size_t i = 0; i < stages.size(); ++i)
      (seen.insert(stages[i].task.Signature() + stages[i].choice.ToJson()).second ? firsts
                                                                                  : repeats)
          .push_back(jobs[i]);
    std::optional<TestData> data;
    if (!checks.empty()) firsts.push_back([&] { data.emplace(assignment_.toolchain); });
    for (auto& entry : checks) {
      firsts.push_back([&, &check = entry.second] {
        check.baseline = BuildBaseline(check.alike[0]->task, assignment_.toolchain);
      });
    }
    firsts.insert(firsts.end(), repeats.begin(), repeats.end());
    assignment_.InParallel(checks.empty() ? nullptr : "compiling kernels", firsts);

    for (auto& [name, check] : checks) {
      assignment_.settings.check_interrupt();
      const Outcome outcome = Checked(*check.alike[0], check.baseline, *data);
      for (Stage* stage : check.alike) {
        if (stage->runner) stage->choice.outcomes[0] = outcome;
      }
    }
  }

 private:
  using Attempt = std::tuple<int, int, std::string, bool>;  // a span, a tactic, and kAnySize

  static Attempt AttemptOf(const Pick& pick) {
    const Outcome& outcome = pick.choice.best();
    return {pick.task.span.first, pick.task.span.count, outcome.tactic,
            outcome.knobs.count(kAnySize)};
  }

  TacticFilter NotFailed(bool for_any_size) const {
    return [this, for_any_size](const Task& task, const std::string& tactic) {
      return !failed_.count({task.span.first, task.span.count, tactic, false}) &&
             !failed_.count({task.span.first, task.span.count, tactic, for_any_size});
    };
  }

  std::vector<Option> Options() const {
    std::vector<Option> options;
    auto offer = [&](const Pick& pick, double cost) {
      const bool works = !failed_.count(AttemptOf(pick));
      if (works) options.push_back({pick, cost});
      return works;
    };
    auto offer_or_better = [&](const Pick& guess, double cost) {
      for (const auto& [pick, microseconds] : known_.options) {
        const auto [first, count] = pick.task.span;
        if (first == guess.task.span.first && count == guess.task.span.count && offer(pick, cost))
          return;
      }
      offer(guess, cost);
    };
    // Times can choose between fusing and not only once every task has one.
    if (known_.all_timed) {
      for (const Pick& pick : CheapestCover(assignment_.region, known_.options)) offer(pick, 0);
      if (!running_ && !CheapestCover(assignment_.region, options).empty()) return options;
    }
    const bool mostly_known = 2 * known_.options.size() > assignment_.region.layers.size();
    for (const Pick& pick : borrow_(mostly_known)) offer_or_better(pick, 1);
    for (const bool for_any_size : {true, false}) {
      if (!running_ && !CheapestCover(assignment_.region, options).empty()) return options;
      if (for_any_size && (running_ || !assignment_.region.any_size)) continue;
      // If a kernel for any size fails, its twin for this size is the last resort.
      const double weight = !for_any_size && assignment_.region.any_size ? 1000 : 1;
      for (const auto& [pick, cost] : (for_any_size ? EstimateForAnySize : Estimate)(
               assignment_.region, assignment_.batch, assignment_.toolchain.gpu(),
               assignment_.settings, NotFailed(for_any_size))) {
        offer_or_better(pick, weight * cost);
      }
    }
    return running_ ? WithSameBits(std::move(options), *running_) : options;
  }

  void Build(Stage& stage) const {
    Outcome& outcome = stage.choice.outcomes[0];
    const Tactic& tactic = FindTactic(outcome.tactic);
    if (outcome.uses_cudnn() && outcome.knobs.empty())
      outcome.knobs = tactic.Candidates(stage.task, assignment_.toolchain).at(0);
    stage.runner = tactic.Build(stage.task, outcome.knobs, assignment_.toolchain);
  }

  bool IsBaseline(const Stage& stage) const {
    const Tactic& plain = BaselineTactic(stage.task.layer());
    return stage.choice.best().tactic == plain.name() &&
           stage.choice.best().knobs == plain.Candidates(stage.task, assignment_.toolchain)[0];
  }

  Outcome Checked(const Stage& stage, const std::vector<std::unique_ptr<Runner>>& baseline,
                  const TestData& data) const {
    Outcome outcome = stage.choice.best();
    if (!stage.runner) return outcome;
    NamingLayer(stage.task, [&] {
      Trial trial(stage.task, baseline, data, assignment_.constants, assignment_.settings.tf32);
      Try(outcome, [&] { outcome.differs = !trial.Check(*stage.runner); });
      trial.CheckDeviceAlive(outcome.tactic);
    });
    if (running_ && outcome.usable() && outcome.differs) outcome.Settle("it gives other bits");
    return outcome;
  }

  bool NoteFailures(const std::vector<Stage>& stages) {
    bool any = false;
    for (const Stage& stage : stages) {
      const Outcome& outcome = stage.choice.best();
      if (outcome.usable()) continue;
      last_failure_ = Concat("layer '", stage.task.layer().name, "'\n  ", outcome.tactic, ": ",
                             outcome.rejection);
      any = true;
      // A running pick is always offered.
      if (!failed_.insert(AttemptOf(stage)).second)
        throw std::runtime_error("cannot build " + last_failure_);
    }
    return any;
  }

  const Assignment& assignment_;
  const Known known_;
  const Lender borrow_;
  const std::vector<Pick>* const running_;
  std::set<Attempt> failed_;
  std::string last_failure_;
};

}  // namespace

Stages Draft(const Assignment& assignment, const Lender& borrow) {
  return Drafter(assignment, RecallChoices(assignment), borrow).Make();
}

std::vector<Stages> DraftEach(const Assignment& assignment, std::vector<std::vector<Pick>> sets) {
  // Together, so that they keep all cores busy and share their checks.
  std::vector<Stage> tried;
  for (const std::vector<Pick>& picks : sets) {
    for (const Pick& pick : picks) tried.push_back({pick, nullptr});
  }
  Drafter(assignment, {}, nullptr).BuildAndCheck(tried);
  std::vector<Stages> drafts;
  auto next = tried.begin();
  for (std::vector<Pick>& picks : sets) {
    for (Pick& pick : picks) {
      if (next->choice.best().usable()) pick = *next;
      ++next;
    }
    drafts.push_back(Drafter(assignment, {}, [&](bool) { return picks; }).Make());
  }
  return drafts;
}

Stages Redraft(const Assignment& assignment, const std::vector<Pick>& running) {
  return {
      Drafter(
          assignment, RecallChoices(assignment), [](bool) { return std::vector<Pick>(); }, &running)
          .Make()
          .all,
      false};
}

Stages DraftAlike(const Assignment& assignment, const std::vector<Pick>& running,
                  const std::vector<Pick>& wanted) {
  const Lender lend = [&](bool) { return wanted; };
  return Drafter(assignment, {}, lend, &running).Make();
}

}  // namespace ci8
