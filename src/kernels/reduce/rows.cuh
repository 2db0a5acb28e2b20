// For kernels in which a team of threads shares a row. A team is a power of two of a warp's lanes,
// or else the whole block.
#pragma once

#include "output.cuh"

namespace ci8 {

inline unsigned BlockInOrder(bool backwards) {
  return backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

// Gives each of the team's threads the same result. Each call needs a Combine of its own type.
template <int kLanes, int N, class Combine>
void CombineInTeam(float (&values)[N], Combine combine) {
#pragma unroll
  for (int lanes = 1; lanes < Min(kLanes, 32); lanes *= 2) {
#pragma unroll
    for (float& value : values) value = combine(value, __shfl_xor_sync(~0u, value, lanes));
  }
  if constexpr (kLanes > 32) {
    __shared__ float partials[N][kLanes / 32];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (threadIdx.x % 32 == 0) partials[i][threadIdx.x / 32] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = partials[i][0];
#pragma unroll
      for (int warp = 1; warp < kLanes / 32; ++warp) {
        values[i] = combine(values[i], partials[i][warp]);
      }
    }
  }
}

// How a team deals out a row of kWidth channels, padded to kSpan, in packs of kVector.
template <int kWidth, int kSpan, int kVector, int kLanes>
struct Deal {
  static constexpr int kRound = kLanes * kVector, kPacks = CeilDiv(kSpan, kRound);

  static int Start(int pack) { return pack * kRound + threadIdx.x % kLanes * kVector; }
  static bool Owns(int pack) { return (pack + 1) * kRound <= kSpan || Start(pack) < kSpan; }
  // A pack past the end reads the first again, so that no branch keeps loads from overlapping.
  static int SafeStart(int pack) { return Owns(pack) ? Start(pack) : 0; }
  static bool Counts(int pack, int i) {
    return (pack + 1) * kRound <= kWidth || Start(pack) + (kWidth % kVector ? i : 0) < kWidth;
  }
};

// Applies the steps with constants that the caller has loaded, and stores the result.
template <class Steps, class Result, int V>
void Finish(const float (&values)[V], const KernelParams& params,
            const typename Steps::Constants& constants, int row, int channel, bool stores) {
  typename Steps::Operands operands;
  operands.Load(params, row, channel);
  const auto result = ApplyToPack<Steps, typename Result::Element>(Pack<float32, V>::From(values),
                                                                   params, constants, operands);
  if (stores) StoreOutput<Result>(params, row, channel, result);
}

}  // namespace ci8
