#include "tuner/choice.h"

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>

namespace ci8 {
namespace {

constexpr int64_t kHour = 3600;
constexpr int kMostDoublings = 9;  // three weeks

}  // namespace

// Older runtimes share the cache, and read the first four fields.
void to_json(nlohmann::json& json, const Outcome& outcome) {
  json = {{"tactic", outcome.tactic},
          {"knobs", outcome.knobs},
          {"microseconds", outcome.microseconds},
          {"rejection", outcome.rejection}};
  if (!outcome.revision.empty()) json["revision"] = outcome.revision;
  if (outcome.differs) json["differs"] = true;
  if (outcome.failures) json["failures"] = outcome.failures, json["retry_at"] = outcome.retry_at;
}

void from_json(const nlohmann::json& json, Outcome& outcome) {
  outcome = {json.at("tactic"),
             json.at("knobs"),
             json.at("microseconds"),
             json.at("rejection"),
             json.value("revision", ""),
             json.value("failures", 0),
             json.value("retry_at", int64_t{0}),
             json.value("differs", false)};
}

bool Outcome::due() const { return failures > 0 && retry_at <= std::time(nullptr); }

void Outcome::RejectForNow(std::string why, bool soon) {
  rejection = std::move(why);
  retry_at = std::time(nullptr) +
             (soon && !failures ? 0 : kHour << std::clamp(failures, 0, kMostDoublings));
  ++failures;
}

void Outcome::Settle(std::string lasting_rejection) {
  rejection = std::move(lasting_rejection);
  failures = retry_at = 0;
}

bool Choice::has_retry_due() const {
  return std::any_of(outcomes.begin(), outcomes.end(), std::mem_fn(&Outcome::due));
}

const Outcome* Choice::Find(const std::string& tactic, const Knobs& knobs) const {
  for (const Outcome& outcome : outcomes) {
    if (outcome.tactic == tactic && outcome.knobs == knobs) return &outcome;
  }
  return nullptr;
}

const Outcome* Choice::BestOf(const std::string& tactic) const {
  for (const Outcome& outcome : outcomes) {
    if (outcome.tactic == tactic && outcome.usable()) return &outcome;
  }
  return nullptr;
}

void Choice::Sort() {
  std::stable_sort(outcomes.begin(), outcomes.end(), [](const Outcome& a, const Outcome& b) {
    return std::pair(!a.usable(), a.microseconds) < std::pair(!b.usable(), b.microseconds);
  });
}

std::string Choice::ToJson() const {
  return nlohmann::json(outcomes).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::optional<Choice> Choice::FromJson(const std::string& text) {
  try {
    const Choice choice{nlohmann::json::parse(text).get<std::vector<Outcome>>()};
    if (choice.usable() && !(choice.best().microseconds > 0)) return std::nullopt;
    return choice;
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace ci8
