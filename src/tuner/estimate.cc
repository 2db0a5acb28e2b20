#include "tuner/estimate.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "tactics/common/any_size.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

// Those made for a kind of layer come before the general ones. Any that is not named follows.
constexpr const char* kLikeliestFirst[] = {"few_outputs",
                                           "few_inputs",
                                           "stem",
                                           "depthwise_mma",
                                           "depthwise_staged",
                                           "depthwise",
                                           "split_k",
                                           "wgmma",
                                           "persistent",
                                           "dp4a",
                                           "mma",
                                           "fma_staged",
                                           "cudnn",
                                           "fma"};
constexpr double kWorthLoadingCudnn = 1e9;  // operations

// These win at some sizes and lose by far at others, which only timing can tell.
bool MustBeTimed(const std::string& tactic) {
  return tactic == "stack" || tactic == "shortcut" || tactic == "excite" || tactic == "expand";
}

// Whether the task is of the size that the tactic is for.
bool Suits(const std::string& tactic, const Task& task, const cuda::Gpu& gpu) {
  if (tactic == "split_k") return 2 * Tiles(task, 64, 64) <= gpu.multiprocessors;
  if (tactic == "persistent") return !FindTactic(tactic).RarelyWins(task, gpu);
  if (tactic == "chain") return task.output_rows() >= 64 * 8 * gpu.multiprocessors;
  if (tactic == "cudnn") {
    return IsFloat(task.input().dtype) && task.input().channels > 8 &&
           task.Operations() >= kWorthLoadingCudnn;
  }
  return true;
}

// Lower is better.
int Rank(const Tactic& tactic, const Task& task, const cuda::Gpu& gpu) {
  constexpr int kNamed = std::size(kLikeliestFirst);
  const std::string name = tactic.name();
  if (!Suits(name, task, gpu)) return kNamed + 2;
  if (&tactic == &BaselineTactic(task.layer())) return kNamed + 1;
  return std::find(kLikeliestFirst, kLikeliestFirst + kNamed, name) - kLikeliestFirst;
}

std::optional<Knobs> FirstCandidate(const Tactic& tactic, const Task& task, const cuda::Gpu& gpu) {
  const auto* own = dynamic_cast<const KernelTactic*>(&tactic);
  if (!own) return Knobs{};
  const std::vector<Knobs> proposed = own->Propose(task, gpu);
  return proposed.empty() ? std::nullopt : std::optional(proposed[0]);
}

}  // namespace

std::vector<Option> Estimate(const Region& region, int batch, const cuda::Gpu& gpu,
                             const Settings& settings, const TacticFilter& works) {
  std::vector<Option> options;
  for (int first = 0; first < static_cast<int>(region.layers.size()); ++first) {
    // By the count of layers, whether the user left it out, and rank.
    std::multimap<std::tuple<int, bool, int>, const Tactic*> ranked;
    for (const Tactic* tactic : AllTactics()) {
      if (MustBeTimed(tactic->name()) && settings.tactics.empty()) continue;
      const Task task{&region, {first, tactic->Takes(region, first, gpu)}, batch};
      const bool left_out = !settings.Allows(tactic->name());
      if (task.span.count == 0 || (left_out && task.span.count > 1)) continue;
      if (works(task, tactic->name()))
        ranked.insert({{task.span.count, left_out, Rank(*tactic, task, gpu)}, tactic});
    }
    int served = 0;
    for (const auto& [place, tactic] : ranked) {
      const auto [count, left_out, rank] = place;
      const Task task{&region, {first, count}, batch};
      const auto knobs = count == served ? std::nullopt : FirstCandidate(*tactic, task, gpu);
      if (!knobs) continue;
      served = count;
      // The fewest kernels win, but for a fusion of the wrong size.
      const int weight = left_out ? 100 : count > 1 && !Suits(tactic->name(), task, gpu) ? 10 : 1;
      options.push_back({{task, {{{tactic->name(), *knobs}}}, false}, weight * kEstimateCost});
    }
  }
  return options;
}

std::vector<Option> EstimateForAnySize(const Region& region, int batch, const cuda::Gpu& gpu,
                                       const Settings& settings, const TacticFilter& works) {
  auto is_worth_it = [&](const Task& task, const std::string& name) {
    const Tactic &tactic = FindTactic(name), &plain = BaselineTactic(task.layer());
    return works(task, name) && (name == "cudnn" || ServesAnySize(tactic, task) ||
                                 !ServesAnySize(plain, {task.region, {task.span.first, 1}, batch}));
  };
  std::vector<Option> options = Estimate(*region.any_size, batch, gpu, settings, is_worth_it);
  for (auto& [pick, cost] : options) {
    Outcome& outcome = pick.choice.outcomes[0];
    if (ServesAnySize(FindTactic(outcome.tactic), pick.task)) outcome.knobs[kAnySize] = 1;
    pick.task.region = &region;
  }
  return options;
}

bool NeedsCudnn(const Pick& pick, const cuda::Gpu& gpu, const Settings& settings) {
  const Task& task = pick.task;
  const std::string& tactic = pick.choice.best().tactic;
  const bool is_slow = (tactic == "fma" || tactic == "direct") && Suits("cudnn", task, gpu);
  return (is_slow || !settings.Allows(tactic)) && settings.Allows("cudnn") &&
         FindTactic("cudnn").Takes(*task.region, task.span.first, gpu);
}

}  // namespace ci8
