#include "tuner/lineup.h"

#include <algorithm>

namespace ci8 {
namespace {

Outcome Untried(const Tactic& tactic, const Knobs& knobs, const Contest& contest) {
  Outcome outcome{tactic.name(), knobs};
  if (const Outcome* earlier = contest.earlier.Find(tactic.name(), knobs)) {
    outcome.failures = earlier->failures;
  }
  return outcome;
}

Outcome Candidate(const Tactic& tactic, const Knobs& knobs, const Contest& contest,
                  const Toolchain& toolchain) {
  Outcome outcome = Untried(tactic, knobs, contest);
  Try(outcome, [&] { outcome.revision = tactic.Revision(contest.task, knobs, toolchain.gpu()); });
  return outcome;
}

// A tactic that has none gives one rejected outcome, which says why.
std::vector<Outcome> CandidatesOf(const Tactic& tactic, const Contest& contest,
                                  Toolchain& toolchain) {
  Outcome absent = Untried(tactic, {}, contest);
  std::vector<Knobs> proposed;
  Try(absent, [&] {
    proposed = tactic.Candidates(contest.task, toolchain);
    if (proposed.empty()) throw Unsupported("it has no candidate for this layer");
    if (contest.tactics.size() > 1 && tactic.RarelyWins(contest.task, toolchain.gpu())) {
      proposed.resize(1);
    }
  });
  if (!absent.usable()) return {absent};
  std::vector<Outcome> candidates;
  for (const Knobs& knobs : proposed) {
    candidates.push_back(Candidate(tactic, knobs, contest, toolchain));
  }
  return candidates;
}

bool StillHolds(const Outcome& earlier, const Choice& choice, const std::string& revision) {
  if (!earlier.revision.empty()) return earlier.revision == revision && !earlier.due();
  // The first release saved no revisions. Its order of each tactic's knobs is trusted, and the
  // best of each tactic meet again.
  if (earlier.usable()) return &earlier != choice.BestOf(earlier.tactic);
  return earlier.wrong();
}

Lineup FavouriteAlone(const Contest& contest, const Toolchain& toolchain) {
  const Outcome& favourite = contest.earlier.best();
  const Tactic& tactic = FindTactic(favourite.tactic);
  Lineup lineup;
  lineup.entrants.push_back({&tactic, Candidate(tactic, favourite.knobs, contest, toolchain)});
  // It may have won only because a rival failed, so that rival's retry is inherited too.
  for (const Outcome& rival : contest.earlier.outcomes) {
    if (rival.failures > 0) lineup.standing.push_back(rival);
  }
  return lineup;
}

}  // namespace

Lineup LineUp(const Contest& contest, Toolchain& toolchain) {
  if (contest.favourite_only) return FavouriteAlone(contest, toolchain);
  Lineup lineup;
  Choice standing;
  for (const Tactic* tactic : contest.tactics) {
    for (Outcome& candidate : CandidatesOf(*tactic, contest, toolchain)) {
      const Outcome* earlier = contest.earlier.Find(candidate.tactic, candidate.knobs);
      if (!candidate.usable()) {
        standing.outcomes.push_back(std::move(candidate));
      } else if (earlier && StillHolds(*earlier, contest.earlier, candidate.revision)) {
        standing.outcomes.emplace_back(*earlier).revision = candidate.revision;
      } else {
        lineup.entrants.push_back({tactic, std::move(candidate)});
      }
    }
  }
  standing.Sort();
  // Times from different days need not agree with the last race, so its winner keeps the lead.
  auto& outcomes = standing.outcomes;
  std::stable_partition(outcomes.begin(), outcomes.end(), [&](const Outcome& outcome) {
    return outcome.usable() &&
           contest.earlier.Find(outcome.tactic, outcome.knobs) == &contest.earlier.best();
  });
  if (standing.usable()) {
    const Outcome holder = standing.best();
    const bool won = contest.earlier.Find(holder.tactic, holder.knobs) == &contest.earlier.best();
    if (!won || !lineup.entrants.empty()) {
      lineup.entrants.insert(lineup.entrants.begin(), {&FindTactic(holder.tactic), holder});
      outcomes.erase(outcomes.begin());
    }
  }
  lineup.standing = std::move(outcomes);
  return lineup;
}

}  // namespace ci8
