#include "tuner/saved_choices.h"

#include "jit/revision.h"
#include "support/error.h"

namespace ci8 {
namespace {

std::string OwnKey(const std::string& key) { return Concat(key, "\nrevision ", RuntimeRevision()); }

}  // namespace

std::optional<SavedChoice> RecallChoice(const DiskCache& cache, const std::string& key) {
  using State = SavedChoice::State;
  const std::string own_key = OwnKey(key);
  for (const bool own : {true, false}) {
    const std::string& place = own ? own_key : key;
    const auto text = cache.Get(place);
    const auto choice = text ? Choice::FromJson(*text) : std::nullopt;
    if (!choice) continue;
    const State as_it_is = own ? State::kFinal : State::kPinned;
    if (cache.Adopt(place)) {
      // It serves this runtime as it is. To the next one, it is an entry like any other.
      own ? cache.Adopt(key) : cache.Put(own_key, *text);
      return SavedChoice{*choice, as_it_is};
    }
    if (own && !choice->has_retry_due()) return SavedChoice{*choice, State::kFinal};
    // A race whose outcome cannot be saved would be held again at every start.
    if (!cache.Put(place, *text)) return SavedChoice{*choice, as_it_is};
    return SavedChoice{*choice, own ? State::kRetryDue : State::kOutdated};
  }
  return std::nullopt;
}

void SaveChoice(const DiskCache& cache, const std::string& key, const Choice& choice) {
  const std::string text = choice.ToJson();
  cache.Put(OwnKey(key), text);
  cache.Put(key, text);
}

void SaveAsSkipped(const DiskCache& cache, const std::string& key) {
  cache.Put(OwnKey(key), Choice{}.ToJson());
}

}  // namespace ci8
