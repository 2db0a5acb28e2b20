#include "tactics/common/border_corrections.h"

#include <algorithm>
#include <numeric>

namespace ci8 {

Borders::Borders(const Axis& axis, int input, int output) {
  const int room = input + axis.pad_before - axis.extent();
  first_inner = std::min<int>(CeilDiv(axis.pad_before, axis.stride), output - 1);
  last_inner = std::clamp(room < 0 ? 0 : room / axis.stride, first_inner, output - 1);
  entries = output - (last_inner - first_inner);
}

BorderCorrections::BorderCorrections(const Region& region, const Layer& conv)
    : y(conv.window.y, region.tensors[conv.input].height, region.tensors[conv.output].height),
      x(conv.window.x, region.tensors[conv.input].width, region.tensors[conv.output].width),
      region_(region),
      conv_(conv) {}

int64_t BorderCorrections::size() const {
  return int64_t{y.entries} * x.entries * region_.tensors[conv_.output].padded_channels();
}

std::vector<int32_t> BorderCorrections::Make() const {
  const Tensor& input = region_.tensors[conv_.input];
  const Window& window = conv_.window;
  const int64_t channels = region_.tensors[conv_.output].padded_channels();
  const int64_t depth = GroupDepth(conv_, input);
  auto inside = [](const Axis& axis, int64_t output, int tap, int size) {
    const int64_t at = output * axis.stride - axis.pad_before + tap * axis.dilation;
    return at >= 0 && at < size;
  };
  std::vector<int32_t> table(size());
  std::vector<uint32_t> of_tap(channels);
  for (int tap = 0; tap < window.taps(); ++tap) {
    for (int64_t c = 0; c < channels; ++c) {
      const int8_t* weights =
          region_.Data<int8_t>(conv_.weights) + (c * window.taps() + tap) * depth;
      of_tap[c] = -conv_.zero_point * std::accumulate(weights, weights + depth, 0u);
    }
    for (int entry = 0; entry < y.entries * x.entries; ++entry) {
      if (inside(window.y, y.OutputOf(entry / x.entries), tap / window.x.size, input.height) &&
          inside(window.x, x.OutputOf(entry % x.entries), tap % window.x.size, input.width)) {
        for (int64_t c = 0; c < channels; ++c) table[entry * channels + c] += of_tap[c];
      }
    }
  }
  return table;
}

}  // namespace ci8
