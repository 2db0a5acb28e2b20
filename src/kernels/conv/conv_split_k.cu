// Convolution for small batches, where latency is all that counts. The warps of a block divide the
// depth among them. Each takes its weights into registers while the layer before still runs, then
// fetches all of its input in one round trip.
//
// The host defines what conv.cuh needs, and the knobs.
#include "conv.cuh"

namespace ci8 {

constexpr int kTileRows = knob::rows, kTileChannels = knob::channels, kWarps = knob::warps;
constexpr int kRowBlocks = kTileRows / 16, kColumnBlocks = kTileChannels / 8;
constexpr int kThreads = 32 * kWarps;
// A slice is 64 bytes of depth: 16 for each thread of a quad. Both sides pair up the same bytes,
// so their order need not be the one that mma.sync names.
constexpr int kSliceDepth = 4 * kChunkDepth, kSlices = CeilDiv(kDepth, kSliceDepth* kWarps);
constexpr int kQuads = kTileChannels / 4, kItems = CeilDiv(kTileRows * kQuads, kThreads);
constexpr int kSumPitch = kTileChannels % 16 == 0 ? kTileChannels + 8 : kTileChannels;
static_assert(kThreads % kQuads == 0);

using Pair = Either<kFloatInput, float2, int2>::Type;
using Four = Either<kFloatInput, float4, int4>::Type;

inline bool InDepth(int k) { return kDepth % (kSliceDepth * kWarps) == 0 || k < kDepth; }

// Unless it is told that one block is enough, the compiler may spill to fit more.
extern "C" __global__ void __launch_bounds__(kThreads, FEATURE_LEVEL == 90 ? 0 : 1)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(16) Sum partial_sums[];  // [warp][row][kSumPitch]
  ReleaseNextKernel();
  constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, kTileChannels);
  const int first_row = blockIdx.x / kChannelTiles * kTileRows;
  const int first_channel = blockIdx.x % kChannelTiles * kTileChannels;
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int rows = params.batch * Output::kPixels,
            first_k = warp * kSliceDepth + member * kChunkDepth;

  uint4 weights[kSlices][kColumnBlocks];
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
      const int k = first_k + s * kSliceDepth * kWarps;
      const int channel = min(first_channel + 8 * n + quad, Output::kPaddedChannels - 1);
      const auto* source = reinterpret_cast<const uint4*>(WeightsOf(params, channel) + k);
      weights[s][n] = InDepth(k) ? *source : uint4{};
    }
  }
  const int own_row = threadIdx.x / kQuads, own_column = threadIdx.x % kQuads * 4;
  const int channel = min(first_channel + own_column, Output::kPaddedChannels - 4);
  const Finisher<4> finisher(params, channel);
  Patch patches[2 * kRowBlocks];
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i)
    patches[i] = Patch(min(first_row + 8 * i + quad, rows - 1), first_channel);
  ShareTables<Epilogue<4>>(params);
  if (threadIdx.x == 0) PrefetchUpcoming(params);
  AwaitPreviousKernel();

  uint4 inputs[kSlices][2 * kRowBlocks];
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
    const int k = first_k + s * kSliceDepth * kWarps;
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      // A weight of zero cancels any byte, but not an infinity.
      inputs[s][i] =
          kFloatInput && !InDepth(k) ? uint4{} : patches[i].Load(params, InDepth(k) ? k : 0);
    }
  }
  Finisher<4>::Operands operands[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int row = min(own_row + i * kThreads / kQuads, kTileRows - 1);
    operands[i].Load(params, min(first_row + row, rows - 1), channel);
  }

  Sum sums[kRowBlocks][kColumnBlocks][4] = {};
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      const uint4 upper = inputs[s][2 * m], lower = inputs[s][2 * m + 1];
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        Mma(sums[m][n], {upper.x, lower.x, upper.y, lower.y}, weights[s][n].x, weights[s][n].y);
        Mma(sums[m][n], {upper.z, lower.z, upper.w, lower.w}, weights[s][n].z, weights[s][n].w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    Sum* row = partial_sums + (warp * kTileRows + 8 * i + quad) * kSumPitch + 2 * member;
#pragma unroll
    for (int n = 0; n < kColumnBlocks; ++n) {
      *reinterpret_cast<Pair*>(row + 8 * n) = {sums[i / 2][n][i % 2 * 2],
                                               sums[i / 2][n][i % 2 * 2 + 1]};
    }
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int row = own_row + i * kThreads / kQuads;
    if (row >= kTileRows || first_row + row >= rows || first_channel + own_column != channel) break;
    Sum total[4] = {};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const Four part = *reinterpret_cast<const Four*>(
          partial_sums + (w * kTileRows + row) * kSumPitch + own_column);
      total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
    }
    finisher.Store(total, params, operands[i], first_row + row, channel);
  }
}

}  // namespace ci8
