// Where a view's elements lie in its tensor.
#pragma once

#include "program/program.h"

namespace ci8 {

struct Place {
  int64_t pixel = 0, channel = 0;
  bool inside = true;

  Place operator+(const Place& other) const {
    return {pixel + other.pixel, channel + other.channel, inside && other.inside};
  }
};

Place OffsetOf(const Region& region, const View& view, const Mode& mode, int64_t digit);

// What an index along one axis adds to the view's own offset.
Place OffsetOf(const Region& region, const View& view, int axis, int64_t index);

// The most indices, up to 16, that always lie in neighbouring channels along an axis. Each such run
// starts on a multiple of its length, both as an index and as a channel.
int RunLength(const Region& region, const View& view, int axis);

}  // namespace ci8
