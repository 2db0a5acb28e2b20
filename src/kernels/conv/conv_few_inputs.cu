// Convolution of few channels, for which copying each tap's pixels would take longer than the
// product. A tile of the image is staged once, with up to four channels packed as four. The taps of
// a filter's row then lie side by side, and any two chunks of such rows make one matrix
// instruction. Blocks are persistent, and keep all the weights.
//
// The host defines what staging.cuh needs, and the knobs: a tile's rows and columns, and how many
// of its pixels a warp multiplies at once.
#include "staging.cuh"

namespace ci8 {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kRowBlocks = knob::pixels / 16;
constexpr int kVector = Min(Output::kPaddedChannels / 4, 8), kHalves = kVector / 4;
constexpr int kTilePixels = knob::rows * knob::columns;
constexpr int kPixelChannels = Input::kChannels <= 4 ? 4 : Input::kPaddedChannels;
constexpr int kPixelWords = kPixelChannels * sizeof(Input::Element) / 4,
              kRowWords = WindowX::kSize * kPixelWords;
constexpr int kRowChunks = CeilDiv(kRowWords, 4), kChunks = WindowY::kSize * kRowChunks;
constexpr int kSteps = CeilDiv(kChunks, 2);
constexpr int kChannelGroups = CeilDiv(Output::kPaddedChannels, 4 * kVector);
constexpr int kPatchHeight = PatchSize<WindowY>(knob::rows);
constexpr int kPatchWidth = PatchSize<WindowX>(knob::columns);
using Tile = ImageTile<knob::rows, knob::columns>;

// The weights of a group of channels for one step, as the lanes of a warp need them.
using Fragments = uint4[kHalves][32];

// Whether a chunk's word is part of the window.
constexpr bool IsTap(int chunk, int word) {
  return chunk < kChunks && chunk % kRowChunks * 4 + word < kRowWords;
}

inline unsigned FilterWord(const KernelParams& params, int channel, int chunk, int word) {
  const int place = chunk % kRowChunks * 4 + word;
  const Weight* tap = WeightsOf(params, min(channel, Output::kPaddedChannels - 1)) +
                      (chunk / kRowChunks * WindowX::kSize + place / kPixelWords) * kTapDepth;
  return IsTap(chunk, word) ? reinterpret_cast<const unsigned*>(tap)[place % kPixelWords] : 0;
}

inline void StageWeights(Fragments* weights, const KernelParams& params) {
  const int lane = threadIdx.x % 32, half = threadIdx.x / 32 % kHalves;
#pragma unroll 4
  for (int i = threadIdx.x / 32 / kHalves; i < kChannelGroups * kSteps; i += kWarps / kHalves) {
    auto word = [&](int block, int chunk) {
      const int column = i / kSteps * 4 * kVector + half * 16 + block * 8 + lane / 4;
      return FilterWord(params, ChannelOfColumn<kVector>(column), i % kSteps * 2 + chunk, lane % 4);
    };
    weights[i][half][lane] = {word(0, 0), word(0, 1), word(1, 0), word(1, 1)};
  }
}

// A thread's rows are every eighth pixel of the tile from `first` on.
inline void Multiply(Sum (&sums)[kRowBlocks][2 * kHalves][4], const unsigned* patch,
                     const Fragments* weights, unsigned first) {
  const int lane = threadIdx.x % 32;
  const unsigned* windows[2 * kRowBlocks];
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    const unsigned pixel = min(first + 8 * i, kTilePixels - 1u);
    const int corner = pixel / knob::columns * WindowY::kStride * kPatchWidth +
                       pixel % knob::columns * WindowX::kStride;
    windows[i] = patch + corner * kPixelWords + lane % 4;
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4 b[2] = {weights[step][0][lane], weights[step][kHalves - 1][lane]};
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      unsigned a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int chunk = 2 * step + i / 2;
        const int offset = chunk / kRowChunks * kPatchWidth * kPixelWords + chunk % kRowChunks * 4;
        // A weight of zero cancels any byte, but not an infinity.
        a[i] = IsTap(chunk, kFloatInput ? lane % 4 : 0) ? windows[2 * m + i % 2][offset] : 0;
      }
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        Mma(sums[m][2 * half], a, b[half].x, b[half].y);
        Mma(sums[m][2 * half + 1], a, b[half].z, b[half].w);
      }
    }
  }
}

inline void ConvolveTile(const unsigned* patch, const Fragments* weights,
                         const KernelParams& params, const Tile& tile, int channel) {
  const Finisher<kVector> finisher(params, min(channel, Output::kPaddedChannels - kVector));
#pragma unroll 1
  for (int start = threadIdx.x / 32 * knob::pixels; start < kTilePixels;
       start += kWarps * knob::pixels) {
    const unsigned first = start + threadIdx.x % 32 / 4;
    Sum sums[kRowBlocks][2 * kHalves][4] = {};
    Multiply(sums, patch, weights, first);
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const unsigned pixel = first + 8 * i;
      const int y = tile.y + pixel / knob::columns, x = tile.x + pixel % knob::columns;
      if (pixel >= kTilePixels || y >= Output::kHeight || x >= Output::kWidth ||
          channel >= Output::kPaddedChannels) {
        continue;
      }
      const int row = tile.image * Output::kPixels + y * Output::kWidth + x;
      Sum own[kVector];
#pragma unroll
      for (int c = 0; c < kVector; ++c) own[c] = sums[i / 2][c / 2][i % 2 * 2 + c % 2];
      Finisher<kVector>::Operands operands;
      operands.Load(params, row, channel);
      finisher.Store(own, params, operands, row, channel);
    }
  }
}

// Four blocks would spill on any card but Hopper.
extern "C" __global__ void __launch_bounds__(kThreads, FEATURE_LEVEL == 90 ? 4 : 3)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  // The patch follows, and then a chunk that the last window may read into.
  extern __shared__ Fragments weights[];
  auto* patch = reinterpret_cast<unsigned*>(weights + kChannelGroups * kSteps);
  ReleaseNextKernel();
  StageWeights(weights, params);
  ShareTables<Prologue<4>, Epilogue<4>>(params);
  AwaitPreviousKernel();

  for (unsigned index = blockIdx.x; index < params.batch * Tile::PerImage(); index += gridDim.x) {
    const Tile tile(index);
    StagePatch<kPatchHeight, kPatchWidth, 1, kPixelChannels, kThreads>(
        params, tile, 0,
        [&](int pixel, int, const auto& values) { values.Store(patch + pixel * kPixelWords); });
    __syncthreads();
#pragma unroll 1
    for (int group = 0; group < kChannelGroups; ++group) {
      ConvolveTile(patch, weights + group * kSteps, params, tile,
                   (4 * group + threadIdx.x % 4) * kVector);
    }
    __syncthreads();
  }
}

}  // namespace ci8
