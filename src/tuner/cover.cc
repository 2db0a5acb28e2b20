#include "tuner/cover.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace ci8 {
namespace {

// The result of such a sum depends on its order, which tile sizes decide.
bool MaySumFloats(const Region& region, const Layer& layer) {
  switch (TraitsOf(layer.op).family) {
    case LayerTraits::kConvolution:
    case LayerTraits::kPooling:
      return layer.op != Layer::Op::kMaxPool && IsFloat(region.tensors[layer.input].dtype);
    case LayerTraits::kPerElement:
    case LayerTraits::kCopy:
    case LayerTraits::kSelection:
      return false;
    case LayerTraits::kSoftmax:
    case LayerTraits::kReduction:
    case LayerTraits::kNorm:
    case LayerTraits::kProduct:
    case LayerTraits::kAttention:
      break;
  }
  return true;
}

bool Overlap(const Span& a, const Span& b) { return a.first < b.end() && b.first < a.end(); }

bool WasFoundWrong(const Pick& running, const std::vector<Option>& options) {
  const Outcome& used = running.choice.best();
  return std::any_of(options.begin(), options.end(), [&](const Option& option) {
    const Outcome* tried = option.pick.choice.Find(used.tactic, used.knobs);
    return option.pick.task.span.first == running.task.span.first && tried && tried->wrong();
  });
}

// Puts the best exact outcome first, if there is one.
bool LeadWithExact(Option& option) {
  std::vector<Outcome>& outcomes = option.pick.choice.outcomes;
  const auto exact = std::find_if(outcomes.begin(), outcomes.end(), [&](const Outcome& outcome) {
    return outcome.usable() && IsExact(option.pick.task, outcome);
  });
  if (exact == outcomes.end()) return false;
  option.cost += exact->microseconds - outcomes[0].microseconds;
  std::rotate(outcomes.begin(), exact, exact + 1);
  return true;
}

}  // namespace

std::vector<Pick> CheapestCover(const Region& region, const std::vector<Option>& options) {
  const int layers = region.layers.size();
  std::vector<std::vector<const Option*>> starting_at(layers);
  for (const Option& option : options) starting_at[option.pick.task.span.first].push_back(&option);

  std::vector<double> remaining(layers + 1, INFINITY);
  std::vector<const Pick*> taken(layers);
  remaining[layers] = 0;
  for (int first = layers - 1; first >= 0; --first) {
    for (const Option* option : starting_at[first]) {
      const double cost = option->cost + remaining[option->pick.task.span.end()];
      if (cost < remaining[first]) remaining[first] = cost, taken[first] = &option->pick;
    }
  }
  std::vector<Pick> picks;
  for (int first = 0; first < layers && taken[first]; first = taken[first]->task.span.end()) {
    picks.push_back(*taken[first]);
  }
  return picks;
}

// Our kernels sum integers exactly and share their epilogues' code. The trial's data could not
// prove that of a kernel, but it can disprove it.
bool IsExact(const Task& task, const Outcome& outcome) {
  for (int i = 0; i < task.span.count; ++i) {
    if (MaySumFloats(*task.region, task.layer(i))) return false;
  }
  return !outcome.uses_cudnn() && !outcome.differs;
}

std::vector<Option> WithSameBits(std::vector<Option> options, const std::vector<Pick>& running) {
  constexpr double kLastResort = 1e12;
  std::vector<Option> stay;
  std::vector<Span> held, wrong;
  for (const Pick& pick : running) {
    if (WasFoundWrong(pick, options)) {
      std::fprintf(stderr, "tvm_cudnn_int8: tactic '%s' was wrong on layer '%s', and is replaced\n",
                   pick.choice.best().tactic.c_str(), pick.task.layer().name.c_str());
      wrong.push_back(pick.task.span);
      continue;
    }
    if (!IsExact(pick.task, pick.choice.best())) held.push_back(pick.task.span);
    stay.push_back({pick, kLastResort});
  }
  for (Option& option : options) {
    auto meets = [&](const std::vector<Span>& spans) {
      return std::any_of(spans.begin(), spans.end(),
                         [&](const Span& span) { return Overlap(span, option.pick.task.span); });
    };
    if (!meets(held) && (meets(wrong) || LeadWithExact(option))) stay.push_back(std::move(option));
  }
  return stay;
}

bool SameKernels(const std::vector<Pick>& first, const std::vector<Pick>& second) {
  auto same = [](const Pick& a, const Pick& b) {
    return a.task.span.count == b.task.span.count &&
           a.choice.best().tactic == b.choice.best().tactic &&
           a.choice.best().knobs == b.choice.best().knobs;
  };
  return std::equal(first.begin(), first.end(), second.begin(), second.end(), same);
}

}  // namespace ci8
