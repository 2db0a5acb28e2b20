// Who runs in a contest.
#pragma once

#include <memory>
#include <vector>

#include "support/error.h"
#include "tuner/contest.h"
#include "tuner/trial.h"

namespace ci8 {

struct Entrant {
  const Tactic* tactic;
  Outcome outcome;
  std::unique_ptr<Runner> runner = nullptr;
};

struct Lineup {
  std::vector<Entrant> entrants;  // none if the earlier choice has met every candidate
  std::vector<Outcome> standing;  // outcomes that need no race, the best first
};

// The candidates that the contest's earlier choice has not met in their present revision, and the
// best that it has met, so that all are timed under the same conditions.
Lineup LineUp(const Contest& contest, Toolchain& toolchain);

// Runs `attempt`, and records why it failed if it did.
template <class Attempt>
void Try(Outcome& outcome, Attempt attempt) {
  try {
    attempt();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Unsupported& error) {
    outcome.Settle(Concat("not supported: ", error.what()));
  } catch (const WrongOutput& error) {
    // Never tried again: one that is wrong only at times would pass in the end.
    outcome.Settle(Concat(Outcome::kWrongOutput, ": ", error.what()));
  } catch (const NoRoomForWorkspace& error) {
    outcome.RejectForNow(Concat("not supported: ", error.what()), /*soon=*/true);
  } catch (const std::runtime_error& error) {
    outcome.RejectForNow(Concat("failed: ", error.what()));
  }
}

}  // namespace ci8
