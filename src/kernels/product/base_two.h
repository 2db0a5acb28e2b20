// Fast attention takes powers of two. Both the host compiler and NVRTC read this file.
#pragma once

namespace ci8 {

constexpr float kLog2E = 1.442695041f;

// A mask of the lowest float must stay finite, since a row of nothing else is not NaN.
constexpr float InBaseTwo(float exponent) {
  return exponent < -2e38f ? exponent : exponent * kLog2E;
}

}  // namespace ci8
