// Convolution written to be plainly right, with any number of groups. The tuner checks the other
// tactics against it. One thread sums four channels of a row.
//
// The host defines what conv.cuh needs, and kGroups.
#include "conv.cuh"

namespace ci8 {

constexpr bool kDenseBytes = kGroups == 1 && !kFloatInput;

inline void SumDense(Sum (&sums)[4], const KernelParams& params, Patch patch, int channel) {
  for (int k = 0; k < kDepth; k += 16) {
    const uint4 x = patch.Load(params, k);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 w = *reinterpret_cast<const uint4*>(WeightsOf(params, channel + i) + k);
      using T = Input::Element;
      sums[i] = Dot4<T>(x.x, w.x, Dot4<T>(x.y, w.y, Dot4<T>(x.z, w.z, Dot4<T>(x.w, w.w, sums[i]))));
    }
  }
}

template <class T>
Sum Widen(T element) {
  if constexpr (kSame<T, float16>) {
    return FromFloat16Bits(element.bits);
  } else {
    return element;
  }
}

inline Sum SumGroup(const KernelParams& params, Patch patch, int channel) {
  const Weight* weights = WeightsOf(params, channel);
  Sum sum = 0;
  for (int k = 0; k < kDepth; k += kTapDepth) {
    const Input::Element* x = patch.Address(params, k);
    const bool inside = patch.Inside(k);
    for (int c = 0; c < Input::kChannels / kGroups; ++c) {
      sum += (inside ? Widen(x[c]) : params.zero_point) * Widen(weights[k + c]);
    }
  }
  return sum;
}

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  constexpr int kVectors = Output::kPaddedChannels / 4;
  // With one group, a warp takes 32 rows and shares each load of weights.
  constexpr int kRun = kGroups == 1 ? 32 : 1;
  const int64 thread = GlobalThread();
  const int64 row = thread / kRun / kVectors * kRun + thread % kRun;
  const int channel = thread / kRun % kVectors * 4;
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();
  if (row >= int64(params.batch) * Output::kPixels) return;

  Sum sums[4] = {};
  if constexpr (kDenseBytes) {
    SumDense(sums, params, Patch(row, 0), channel);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (channel + i < Output::kChannels)
        sums[i] = SumGroup(params, Patch(row, channel + i), channel + i);
    }
  }
  Finisher<4>::Operands operands;
  operands.Load(params, row, channel);
  Finisher<4>(params, channel).Store(sums, params, operands, row, channel);
}

}  // namespace ci8
