// IEEE half precision as its bits, since not every supported compiler has the type.
#pragma once

#include <cmath>
#include <cstdint>

#include "support/arithmetic.h"

namespace ci8 {

struct Float16 {
  uint16_t bits;

  // To the nearest, ties to even.
  static Float16 From(float value) {
    const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
    const float size = std::abs(value);
    if (std::isnan(value)) return {0x7FFF};
    if (size >= 65520) return {static_cast<uint16_t>(sign | 0x7C00)};
    const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    const int steps = std::nearbyint(std::scalbn(size, 10 - exponent));
    return {static_cast<uint16_t>(sign | (((exponent + 14) << 10) + steps))};
  }

  operator float() const {
    const float finite = BitCast<float>((bits & 0x7FFFu) << 13) * 0x1p112f;
    const float size = (bits & 0x7C00) != 0x7C00 ? finite : bits & 0x3FF ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
  }
};

}  // namespace ci8
