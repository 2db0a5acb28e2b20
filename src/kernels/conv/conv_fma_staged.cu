// A float32 convolution of up to four channels, as a network's first may be. A block stages its
// filters and a tile's pixels in shared memory, each tap and each pixel as one float4. A thread
// sums four channels of a column of knob::rows outputs.
//
// The host defines what staging.cuh needs, and the knobs.
#include "staging.cuh"

namespace ci8 {

constexpr int kQuads = knob::channels / 4, kThreads = kQuads * knob::columns;
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, knob::channels);
constexpr int kPatchHeight = PatchSize<WindowY>(knob::rows);
constexpr int kPatchWidth = PatchSize<WindowX>(knob::columns);
using Four = Pack<float32, 4>;

// [tap][channel % 4][quad], so that a warp reads consecutive ones.
inline void StageFilters(Four* filters, const KernelParams& params, int first_channel) {
#pragma unroll 16
  for (unsigned i = threadIdx.x; i < kTaps * knob::channels; i += kThreads) {
    const int channel = first_channel + i % kQuads * 4 + i / kQuads % 4;
    const Weight* filter = WeightsOf(params, min(channel, Output::kPaddedChannels - 1));
    Four::Load(filter + i / knob::channels * kTapDepth).Store(filters + i);
  }
}

// One column of the window.
inline void AddColumn(float (&sums)[knob::rows][4], const Four* pixels, const Four* filters) {
  Four seen[kPatchHeight];
#pragma unroll
  for (int y = 0; y < kPatchHeight; ++y) seen[y] = Four::Load(pixels + y * kPatchWidth);
#pragma unroll
  for (int i = 0; i < 4 * WindowY::kSize; ++i) {
    const int y = i / 4, c = i % 4;
    const Four filter = Four::Load(filters + y * WindowX::kSize * knob::channels + c * kQuads);
#pragma unroll
    for (int k = 0; k < Input::kChannels; ++k) {
#pragma unroll
      for (int row = 0; row < knob::rows; ++row)
        sums[row][c] =
            fmaf(seen[row * WindowY::kStride + y].Float(k), filter.Float(k), sums[row][c]);
    }
  }
}

// The grid is a multiple of kChannelTiles, so a block keeps its channels.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(16) Four filters[];
  Four* patch = filters + kTaps * knob::channels;
  ReleaseNextKernel();
  const int quad = threadIdx.x % kQuads, column = threadIdx.x / kQuads;
  const int first_channel = blockIdx.x % kChannelTiles * knob::channels;
  const int channel = min(first_channel + 4 * quad, Output::kPaddedChannels - 4);
  const Finisher<4> finisher(params, channel);
  StageFilters(filters, params, first_channel);
  ShareTables<Prologue<4>, Epilogue<4>>(params);
  AwaitPreviousKernel();

  const int tiles =
      params.batch * CeilDiv(Output::kHeight, knob::rows) * CeilDiv(Output::kWidth, knob::columns);
  for (int index = blockIdx.x / kChannelTiles; index < tiles; index += gridDim.x / kChannelTiles) {
    const ImageTile<knob::rows, knob::columns> tile(index);
    StagePatch<kPatchHeight, kPatchWidth, 1, 4, kThreads>(
        params, tile, 0, [&](int pixel, int, const Four& values) { values.Store(patch + pixel); });
    __syncthreads();
    float sums[knob::rows][4] = {};
#pragma unroll 1
    for (int x = 0; x < WindowX::kSize; ++x)
      AddColumn(sums, patch + column * WindowX::kStride + x, filters + x * knob::channels + quad);
#pragma unroll
    for (int y = 0; y < knob::rows; ++y) {
      if (tile.y + y >= Output::kHeight || tile.x + column >= Output::kWidth ||
          channel != first_channel + 4 * quad) {
        break;
      }
      const int row =
          tile.image * Output::kPixels + (tile.y + y) * Output::kWidth + tile.x + column;
      Finisher<4>::Operands operands;
      operands.Load(params, row, channel);
      finisher.Store(sums[y], params, operands, row, channel);
    }
    __syncthreads();
  }
}

}  // namespace ci8
