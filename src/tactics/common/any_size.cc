#include "tactics/common/any_size.h"

#include <algorithm>
#include <set>

namespace ci8 {
namespace {

// Their kernels follow sizes.cuh for heights, widths, windows and views.
const std::set<std::string_view>& ForOpenPixels() {
  static const auto* names = new std::set<std::string_view>{
      "attention",  "attention_mma", "chain",     "depthwise",  "depthwise_mma", "depthwise_staged",
      "direct",     "dp4a",          "dual",      "few_inputs", "few_outputs",   "fma",
      "fma_staged", "mma",           "normalize", "persistent", "pool",          "reduce",
      "split_k",    "stem",          "upsample",  "wgmma"};
  return *names;
}

// These do for channels too.
const std::set<std::string_view>& ForOpenChannels() {
  static const auto* names =
      new std::set<std::string_view>{"pointwise", "product", "product_mma", "rearrange", "softmax"};
  return *names;
}

bool HasOpenChannels(const Region& region, const Layer& layer) {
  auto is_open = [&](int tensor) { return region.tensors[tensor].open.channels != 0; };
  auto is_pitch_open = [&](int tensor) { return region.tensors[tensor].open.pitch != 0; };
  if (is_open(layer.output)) return true;
  if (layer.views.empty()) return is_open(layer.input) || is_pitch_open(layer.input);
  // A head's depth decides how attention keeps its registers.
  return layer.op == Layer::Op::kAttention &&
         (layer.views[1].is_open(2) || layer.views[2].is_open(2));
}

}  // namespace

bool ServesAnySize(const Tactic& tactic, const Task& task) {
  if (ForOpenChannels().count(tactic.name())) return true;
  return ForOpenPixels().count(tactic.name()) &&
         std::none_of(&task.layer(), &task.last() + 1,
                      [&](const Layer& layer) { return HasOpenChannels(*task.region, layer); });
}

}  // namespace ci8
