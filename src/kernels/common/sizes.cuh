// Sizes that a kernel may get as arguments, so that one compilation serves them all. In place of
// such a number, the host writes kOpen plus its index in KernelParams::sizes.
//
// A size such as Input::kHeight is then an object that turns into the number where it is used, and
// otherwise a constant. So a kernel serves both if it derives no `constexpr` from its sizes.
#pragma once

#include "params.h"

#define CI8_TEXT_OF(name) #name
#define CI8_FIRST_ARGUMENT(kernel) CI8_TEXT_OF(kernel) "_param_0"

namespace ci8 {

constexpr int kOpen = -2147483647 - 1;

template <int N>
constexpr bool kIsOpen = N < kOpen + kMaxKernelSizes;

// It goes by PTX's name for the argument, so that no function has to pass that on.
template <int N>
int ValueOf() {
  if constexpr (kIsOpen<N>) {
    constexpr int kPlace = sizeof(KernelParams) - sizeof(int) * (kMaxKernelSizes - (N - kOpen));
    int value;
    asm("ld.param.s32 %0, [" CI8_FIRST_ARGUMENT(KERNEL_NAME) "+%1];" : "=r"(value) : "n"(kPlace));
    return value;
  } else {
    return N;
  }
}

template <class T, int kUnit, int... kFactors>
struct OpenSize {
  constexpr operator T() const {
    return ((ValueOf<kFactors>() * ...) + (kUnit - 1)) / kUnit * kUnit;
  }
};

// The product of the factors, rounded up to a multiple of kUnit.
template <class T, int kUnit, int... kFactors>
constexpr auto Rounded() {
  if constexpr ((kIsOpen<kFactors> || ...)) {
    return OpenSize<T, kUnit, kFactors...>{};
  } else {
    return T(((kFactors * ... * 1) + (kUnit - 1)) / kUnit * kUnit);
  }
}

template <int... kFactors>
constexpr auto SizeOf() {
  return Rounded<int, 1, kFactors...>();
}

// For what must be decided at compile time: the size, or what to assume if it is open.
constexpr int KnownOr(int size, int) { return size; }

template <class T, int kUnit, int... kFactors>
constexpr int KnownOr(OpenSize<T, kUnit, kFactors...>, int assumed) {
  return assumed;
}

constexpr int kLargeSize = 1 << 30;

}  // namespace ci8
