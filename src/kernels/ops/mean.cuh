#pragma once

namespace ci8 {

// For a whole sum this rounds as a division does, without its slow path for zeros.
inline float MeanOfIntegers(float sum, float count) {
  const float reciprocal = __frcp_rn(count), quotient = __fmul_rn(sum, reciprocal);
  return fmaf(fmaf(-quotient, count, sum), reciprocal, quotient);
}

}  // namespace ci8
