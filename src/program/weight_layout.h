// The orders in which kernels read a convolution's weights. Both the host compiler and NVRTC read
// this file.
#pragma once

namespace ci8 {

// Where a weight lies in the tensor or the constant that holds it, in elements.
struct WeightStrides {
  long long offset, group, filter, y, x, channel;
};

struct WeightLayout {
  enum Order {
    // [filter][y][x][tap_depth], from the first input channel of the filter's group on.
    kGroups,
    // The same, but each kBandFilters filters share a run of input channels that covers all their
    // groups. With zeros outside a filter's own group, a band is one matrix product.
    kBands,
    // [y][x / 4][filter][x % 4], for one channel a group.
    kQuads,
  };
  static constexpr int kBandFilters = 64;

  int order;
  int filters, padded_filters, group_filters, group_depth, height, width;
  int tap_depth, last_band;

  constexpr int Quads() const { return (width + 3) / 4; }

  constexpr long long Count() const {
    return 1LL * padded_filters * height * (order == kQuads ? 4 * Quads() : width) * tap_depth;
  }

  // The input channel that a filter's taps start at.
  constexpr int Start(int filter) const {
    if (group_filters == filters) return 0;
    if (order != kBands) return filter / group_filters * group_depth;
    const int first = filter / kBandFilters * kBandFilters / group_filters * group_depth / 16 * 16;
    return first < last_band ? first : last_band;
  }

  // Where the weight at `index` comes from, or -1 for a zero.
  constexpr long long Source(long long index, const WeightStrides& strides) const {
    const long long tap = index / tap_depth, quad = index / 4 / padded_filters;
    const int filter = order == kQuads ? index / 4 % padded_filters : tap / width / height;
    const int y = order == kQuads ? quad / Quads() : tap / width % height;
    const int x = order == kQuads ? quad % Quads() * 4 + index % 4 : tap % width;
    if (filter >= filters || x >= width) return -1;
    const int group = filter / group_filters;
    const int channel = Start(filter) + index % tap_depth - group * group_depth;
    if (channel < 0 || channel >= group_depth) return -1;
    return strides.offset + group * strides.group + filter % group_filters * strides.filter +
           y * strides.y + x * strides.x + channel * strides.channel;
  }
};

}  // namespace ci8
