#include "tuner/tuner.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "support/error.h"
#include "support/parallel.h"
#include "tuner/contest.h"
#include "tuner/saved_choices.h"

namespace ci8 {
namespace {

class Tuner {
 public:
  Tuner(const Region& region, int batch, Toolchain& toolchain, CUdeviceptr constants,
        const Settings& settings, bool trust_cache)
      : region_(region),
        batch_(batch),
        toolchain_(toolchain),
        constants_(constants),
        settings_(settings),
        trust_cache_(trust_cache) {}

  std::vector<Stage> Schedule() {
    std::vector<Contest> contests = AllowedContests();
    Decide(contests);
    std::vector<Contest> fallbacks = FallbackContests(contests);
    Decide(fallbacks);
    contests.insert(contests.end(), fallbacks.begin(), fallbacks.end());
    std::vector<Stage> stages = CheapestCover(contests, fallbacks.size());
    ParallelFor(stages.size(), [&](int64_t index) {
      const cuda::Device::Scope scope(toolchain_.device());
      const Outcome& best = stages[index].choice.best();
      stages[index].runner =
          FindTactic(best.tactic).Build(stages[index].task, best.knobs, toolchain_);
    });
    return stages;
  }

  bool used_cache() const { return used_cache_; }

 private:
  bool Allows(const Tactic& tactic) const {
    const auto& allowed = settings_.tactics;
    return allowed.empty() || std::count(allowed.begin(), allowed.end(), tactic.name());
  }

  // One for each span that some allowed tactic takes.
  std::vector<Contest> AllowedContests() const {
    std::vector<Contest> contests;
    for (int first = 0; first < static_cast<int>(region_.layers.size()); ++first) {
      std::map<int, std::vector<const Tactic*>> by_count;
      for (const Tactic* tactic : AllTactics()) {
        const int count = Allows(*tactic) ? tactic->Takes(region_, first, toolchain_.gpu()) : 0;
        if (count > 0) by_count[count].push_back(tactic);
      }
      for (auto& [count, tactics] : by_count) {
        contests.push_back({{&region_, {first, count}, batch_}, std::move(tactics)});
      }
    }
    return contests;
  }

  // A layer that no allowed tactic runs by itself is open to the others.
  std::vector<Contest> FallbackContests(const std::vector<Contest>& decided) const {
    std::vector<bool> served(region_.layers.size());
    for (const Contest& contest : decided) {
      if (contest.task.span.count == 1 && ChoiceOf(contest).usable())
        served[contest.task.span.first] = true;
    }
    std::vector<Contest> contests;
    for (int first = 0; first < static_cast<int>(served.size()); ++first) {
      if (served[first]) continue;
      Contest contest{{&region_, {first, 1}, batch_}, {}};
      for (const Tactic* tactic : AllTactics()) {
        if (!Allows(*tactic) && tactic->Takes(region_, first, toolchain_.gpu()) == 1) {
          contest.tactics.push_back(tactic);
        }
      }
      if (!contest.tactics.empty()) contests.push_back(std::move(contest));
    }
    return contests;
  }

  std::string KeyOf(const Contest& contest, const std::string& batch) const {
    std::string key =
        Concat("choice ", environment_, "\nbatch ", batch, "\n", contest.task.Signature(), "\n");
    for (const std::string& name : settings_.tactics) key += name + " ";
    const bool reads_float32 = contest.task.input().dtype == DType::kFloat32;
    if (settings_.tf32 && reads_float32) key += "tf32 ";
    return Allows(*contest.tactics[0]) ? key : key + "fallback";
  }

  std::string KeyOf(const Contest& contest) const { return KeyOf(contest, Concat(batch_)); }

  // Shared by the batch sizes that round up to the same power of two.
  std::string NearbyKeyOf(const Contest& contest) const {
    int64_t bound = 1;
    while (bound < batch_) bound *= 2;
    return KeyOf(contest, Concat("up to ", bound));
  }

  const Choice& ChoiceOf(const Contest& contest) const { return choices_.at(KeyOf(contest)); }

  std::optional<SavedChoice> Recall(const std::string& key) {
    auto saved = trust_cache_ ? RecallChoice(toolchain_.cache(), key) : std::nullopt;
    used_cache_ |= saved.has_value();
    return saved;
  }

  bool FusesPinnedLayers(const Contest& fusion, const std::vector<Contest>& contests) const {
    const Span span = fusion.task.span;
    auto is_pinned_part = [&](const Contest& part) {
      const auto [first, count] = part.task.span;
      return count == 1 && first >= span.first && first < span.end() && pinned_.count(KeyOf(part));
    };
    return span.count > 1 && fusion.earlier.outcomes.empty() &&
           std::count_if(contests.begin(), contests.end(), is_pinned_part) == span.count;
  }

  // A winner at a nearby batch size is checked at this one, and has no rivals unless it fails.
  void Decide(const std::vector<Contest>& contests) {
    using State = SavedChoice::State;
    std::vector<Contest> open;
    for (const Contest& contest : contests) {
      const auto [entry, is_new] = choices_.try_emplace(KeyOf(contest));
      if (!is_new) continue;
      const auto saved = Recall(entry->first);
      if (saved && saved->state == State::kPinned) pinned_.insert(entry->first);
      if (saved && (saved->state == State::kFinal || saved->state == State::kPinned)) {
        entry->second = saved->choice;
        continue;
      }
      open.push_back({contest.task, contest.tactics, saved ? saved->choice : Choice{}});
      if (open.back().earlier.outcomes.size() > 1) continue;  // it has had a race of its own
      const auto nearby = Recall(NearbyKeyOf(contest));
      if (nearby && nearby->state != State::kOutdated && nearby->choice.usable()) {
        open.back() = {contest.task, contest.tactics, nearby->choice, true};
      }
    }
    // A fusion that a pinned cache's runtime did not have would spoil its warm start.
    const auto skipped = std::stable_partition(
        open.begin(), open.end(),
        [&](const Contest& contest) { return !FusesPinnedLayers(contest, contests); });
    std::for_each(skipped, open.end(), [&](const Contest& contest) {
      SaveAsSkipped(toolchain_.cache(), KeyOf(contest));
    });
    open.erase(skipped, open.end());
    while (!open.empty()) open = Hold(open);
  }

  // Returns the contests in which candidates stood aside for entrants that then failed.
  std::vector<Contest> Hold(const std::vector<Contest>& open) {
    const std::vector<Choice> decided = HoldContests(open, toolchain_, constants_, settings_);
    std::vector<Contest> again;
    for (size_t i = 0; i < open.size(); ++i) {
      if (open[i].earlier.usable() && !decided[i].usable()) {
        again.push_back({open[i].task, open[i].tactics, decided[i]});
        continue;
      }
      choices_[KeyOf(open[i])] = decided[i];
      SaveChoice(toolchain_.cache(), KeyOf(open[i]), decided[i]);
      if (!open[i].favourite_only) SaveChoice(toolchain_.cache(), NearbyKeyOf(open[i]), decided[i]);
    }
    toolchain_.cache().Trim();
    return again;
  }

  // The last `fallbacks` contests are used only where the allowed tactics leave a gap.
  std::vector<Stage> CheapestCover(const std::vector<Contest>& contests, size_t fallbacks) const {
    constexpr double kFallbackPenalty = 1e9;
    const int layers = region_.layers.size();
    std::vector<std::vector<size_t>> starting_at(layers);
    for (size_t i = 0; i < contests.size(); ++i)
      starting_at[contests[i].task.span.first].push_back(i);

    std::vector<double> remaining(layers + 1, INFINITY);
    std::vector<const Contest*> taken(layers);
    remaining[layers] = 0;
    for (int first = layers - 1; first >= 0; --first) {
      for (size_t i : starting_at[first]) {
        const Choice& choice = ChoiceOf(contests[i]);
        if (!choice.usable()) continue;
        const double time = choice.best().microseconds + remaining[contests[i].task.span.end()] +
                            (i + fallbacks >= contests.size() ? kFallbackPenalty : 0);
        if (time < remaining[first]) remaining[first] = time, taken[first] = &contests[i];
      }
      if (!taken[first]) throw std::runtime_error(Explain(first, contests, starting_at[first]));
    }
    std::vector<Stage> stages;
    for (int first = 0; first < layers; first = taken[first]->task.span.end()) {
      stages.push_back({taken[first]->task, ChoiceOf(*taken[first]), nullptr});
    }
    return stages;
  }

  std::string Explain(int layer, const std::vector<Contest>& contests,
                      const std::vector<size_t>& tried) const {
    std::map<std::string, std::string> reasons;
    for (size_t i : tried) {
      for (const Outcome& outcome : ChoiceOf(contests[i]).outcomes) {
        reasons.emplace(outcome.tactic, outcome.rejection);
      }
    }
    std::string message = Concat("no tactic can run layer '", region_.layers[layer].name, "'");
    for (const auto& [tactic, reason] : reasons) message += Concat("\n  ", tactic, ": ", reason);
    return message;
  }

  const Region& region_;
  const int batch_;
  Toolchain& toolchain_;
  const CUdeviceptr constants_;
  const Settings& settings_;
  const bool trust_cache_;
  const std::string environment_ = toolchain_.Environment();
  std::map<std::string, Choice> choices_;
  std::set<std::string> pinned_;  // their keys
  bool used_cache_ = false;
};

}  // namespace

std::vector<Stage> Tune(const Region& region, int batch, Toolchain& toolchain,
                        CUdeviceptr constants, const Settings& settings) {
  Tuner tuner(region, batch, toolchain, constants, settings, true);
  try {
    return tuner.Schedule();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::runtime_error&) {
    if (!tuner.used_cache()) throw;
  } catch (const std::out_of_range&) {
    if (!tuner.used_cache()) throw;
  }
  // A saved choice no longer builds, or names a tactic or knob that this release lacks.
  return Tuner(region, batch, toolchain, constants, settings, false).Schedule();
}

}  // namespace ci8
