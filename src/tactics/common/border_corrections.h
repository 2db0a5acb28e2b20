// Zero-point corrections for a kernel that pads with zeros. They cover only the taps that lie on
// the input, so they differ near the borders.
#pragma once

#include <vector>

#include "program/program.h"

namespace ci8 {

// The outputs along an axis. Those from `first_inner` to `last_inner` see no padding, and share
// one entry of the table; each of the others has its own.
struct Borders {
  int first_inner, last_inner, entries;

  Borders(const Axis& axis, int input, int output);
  int OutputOf(int entry) const {
    return entry + (entry > first_inner) * (last_inner - first_inner);
  }
};

class BorderCorrections {
 public:
  BorderCorrections(const Region& region, const Layer& conv);

  static bool AreNeeded(const Layer& conv) { return conv.zero_point != 0 && conv.window.padded(); }
  int64_t size() const;
  // [y's entries][x's entries][padded channels]
  std::vector<int32_t> Make() const;

  const Borders y, x;

 private:
  const Region& region_;
  const Layer& conv_;
};

}  // namespace ci8
