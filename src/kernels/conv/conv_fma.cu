// Float convolution without tensor cores, for the layers that suit cuDNN least: a stem, whose
// padded channels it would multiply, and a dense layer at a small batch. A thread sums
// knob::channels channels of a row, and knob::split lanes divide the depth among them.
//
// The host defines what conv.cuh needs, and the knobs.
#include "conv.cuh"

namespace ci8 {

constexpr int kVector = knob::channels, kSplit = knob::split, kRun = 32 / kSplit;
constexpr int kQuadsPerTap = CeilDiv(Input::kChannels, 4), kSteps = kTaps * kQuadsPerTap;
using Quad = Pack<Input::Element, 4>;

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  constexpr int kVectors = Output::kPaddedChannels / kVector;
  const int64 warp = GlobalThread() / 32, rows = int64(params.batch) * Output::kPixels;
  const int64 row = warp / kVectors * kRun + threadIdx.x % 32 / kSplit;
  const int channel = warp % kVectors * kVector, part = threadIdx.x % kSplit;
  const Weight* weights = WeightsOf(params, channel);
  const Patch patch(row < rows ? row : 0, 0);
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();

  float sums[kVector] = {};
#pragma unroll(32 / kVector)
  for (int step = part; step < kSteps; step += kSplit) {
    const int k = step / kQuadsPerTap * kTapDepth + step % kQuadsPerTap * 4;
    const Quad x = patch.Inside(k) ? Quad::Load(patch.Address(params, k)) : Quad{};
#pragma unroll
    for (int c = 0; c < kVector; ++c) {
      const Quad w = Quad::Load(weights + int64(c) * kDepth + k);
#pragma unroll
      for (int i = 0; i < Min(Input::kChannels, 4); ++i) {
        sums[c] = fmaf(x.Float(i), w.Float(i), sums[c]);
      }
    }
  }
#pragma unroll
  for (float& sum : sums) {
#pragma unroll
    for (int lanes = 1; lanes < kSplit; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  }
  if (row < rows && part == 0) ApplyAndStore<Epilogue<kVector>, Output>(sums, params, row, channel);
}

}  // namespace ci8
