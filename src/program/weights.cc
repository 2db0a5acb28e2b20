#include "program/weights.h"

#include <algorithm>
#include <cstring>

namespace ci8 {

WeightLayout SavedLayout(const Region& region, const Layer& conv) {
  const Tensor &input = region.tensors[conv.input], &output = region.tensors[conv.output];
  return {WeightLayout::kGroups,
          output.channels,
          output.padded_channels(),
          output.channels / conv.groups,
          input.channels / conv.groups,
          conv.window.y.size,
          conv.window.x.size,
          GroupDepth(conv, input),
          0};
}

WeightLayout MatrixLayout(const Region& region, const Layer& conv, int unit) {
  WeightLayout layout = SavedLayout(region, conv);
  if (conv.groups == 1) return layout;
  layout.order = WeightLayout::kBands;
  layout.last_band = INT32_MAX;
  for (int first = 0; first < layout.filters; first += WeightLayout::kBandFilters) {
    const int last = std::min(first + WeightLayout::kBandFilters, layout.filters) - 1;
    const int end = (last / layout.group_filters + 1) * layout.group_depth;
    layout.tap_depth = std::max<int>(layout.tap_depth, RoundUp(end - layout.Start(first), unit));
  }
  layout.last_band = std::max(region.tensors[conv.input].padded_channels() - layout.tap_depth, 0);
  return layout;
}

WeightLayout QuadLayout(const Region& region, const Layer& depthwise) {
  WeightLayout layout = SavedLayout(region, depthwise);
  layout.order = WeightLayout::kQuads;
  return layout;
}

std::vector<char> PackWeights(const Region& region, const Layer& conv, const WeightLayout& layout,
                              const char* source) {
  const int size = SizeOf(region.tensors[conv.input].dtype);
  std::vector<char> packed(layout.Count() * size);
  for (int64_t index = 0; index < layout.Count(); ++index) {
    const int64_t from = layout.Source(index, conv.weight_strides);
    if (from >= 0) std::memcpy(&packed[index * size], source + from * size, size);
  }
  return packed;
}

}  // namespace ci8
