#include "tuner/tuner.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "support/checksum.h"
#include "support/error.h"
#include "tuner/contest.h"
#include "tuner/rehearsal.h"
#include "tuner/saved_choices.h"

namespace ci8 {
namespace {

// In the background, each few choices are saved as they are made, in case the process ends.
constexpr size_t kContestsInBackground = 3;

// The keys of new choices. It outlives a tuner, since waiting stops the one in the background.
class KeySet {
 public:
  void Add(const std::string& key) {
    std::lock_guard lock(mutex_);
    digests_.insert(Digest(key));
  }
  bool Take(const std::string& key) {
    std::lock_guard lock(mutex_);
    return digests_.erase(Digest(key));
  }

 private:
  std::mutex mutex_;
  std::set<std::string> digests_;
};

KeySet& Unrehearsed() {
  static auto* keys = new KeySet;
  return *keys;
}

class Tuner {
 public:
  Tuner(const Assignment& assignment, bool trust_cache)
      : assignment_(assignment),
        region_(assignment.region),
        batch_(assignment.batch),
        toolchain_(assignment.toolchain),
        settings_(assignment.settings),
        trust_cache_(trust_cache) {}

  Stages Schedule(const std::vector<Pick>* running) {
    std::vector<Contest> contests = AllowedContests();
    Decide(Recall(contests));
    const std::vector<Contest> fallbacks = FallbackContests(contests);
    Decide(Recall(fallbacks));
    Reorder(contests, CheapestCover(region_, OptionsOf(contests, fallbacks)));
    const std::vector<Option> options = OptionsOf(contests, fallbacks);
    const std::vector<Pick> fastest = CheapestCover(region_, options);
    contests.insert(contests.end(), fallbacks.begin(), fallbacks.end());
    if (fastest.empty()) throw std::runtime_error(Explain(contests));
    if (!running) return {BuildStages(assignment_, fastest), true};
    const std::vector<Pick> alike = CheapestCover(region_, WithSameBits(options, *running));
    if (alike.empty()) throw std::runtime_error(Explain(contests));
    const bool tuned = SameKernels(alike, fastest);
    return {BuildStages(assignment_, tuned ? fastest : alike), tuned};
  }

  Known WithoutRaces() {
    const std::vector<Contest> contests = AllowedContests();
    std::vector<Contest> open = Recall(contests), fallbacks;
    if (open.empty()) open = Recall(fallbacks = FallbackContests(contests));
    bool all_timed = true;
    for (const Contest& contest : open) {
      choices_[KeyOf(contest)] = contest.earlier;
      all_timed &= contest.earlier.usable();
      if (!contest.earlier.usable()) continue;
      // A cuDNN engine makes other code for each batch size.
      if (!contest.favourite_only || contest.earlier.best().uses_cudnn())
        unchecked_.insert(KeyOf(contest));
    }
    return {OptionsOf(contests, fallbacks), all_timed, open.empty()};
  }

  bool used_cache() const { return used_cache_; }

 private:
  bool Allows(const Tactic& tactic) const { return settings_.Allows(tactic.name()); }

  static bool IsCudnn(const Tactic* tactic) { return tactic == &FindTactic("cudnn"); }

  // cuDNN has never beaten our kernels on Hopper's bytes, and it is slow to load.
  bool Competes(const Tactic& tactic, int first) const {
    const bool hopeless = IsCudnn(&tactic) && toolchain_.gpu().has_wgmma() &&
                          !IsFloat(region_.tensors[region_.layers[first].input].dtype);
    return settings_.tactics.empty() ? !hopeless : Allows(tactic);
  }

  // One for each span that some allowed tactic takes.
  std::vector<Contest> AllowedContests() const {
    std::vector<Contest> contests;
    for (int first = 0; first < static_cast<int>(region_.layers.size()); ++first) {
      std::map<int, std::vector<const Tactic*>> by_count;
      for (const Tactic* tactic : AllTactics()) {
        const int count =
            Competes(*tactic, first) ? tactic->Takes(region_, first, toolchain_.gpu()) : 0;
        if (count > 0) by_count[count].push_back(tactic);
      }
      for (auto& [count, tactics] : by_count) {
        contests.push_back({{&region_, {first, count}, batch_}, std::move(tactics)});
      }
    }
    return contests;
  }

  // By layer.
  std::vector<bool> ServedAlone(const std::vector<Contest>& decided) const {
    std::vector<bool> served(region_.layers.size());
    for (const Contest& contest : decided) {
      if (contest.task.span.count == 1 && ChoiceOf(contest).usable())
        served[contest.task.span.first] = true;
    }
    return served;
  }

  // A layer that no allowed tactic runs by itself is open to the others.
  std::vector<Contest> FallbackContests(const std::vector<Contest>& decided) const {
    const std::vector<bool> served = ServedAlone(decided);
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

  // All of a key but the GPU and cuDNN.
  std::string SubjectOf(const Contest& contest, const std::string& batch) const {
    std::string key = Concat("\nbatch ", batch, "\n", contest.task.Signature(), "\n");
    for (const std::string& name : settings_.tactics) key += name + " ";
    const bool reads_float32 = contest.task.input().dtype == DType::kFloat32;
    if (settings_.tf32 && reads_float32) key += "tf32 ";
    return Allows(*contest.tactics[0]) ? key : key + "fallback";
  }

  // Asking cuDNN for its version loads it.
  std::string KeyOf(const Contest& contest, const std::string& batch) const {
    const bool has_cudnn = std::any_of(contest.tactics.begin(), contest.tactics.end(), IsCudnn);
    return "choice " + (has_cudnn ? toolchain_.Environment() : toolchain_.GpuName()) +
           SubjectOf(contest, batch);
  }

  std::string KeyOf(const Contest& contest) const { return KeyOf(contest, Concat(batch_)); }

  // Shared by the batch sizes that round up to the same power of two.
  std::string NearbyBatches() const {
    int64_t bound = 1;
    while (bound < batch_) bound *= 2;
    return Concat("up to ", bound);
  }

  const Choice& ChoiceOf(const Contest& contest) const { return choices_.at(KeyOf(contest)); }

  std::optional<SavedChoice> Recall(const Contest& contest, const std::string& batch) {
    if (!trust_cache_) return std::nullopt;
    const DiskCache& cache = toolchain_.cache();
    auto saved = RecallChoice(cache, KeyOf(contest, batch));
    // The first release named cuDNN's version in every key.
    if (!saved && cache.MayHoldOlderEntries())
      saved = RecallChoice(cache, "choice " + toolchain_.Environment() + SubjectOf(contest, batch));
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

  // Returns those that the cache leaves open. A winner at a nearby batch size is checked at this
  // one, and has no rivals unless it fails.
  std::vector<Contest> Recall(const std::vector<Contest>& contests) {
    using State = SavedChoice::State;
    std::vector<Contest> open;
    for (const Contest& contest : contests) {
      const auto [entry, is_new] = choices_.try_emplace(KeyOf(contest));
      if (!is_new) continue;
      const auto saved = Recall(contest, Concat(batch_));
      if (saved && saved->state == State::kPinned) pinned_.insert(entry->first);
      if (saved && (saved->state == State::kFinal || saved->state == State::kPinned)) {
        entry->second = saved->choice;
        continue;
      }
      open.push_back({contest.task, contest.tactics, saved ? saved->choice : Choice{}});
      if (open.back().earlier.outcomes.size() > 1) continue;  // it has had a race of its own
      const auto nearby = Recall(contest, NearbyBatches());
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
    return open;
  }

  void Decide(const std::vector<Contest>& open) {
    const size_t at_once = settings_.in_background() ? kContestsInBackground : open.size();
    for (size_t next = 0; next < open.size(); next += at_once) {
      std::vector<Contest> some(open.begin() + next,
                                open.begin() + std::min(next + at_once, open.size()));
      while (!some.empty()) some = Hold(some);
    }
    if (!open.empty()) toolchain_.cache().Trim();
  }

  // Returns the contests in which candidates stood aside for entrants that then failed.
  std::vector<Contest> Hold(const std::vector<Contest>& open) {
    const std::vector<Choice> decided = HoldContests(open, assignment_);
    std::vector<Contest> again;
    for (size_t i = 0; i < open.size(); ++i) {
      if (open[i].earlier.usable() && !decided[i].usable()) {
        again.push_back({open[i].task, open[i].tactics, decided[i]});
        continue;
      }
      Keep(open[i], decided[i]);
      if (open[i].earlier.outcomes.empty()) Unrehearsed().Add(KeyOf(open[i]));
    }
    return again;
  }

  void Keep(const Contest& contest, const Choice& choice) {
    choices_[KeyOf(contest)] = choice;
    SaveChoice(toolchain_.cache(), KeyOf(contest), choice);
    if (!contest.favourite_only)
      SaveChoice(toolchain_.cache(), KeyOf(contest, NearbyBatches()), choice);
  }

  // Only choices that are new, since another model may rely on one that the cache had.
  void Reorder(const std::vector<Contest>& contests, std::vector<Pick> picks) {
    auto contest_of = [&](size_t i) {
      return std::find_if(contests.begin(), contests.end(), [&](const Contest& contest) {
        return contest.task.span.first == picks[i].task.span.first &&
               contest.task.span.count == picks[i].task.span.count;
      });
    };
    std::map<std::string, Role> by_key;
    for (size_t i = 0; i < picks.size(); ++i) {
      const auto contest = contest_of(i);
      if (contest != contests.end()) by_key[KeyOf(*contest)].push_back(i);
    }
    std::vector<Role> roles;
    for (const auto& [key, role] : by_key)
      if (Unrehearsed().Take(key)) roles.push_back(role);
    try {
      for (const Role& role : Rehearse(assignment_, picks, roles))
        Keep(*contest_of(role[0]), picks[role[0]].choice);
    } catch (const OutOfMemory&) {
      // The order of the races stands.
    }
  }

  // `fallbacks` are used only where the allowed tactics leave a gap.
  std::vector<Option> OptionsOf(const std::vector<Contest>& allowed,
                                const std::vector<Contest>& fallbacks) const {
    constexpr double kFallbackPenalty = 1e9;
    std::vector<Option> options;
    for (const auto* contests : {&allowed, &fallbacks}) {
      for (const Contest& contest : *contests) {
        const std::string key = KeyOf(contest);
        const Choice& choice = choices_.at(key);
        if (!choice.usable()) continue;
        options.push_back(
            {{contest.task, choice, !unchecked_.count(key)},
             choice.best().microseconds + (contests == &fallbacks) * kFallbackPenalty});
      }
    }
    return options;
  }

  // Of the first layer that nothing runs by itself.
  std::string Explain(const std::vector<Contest>& contests) const {
    const std::vector<bool> served = ServedAlone(contests);
    const int layer = std::find(served.begin(), served.end() - 1, false) - served.begin();
    std::map<std::string, std::string> reasons;
    for (const Contest& contest : contests) {
      if (contest.task.span.first != layer) continue;
      for (const Outcome& outcome : ChoiceOf(contest).outcomes) {
        reasons.emplace(outcome.tactic, outcome.rejection);
      }
    }
    std::string message = Concat("no tactic can run layer '", region_.layers[layer].name, "'");
    for (const auto& [tactic, reason] : reasons) message += Concat("\n  ", tactic, ": ", reason);
    return message;
  }

  const Assignment& assignment_;
  const Region& region_;
  const int batch_;
  Toolchain& toolchain_;
  const Settings& settings_;
  const bool trust_cache_;
  std::map<std::string, Choice> choices_;
  std::set<std::string> pinned_, unchecked_;  // their keys
  bool used_cache_ = false;
};

}  // namespace

Stages Tune(const Assignment& assignment, const std::vector<Pick>* running) {
  Tuner tuner(assignment, true);
  try {
    return tuner.Schedule(running);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::runtime_error&) {
    if (!tuner.used_cache()) throw;
  } catch (const std::out_of_range&) {
    if (!tuner.used_cache()) throw;
  }
  // A saved choice no longer builds, or names a tactic or knob that this release lacks.
  return Tuner(assignment, false).Schedule(running);
}

Known RecallChoices(const Assignment& assignment) { return Tuner(assignment, true).WithoutRaces(); }

std::vector<Stage> BuildStages(const Assignment& assignment, std::vector<Pick> picks) {
  std::vector<Stage> stages;
  for (Pick& pick : picks) stages.push_back({std::move(pick), nullptr});
  std::vector<std::function<void()>> jobs;
  for (Stage& stage : stages) {
    jobs.push_back([&] {
      const Outcome& best = stage.choice.best();
      stage.runner = FindTactic(best.tactic).Build(stage.task, best.knobs, assignment.toolchain);
    });
  }
  assignment.InParallel(nullptr, jobs);
  return stages;
}

}  // namespace ci8
