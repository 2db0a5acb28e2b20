// A network's first convolution, of up to four channels, with the layer that quantizes the image
// before it and, if kPooled, the 3x3 stride-2 max pool after it.
//
// A tile of the image is quantized into shared memory at four bytes a pixel, so eight pixels of a
// filter row make one matrix instruction. Each warp moves down a strip of 16 columns. It pools the
// raw sums: the host has checked that the epilogue never decreases, so the result is the same for
// a quarter of the work.
//
// The host defines what conv.cuh needs, the knobs, Source, Prologue<V>, kPooled, kPoolTop,
// kPoolLeft, kConvHeight, kConvWidth and USE_WGMMA.
#include "stem_filters.cuh"

namespace ci8 {

constexpr int kStrips = knob::strips, kBand = knob::rows,
              kWarpsPerStrip = knob::channels / (4 * kVector);
constexpr int kThreads = 32 * kStrips * kWarpsPerStrip;
constexpr int kStripOutputs = kPooled ? 7 : 16, kStripStep = kPooled ? 14 : 16;
constexpr int kConvRows = kPooled ? 2 * kBand + 1 : kBand;
constexpr int kPatchHeight = (kConvRows - 1) * WindowY::kStride + WindowY::kSize;
constexpr int kPatchWidth = ((kStrips - 1) * kStripStep + 15) * WindowX::kStride + 8;
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, knob::channels);
constexpr int kLowest = -2147483647 - 1;

// A thread takes a column, so that its loads differ by constant offsets and can all be in flight.
inline void FillPatch(unsigned* patch, const KernelParams& params, int image, int top, int left) {
  constexpr int kBatch = CeilDiv(kPatchHeight, CeilDiv(kPatchHeight, 24));
  constexpr int kPixelStride = Source::kStorage == kNchw ? 1 : Source::kPitch;
  Prologue<4>::Constants constants;
  constants.Load(params, 0);
#pragma unroll 1
  for (int x = threadIdx.x; x < kPatchWidth; x += kThreads) {
    const auto* column = static_cast<const Source::Element*>(params.input) +
                         Source::Index(image * Source::kPixels, 0) +
                         int64(top * Source::kWidth + left + x) * kPixelStride;
    const unsigned height = unsigned(left + x) < Source::kWidth ? Source::kHeight : 0;
#pragma unroll
    for (int first = 0; first < kPatchHeight; first += kBatch) {
      Pack<Source::Element, 4> packs[kBatch] = {};
#pragma unroll
      for (int y = first; y < Min(first + kBatch, kPatchHeight); ++y) {
        if (unsigned(top + y) < height) {
          packs[y - first] =
              Source::Load<4>(column + int64(y) * Source::kWidth * kPixelStride, 0, 0);
        }
      }
#pragma unroll
      for (int y = first; y < Min(first + kBatch, kPatchHeight); ++y) {
        const unsigned word =
            ApplyToPack<Prologue<4>, Input::Element>(packs[y - first], params, constants, {})
                .word[0];
        patch[y * kPatchWidth + x] = unsigned(top + y) < height ? word : PaddingWord(params);
      }
    }
  }
}

// Whether some pool window reaches outside the convolution's output at row y of a band.
inline bool MayBeOutside(int y) {
  const int last_top = (Output::kHeight - 1) / kBand * 2 * kBand - kPoolTop;
  const bool below = last_top + y >= kConvHeight && last_top + y <= 2 * Output::kHeight - kPoolTop;
  return kPooled && (y < kPoolTop || below || last_top >= kConvHeight);
}

// Opaque, so that the compiler cannot regroup it and lose Hopper's three-way instruction.
inline int Max3(int a, int b, int c) {
  asm("{ .reg .s32 t; max.s32 t, %0, %1; max.s32 %0, t, %2; }" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A quad of threads holds two neighbouring columns of the strip. `conv_top` and `conv_left` place
// the patch on the convolution's output; `row` and `column` place the strip on the kernel's.
inline void ConvolveStrip(const unsigned* patch, const Filters& filters, const KernelParams& params,
                          const Finisher<kVector>& finisher, int conv_top, int conv_left, int strip,
                          int image, int row, int column, int channel) {
  const int quad = threadIdx.x % 32 / 4;
  const unsigned* columns[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    // A column outside repeats the nearest one inside, which changes no maximum.
    const int x = min(max(conv_left + strip * kStripStep + 2 * quad + i, 0), kConvWidth - 1);
    columns[i] = patch + (x - conv_left) * WindowX::kStride + threadIdx.x % 4;
  }
  auto store = [&](const int (&sums)[kVector], int y, int x) {
    const auto result = finisher.Finish(sums, params, {});
    if (y < Output::kHeight && x < Output::kWidth && channel < Output::kPaddedChannels) {
      Output::Store(params.output, image * Output::kPixels + y * Output::kWidth + x, channel,
                    result);
    }
  };
  unsigned lines[kPatchHeight][4];
  int rows[kConvRows][2][kVector];
#pragma unroll
  for (int y = 0; y < kConvRows; ++y) {
    const int top = y * WindowY::kStride, end = top + WindowY::kSize;
#pragma unroll
    for (int line = y ? max(top, end - WindowY::kStride) : 0; line < end; ++line) {
#pragma unroll
      for (int i = 0; i < 4; ++i) lines[line][i] = columns[i % 2][line * kPatchWidth + i / 2 * 4];
    }
    int sums[2 * kVector];
    filters.Multiply(sums, lines + top);
    const bool outside = MayBeOutside(y) && unsigned(conv_top + y) >= kConvHeight;
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i) {
      rows[y][i % 4 / 2][i / 4 * 2 + i % 2] = outside ? kLowest : sums[i];
    }

    if constexpr (!kPooled) {
      store(rows[y][0], row + y, column + 2 * quad);
      store(rows[y][1], row + y, column + 2 * quad + 1);
    } else if (y > 0 && y % 2 == 0) {
      int pooled[kVector];
#pragma unroll
      for (int c = 0; c < kVector; ++c) {
        const int even = Max3(rows[y - 2][0][c], rows[y - 1][0][c], rows[y][0][c]);
        const int odd = Max3(rows[y - 2][1][c], rows[y - 1][1][c], rows[y][1][c]);
        pooled[c] = Max3(even, odd, __shfl_down_sync(~0u, even, 4));
      }
      store(pooled, row + y / 2 - 1, quad < kStripOutputs ? column + quad : Output::kWidth);
    }
  }
}

// Three blocks would spill on Blackwell, and with wgmma where pool windows reach below the image.
constexpr bool kOverhangs =
    kPooled && 2 * KnownOr(Output::kHeight, 2) - KnownOr(kPoolTop, 0) >= KnownOr(kConvHeight, 0);
constexpr int kBlocks = FEATURE_LEVEL >= 100 || (USE_WGMMA && kOverhangs) ? 2 : 3;

// The grid is a multiple of kChannelTiles, so a block keeps its channels.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  __shared__ unsigned patch[kPatchHeight * kPatchWidth];
  ReleaseNextKernel();
  const int warp = threadIdx.x / 32, strip = warp / kWarpsPerStrip;
  const int first_channel =
      blockIdx.x % kChannelTiles * knob::channels + warp % kWarpsPerStrip * 4 * kVector;
  const int channel = first_channel + threadIdx.x % 4 * kVector;
  const Filters filters(params, first_channel);
  const Finisher<kVector> finisher(params, min(channel, Output::kPaddedChannels - kVector));
  ShareTables<Prologue<4>, Epilogue<4>>(params);
  AwaitPreviousKernel();

  const int bands = CeilDiv(Output::kHeight, kBand);
  const int column_tiles = CeilDiv(Output::kWidth, kStrips * kStripOutputs);
  const int tiles = params.batch * bands * column_tiles;
  for (int tile = blockIdx.x / kChannelTiles; tile < tiles; tile += gridDim.x / kChannelTiles) {
    const int image = tile / (bands * column_tiles), row = tile / column_tiles % bands * kBand;
    const int column = tile % column_tiles * kStrips * kStripOutputs;
    const int conv_top = kPooled ? 2 * row - kPoolTop : row;
    const int conv_left = kPooled ? 2 * column - kPoolLeft : column;
    FillPatch(patch, params, image, WindowY::Start(conv_top), WindowX::Start(conv_left));
    __syncthreads();
    ConvolveStrip(patch, filters, params, finisher, conv_top, conv_left, strip, image, row,
                  column + strip * kStripOutputs, channel);
    __syncthreads();
  }
}

}  // namespace ci8
