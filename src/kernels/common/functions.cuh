// What `function` steps compute, under their names in camel case.
#pragma once

namespace ci8::math {

// Two to the power of v, and 1 / v, each in one instruction.
inline float QuickExp2(float v) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

inline float QuickReciprocal(float v) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

// The normal distribution's tail beyond t. Its logarithm is fitted so that t times the tail is
// within 4.5e-7, and falls without end, so t needs no bound.
inline float NormalTail(float t) {
  float power = fmaf(t, -0.000473294029f, 0.00708446139f);
  power = fmaf(t, power, -0.05182717f);
  power = fmaf(t, power, -0.459992647f);
  power = fmaf(t, power, -1.15078771f);
  return QuickExp2(fmaf(t, power, -1.00003767f));
}

// Eight instructions, where erff alone takes over twenty.
inline float GeluOfFinite(float v) { return fmaf(-fabsf(v), NormalTail(fabsf(v)), fmaxf(v, 0)); }

inline float Gelu(float v) { return fmaf(-fminf(fabsf(v), 16), NormalTail(fabsf(v)), fmaxf(v, 0)); }

// (1 + tanh(u)) / 2 is the sigmoid of 2u.
inline float GeluTanh(float v) {
  constexpr float kLinear = -2 * 0.7978845608 * 1.4426950409, kCubic = kLinear * 0.044715;
  return v * QuickReciprocal(1 + QuickExp2(v * fmaf(v * v, kCubic, kLinear)));
}

inline float Abs(float v) { return fabsf(v); }
inline float Sign(float v) { return v > 0 ? 1 : v < 0 ? -1 : v; }
inline float Floor(float v) { return floorf(v); }
inline float Ceil(float v) { return ceilf(v); }
inline float RoundEven(float v) { return rintf(v); }
inline float Sqrt(float v) { return sqrtf(v); }
inline float Rsqrt(float v) { return rsqrtf(v); }
inline float Exp(float v) { return expf(v); }
inline float Log(float v) { return logf(v); }
inline float Softplus(float v) { return fmaxf(v, 0) + log1pf(expf(-fabsf(v))); }
inline float Erf(float v) { return erff(v); }
inline float Sin(float v) { return sinf(v); }
inline float Cos(float v) { return cosf(v); }
inline float Tan(float v) { return tanf(v); }
inline float Asin(float v) { return asinf(v); }
inline float Acos(float v) { return acosf(v); }
inline float Atan(float v) { return atanf(v); }
inline float Sinh(float v) { return sinhf(v); }
inline float Cosh(float v) { return coshf(v); }

}  // namespace ci8::math
