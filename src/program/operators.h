// The operators of `combine` steps. Both the host compiler and NVRTC read this file, so the
// reference and the kernels agree.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

namespace ci8 {

enum class Operator {
  // For both types.
  kReplace,
  kSelect,
  kAdd,
  kSubtract,
  kMultiply,
  kMinimum,
  kMaximum,
  kLess,
  kLessEqual,
  kEqual,
  kNotEqual,
  // For floats.
  kDivide,
  kPower,
  kPrelu,
  // For integers.
  kBitwiseAnd,
  kBitwiseOr,
  kBitwiseXor,
  kSaturatingAdd,
  kSaturatingMultiply,
};

// An int64 is held in an int32. This and its negative stand for all that do not fit.
constexpr int kBeyondInt32 = 0x7FFFFFFF;

constexpr int Narrowed(long long value) {
  return value > kBeyondInt32 ? kBeyondInt32 : value < -kBeyondInt32 ? -kBeyondInt32 : value;
}

template <class T>
T Choose(Operator op, T a, T b, bool condition) {
  if (op == Operator::kLess) return a < b;
  if (op == Operator::kLessEqual) return a <= b;
  if (op == Operator::kEqual) return a == b;
  if (op == Operator::kNotEqual) return a != b;
  return op == Operator::kSelect && condition ? a : b;
}

// Power is left to the caller: NVRTC would compile it for every kernel that had any operator.
inline float Operate(Operator op, float a, float b, bool condition) {
  if (op == Operator::kAdd) return a + b;
  if (op == Operator::kSubtract) return a - b;
  if (op == Operator::kMultiply) return a * b;
  if (op == Operator::kMinimum) return fminf(a, b);
  if (op == Operator::kMaximum) return fmaxf(a, b);
  if (op == Operator::kDivide) return a / b;
  if (op == Operator::kPrelu) return a < 0 ? a * b : a;
  return Choose(op, a, b, condition);
}

inline int Operate(Operator op, int a, int b, bool condition) {
  if (op == Operator::kAdd) return unsigned(a) + b;
  if (op == Operator::kSubtract) return unsigned(a) - b;
  if (op == Operator::kMultiply) return unsigned(a) * b;
  if (op == Operator::kMinimum) return a < b ? a : b;
  if (op == Operator::kMaximum) return a < b ? b : a;
  if (op == Operator::kBitwiseAnd) return a & b;
  if (op == Operator::kBitwiseOr) return a | b;
  if (op == Operator::kBitwiseXor) return a ^ b;
  if (op == Operator::kSaturatingMultiply) return Narrowed(static_cast<long long>(a) * b);
  if (op != Operator::kSaturatingAdd) return Choose(op, a, b, condition);
  // What did not fit must not come back into range.
  if (a == kBeyondInt32 || a == -kBeyondInt32) return a;
  if (b == kBeyondInt32 || b == -kBeyondInt32) return b;
  return Narrowed(static_cast<long long>(a) + b);
}

}  // namespace ci8
