#include "program/view.h"

#include <numeric>

namespace ci8 {

Place OffsetOf(const Region& region, const View& view, const Mode& mode, int64_t digit) {
  if (mode.table < 0) return {digit * mode.pixel, digit * mode.channel};
  const int32_t* entry = region.Data<int32_t>(view.tables) + 2 * (mode.table + digit);
  return {entry[0], entry[1], entry[0] >= 0};
}

Place OffsetOf(const Region& region, const View& view, int axis, int64_t index) {
  Place place;
  const std::vector<Mode>& modes = view.axes[axis];
  for (auto mode = modes.rbegin(); mode != modes.rend(); index /= mode++->size) {
    place = place + OffsetOf(region, view, *mode, index % mode->size);
  }
  return place;
}

int RunLength(const Region& region, const View& view, int axis) {
  const Mode& fastest = view.axes[axis].back();
  if (fastest.table >= 0 || fastest.pixel != 0 || fastest.channel != 1) return 1;
  if (fastest.open.size || fastest.open.pixel || view.open.channel) return 1;
  int64_t length = std::gcd(std::gcd(kChannelAlignment, fastest.size), view.channel);
  for (const std::vector<Mode>& modes : view.axes) {
    for (const Mode& mode : modes) {
      if (mode.open.channel) return 1;
      const int digits = mode.table < 0 ? 1 + mode.varies() : mode.size;
      for (int digit = 0; digit < digits && &mode != &fastest; ++digit) {
        length = std::gcd(length, OffsetOf(region, view, mode, digit).channel);
      }
    }
  }
  return length;
}

}  // namespace ci8
