#include "tuner/saved_picks.h"

#include <nlohmann/json.hpp>

#include "support/checksum.h"
#include "tactics/common/any_size.h"

namespace ci8 {

std::string Fingerprint(const Region& region) {
  std::string text = region.name;
  for (int i = 0; i < static_cast<int>(region.layers.size()); ++i)
    text += "\n" + Task{&region, {i, 1}, 1}.Signature();
  return Digest(text);
}

std::string WritePicks(const std::vector<Pick>& picks) {
  auto list = nlohmann::json::array();
  for (const Pick& pick : picks) {
    const Outcome& best = pick.choice.best();
    list.push_back({pick.task.span.first, pick.task.span.count, best.tactic, best.knobs,
                    best.microseconds, best.differs});
  }
  return list.dump();
}

std::vector<Pick> ReadPicks(const std::string& text, const Region& region, int batch,
                            const cuda::Gpu& gpu) {
  std::vector<Pick> picks;
  for (const nlohmann::json& saved : nlohmann::json::parse(text)) {
    const Span span{saved.at(0), saved.at(1)};
    Outcome outcome{saved.at(2), saved.at(3), saved.at(4)};
    outcome.differs = saved.at(5);
    if (span.first < 0 || span.count < 1 || span.first >= static_cast<int>(region.layers.size()))
      continue;
    const Region* seen = outcome.knobs.count(kAnySize) ? region.any_size.get() : &region;
    for (const Tactic* tactic : AllTactics()) {
      if (seen && tactic->name() == outcome.tactic &&
          tactic->Takes(*seen, span.first, gpu) == span.count)
        picks.push_back({{&region, span, batch}, {{outcome}}, false});
    }
  }
  return picks;
}

}  // namespace ci8
