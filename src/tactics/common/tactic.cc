#include "tactics/common/tactic.h"

#include "support/error.h"

namespace ci8 {

const Tactic& ChainTactic();
const Tactic& CudnnTactic();
const Tactic& DepthwiseTactic();
const Tactic& DepthwiseMmaTactic();
const Tactic& DepthwiseStagedTactic();
const Tactic& DirectTactic();
const Tactic& Dp4aTactic();
const Tactic& DualTactic();
const Tactic& ExciteTactic();
const Tactic& ExpandTactic();
const Tactic& FewInputsTactic();
const Tactic& FewOutputsTactic();
const Tactic& FmaTactic();
const Tactic& FmaStagedTactic();
const Tactic& MmaTactic();
const Tactic& PersistentTactic();
const Tactic& PointwiseTactic();
const Tactic& PoolTactic();
const Tactic& AttentionMmaTactic();
const Tactic& AttentionTactic();
const Tactic& NormalizeTactic();
const Tactic& ProductMmaTactic();
const Tactic& ProductTactic();
const Tactic& RearrangeTactic();
const Tactic& ReduceTactic();
const Tactic& SelectTactic();
const Tactic& ShortcutTactic();
const Tactic& SoftmaxTactic();
const Tactic& SplitKTactic();
const Tactic& StackTactic();
const Tactic& StationaryTactic();
const Tactic& StemTactic();
const Tactic& UpsampleTactic();
const Tactic& WgmmaTactic();

const std::vector<const Tactic*>& AllTactics() {
  static const auto* tactics = new std::vector<const Tactic*>{
      &CudnnTactic(),      &WgmmaTactic(),      &MmaTactic(),          &SplitKTactic(),
      &StemTactic(),       &DepthwiseTactic(),  &DepthwiseMmaTactic(), &DepthwiseStagedTactic(),
      &FewInputsTactic(),  &FewOutputsTactic(), &FmaTactic(),          &DirectTactic(),
      &PoolTactic(),       &SoftmaxTactic(),    &PointwiseTactic(),    &AttentionMmaTactic(),
      &ProductMmaTactic(), &AttentionTactic(),  &NormalizeTactic(),    &ProductTactic(),
      &RearrangeTactic(),  &ReduceTactic(),     &DualTactic(),         &ChainTactic(),
      &UpsampleTactic(),   &PersistentTactic(), &Dp4aTactic(),         &StackTactic(),
      &ShortcutTactic(),   &ExciteTactic(),     &ExpandTactic(),       &FmaStagedTactic(),
      &SelectTactic(),     &StationaryTactic()};
  return *tactics;
}

const Tactic& FindTactic(const std::string& name) {
  std::string known;
  for (const Tactic* tactic : AllTactics()) {
    if (name == tactic->name()) return *tactic;
    known += Concat(known.empty() ? "" : ", ", tactic->name());
  }
  throw UsageError(Concat("there is no tactic '", name, "'; the tactics are ", known));
}

const Tactic& BaselineTactic(const Layer& layer) {
  switch (TraitsOf(layer.op).family) {
    case LayerTraits::kConvolution:
      return DirectTactic();
    case LayerTraits::kPooling:
      return PoolTactic();
    case LayerTraits::kSoftmax:
      return SoftmaxTactic();
    case LayerTraits::kCopy:
      return RearrangeTactic();
    case LayerTraits::kReduction:
      return ReduceTactic();
    case LayerTraits::kNorm:
      return NormalizeTactic();
    case LayerTraits::kProduct:
      return ProductTactic();
    case LayerTraits::kAttention:
      return AttentionTactic();
    case LayerTraits::kSelection:
      return SelectTactic();
    case LayerTraits::kPerElement:
      break;
  }
  return PointwiseTactic();
}

}  // namespace ci8
