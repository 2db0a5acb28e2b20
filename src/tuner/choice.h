// What tuning found for a task.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tactics/common/tactic.h"

namespace ci8 {

struct Outcome {
  static constexpr char kWrongOutput[] = "failed: wrong output";

  std::string tactic;
  Knobs knobs;
  double microseconds = 0;
  std::string rejection = {};  // why it cannot be used; empty if it can
  std::string revision = {};   // Tactic::Revision; empty in what the first release saved
  // For a rejection that may pass: how often in a row it has come, and the Unix time of the next
  // attempt. Both are 0 for any other outcome.
  int failures = 0;
  int64_t retry_at = 0;
  bool differs = false;  // its output was close enough to the baseline's, but not the same bits

  bool usable() const { return rejection.empty(); }
  bool wrong() const { return rejection.rfind(kWrongOutput, 0) == 0; }
  bool uses_cudnn() const { return tactic == "cudnn"; }
  bool due() const;
  // It is tried again after an hour, or `soon`: at the next start. The wait doubles with each
  // failure, so that a candidate that always fails slows few starts.
  void RejectForNow(std::string why, bool soon = false);
  void Settle(std::string lasting_rejection = "");
};

// Every candidate that was tried: the usable ones first, led by the winner.
struct Choice {
  std::vector<Outcome> outcomes;

  bool usable() const { return !outcomes.empty() && outcomes[0].usable(); }
  const Outcome& best() const { return outcomes[0]; }
  bool has_retry_due() const;
  // Null if there is none.
  const Outcome* Find(const std::string& tactic, const Knobs& knobs) const;
  const Outcome* BestOf(const std::string& tactic) const;
  void Sort();

  std::string ToJson() const;
  static std::optional<Choice> FromJson(const std::string& text);
};

}  // namespace ci8
