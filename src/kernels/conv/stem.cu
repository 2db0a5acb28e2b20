// A network's first convolution, of up to four channels, with the layer that quantizes the image
// before it and, if kPooled, the 3x3 stride-2 max pool after it.
//
// A tile of the image is quantized into shared memory at four bytes a pixel, so eight pixels of a
// filter row make one matrix instruction. Each warp moves down a strip of 16 columns. It pools the
// raw sums: the host has checked that the epilogue never decreases, so the result is the same for
// a quarter of the work.
//
// knob::ahead prefetches a block's next tile. With wgmma it also sums the next row while it pools
// this one, which takes the registers of one block in three.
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
constexpr bool kSumsAhead = knob::ahead && USE_WGMMA;
constexpr int kLowest = -2147483647 - 1;

constexpr int kPixelStride = Source::kStorage == kNchw ? 1 : Source::kPitch;
constexpr int kPlanes = Source::kStorage == kNchw ? Source::kChannels : 1;

inline int Bands() { return CeilDiv(Output::kHeight, kBand); }
inline int ColumnTiles() { return CeilDiv(Output::kWidth, kStrips * kStripOutputs); }

struct Tile {
  int image, row, column;  // on the kernel's output
  int conv_top, conv_left;

  explicit Tile(unsigned index)
      : image(index / (Bands() * ColumnTiles())),
        row(index / ColumnTiles() % Bands() * kBand),
        column(index % ColumnTiles() * kStrips * kStripOutputs),
        conv_top(kPooled ? 2 * row - kPoolTop : row),
        conv_left(kPooled ? 2 * column - kPoolLeft : column) {}

  const Source::Element* Image(const KernelParams& params) const {
    return static_cast<const Source::Element*>(params.input) +
           Source::Index(image * Source::kPixels, 0);
  }
};

// A pixel on its way from memory. Joining its elements would wait for them, so each has a register.
struct Pixel {
  using Four = Pack<Source::Element, 4>;
  static constexpr int kParts = Source::kStorage == kArena ? 1 : Source::kChannels;
  Four parts[kParts];

  void Load(const Source::Element* first) {
    if constexpr (Source::kStorage == kArena) {
      parts[0] = Four::Load(first);
    } else {
#pragma unroll
      for (int c = 0; c < kParts; ++c) parts[c].Read(0, first + Source::Index(0, c));
    }
  }
  Four Joined() const {
    Four four = parts[0];
#pragma unroll
    for (int c = 1; c < kParts; ++c)
      four.word[c * Four::kWords / 4] |= parts[c].word[0] << c * Four::kWords % 4 * 8;
    return four;
  }
};

// Brings a tile's pixels as far as L2. A thread takes one row of one plane.
inline void PrefetchPatch(const KernelParams& params, const Tile& tile) {
  constexpr int kPixelsPerLine = CeilDiv(128 / sizeof(Source::Element), kPixelStride);
  const int y = WindowY::Start(tile.conv_top) + threadIdx.x / kPlanes;
  if (threadIdx.x >= kPlanes * kPatchHeight || unsigned(y) >= Source::kHeight) return;
  const auto* row = tile.Image(params) + Source::Index(y * Source::kWidth, threadIdx.x % kPlanes);
#pragma unroll
  for (int i = 0; i < kPatchWidth + kPixelsPerLine - 1; i += kPixelsPerLine) {
    const int x = WindowX::Start(tile.conv_left) + Min(i, kPatchWidth - 1);
    PrefetchToL2(row + min(max(x, 0), Source::kWidth - 1) * kPixelStride);
  }
}

// A column's pixels come from the top down. `above` keeps one that waits for the next.
inline void PutPixel(unsigned* patch, int y, int x, unsigned pixel, unsigned& above) {
  if (IsHalfLine(y)) {
    patch[(y - 1) * kPatchWidth + x] = WithFirstOf(above, pixel);
    reinterpret_cast<unsigned short*>(patch + y * kPatchWidth)[x] = pixel >> 8;
  } else if (IsHalfLine(y + 1) && y + 1 < kPatchHeight) {
    above = pixel;
  } else {
    patch[y * kPatchWidth + x] = pixel;
  }
}

// A thread takes a column, so that its loads differ by constant offsets and can all be in flight.
inline void FillPatch(unsigned* patch, const KernelParams& params, const Tile& tile) {
  constexpr int kBatch = CeilDiv(kPatchHeight, CeilDiv(kPatchHeight, 72 / Source::kChannels));
  const int top = WindowY::Start(tile.conv_top), left = WindowX::Start(tile.conv_left);
  Prologue<4>::Constants constants;
  constants.Load(params, 0);
#pragma unroll 1
  for (int pass = 0; pass < CeilDiv(kPatchWidth, kThreads); ++pass) {
    const int x = pass * kThreads + threadIdx.x;
    if (x >= kPatchWidth) break;
    const auto* column = tile.Image(params) + int64(top * Source::kWidth + left + x) * kPixelStride;
    const unsigned height = unsigned(left + x) < Source::kWidth ? Source::kHeight : 0;
    unsigned above;
#pragma unroll
    for (int first = 0; first < kPatchHeight; first += kBatch) {
      Pixel pixels[kBatch] = {};
#pragma unroll
      for (int y = first; y < Min(first + kBatch, kPatchHeight); ++y) {
        if (unsigned(top + y) < height)
          pixels[y - first].Load(column + int64(y) * Source::kWidth * kPixelStride);
      }
#pragma unroll
      for (int y = first; y < Min(first + kBatch, kPatchHeight); ++y) {
        const unsigned word = ApplyToPack<Prologue<4>, Input::Element>(pixels[y - first].Joined(),
                                                                       params, constants, {})
                                  .word[0];
        PutPixel(patch, y, x, unsigned(top + y) < height ? word : PaddingWord(params), above);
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

// A quad of threads holds two neighbouring columns of the strip.
inline void ConvolveStrip(const unsigned* patch, const Filters& filters, const KernelParams& params,
                          const Finisher<kVector>& finisher, const Tile& tile, int strip,
                          int channel) {
  const int quad = threadIdx.x % 32 / 4, column = tile.column + strip * kStripOutputs;
  const unsigned *columns[2], *half_columns[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    // A column outside repeats the nearest one inside, which changes no maximum.
    const int x = min(max(tile.conv_left + strip * kStripStep + 2 * quad + i, 0), kConvWidth - 1);
    columns[i] = patch + (x - tile.conv_left) * WindowX::kStride + threadIdx.x % 4;
    half_columns[i] = patch + (x - tile.conv_left) * (WindowX::kStride / 2) + threadIdx.x % 4;
  }
  auto store = [&](const int (&sums)[kVector], int y, int x) {
    auto result = finisher.Finish(sums, params, {});
    Pin(result.word);
    if (y < Output::kHeight && x < Output::kWidth && channel < Output::kPaddedChannels) {
      Output::Store(params.output, tile.image * Output::kPixels + y * Output::kWidth + x, channel,
                    result);
    }
  };
  unsigned lines[kPatchHeight][4];
  auto load_lines = [&](int y) {
    const int top = y * WindowY::kStride, end = top + WindowY::kSize;
#pragma unroll
    for (int line = y ? max(top, end - WindowY::kStride) : 0; line < end; ++line) {
#pragma unroll
      for (int i = 0; i < (IsHalfLine(line) ? 2 : 4); ++i) {
        const unsigned* const* from = IsHalfLine(line) ? half_columns : columns;
        lines[line][i] = from[i % 2][line * kPatchWidth + i / 2 * 4];
      }
    }
  };
  int sums[kConvRows][2 * kVector], rows[kConvRows][2][kVector];
#pragma unroll
  for (int y = 0; y < kConvRows; ++y) {
    if (y == 0 || !kSumsAhead) load_lines(y), filters.Start(sums[y], lines + y * WindowY::kStride);
    if (kSumsAhead && y + 1 < kConvRows) {
      load_lines(y + 1), filters.Start(sums[y + 1], lines + (y + 1) * WindowY::kStride);
      filters.Await<1>(sums[y]);
    } else {
      filters.Await<0>(sums[y]);
    }
    const bool outside = MayBeOutside(y) && unsigned(tile.conv_top + y) >= kConvHeight;
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i) {
      rows[y][i % 4 / 2][i / 4 * 2 + i % 2] = outside ? kLowest : sums[y][i];
    }

    if constexpr (!kPooled) {
      store(rows[y][0], tile.row + y, column + 2 * quad);
      store(rows[y][1], tile.row + y, column + 2 * quad + 1);
    } else if (y > 0 && y % 2 == 0) {
      int pooled[kVector];
#pragma unroll
      for (int c = 0; c < kVector; ++c) {
        const int even = Max3(rows[y - 2][0][c], rows[y - 1][0][c], rows[y][0][c]);
        const int odd = Max3(rows[y - 2][1][c], rows[y - 1][1][c], rows[y][1][c]);
        pooled[c] = Max3(even, odd, __shfl_down_sync(~0u, even, 4));
      }
      store(pooled, tile.row + y / 2 - 1, quad < kStripOutputs ? column + quad : Output::kWidth);
    }
  }
}

// More blocks would spill on Blackwell, and with wgmma where pool windows reach below the image.
constexpr bool kOverhangs =
    kPooled && 2 * KnownOr(Output::kHeight, 2) - KnownOr(kPoolTop, 0) >= KnownOr(kConvHeight, 0);
constexpr int kBlocks =
    FEATURE_LEVEL >= 100 || kSumsAhead || (USE_WGMMA && kOverhangs) ? 2 : 3 + knob::ahead;

// The grid is a multiple of kChannelTiles, so a block keeps its channels.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  __shared__ unsigned patch[kPatchHeight * kPatchWidth];
  ReleaseNextKernel();
  const int tiles = params.batch * Bands() * ColumnTiles(), stride = gridDim.x / kChannelTiles;
  if constexpr (knob::ahead) PrefetchPatch(params, Tile(blockIdx.x / kChannelTiles));
  const int warp = threadIdx.x / 32;
  const int first_channel =
      blockIdx.x % kChannelTiles * knob::channels + warp % kWarpsPerStrip * 4 * kVector;
  const int channel = first_channel + threadIdx.x % 4 * kVector;
  const Filters filters(params, first_channel);
  const Finisher<kVector> finisher(params, min(channel, Output::kPaddedChannels - kVector));
  ShareTables<Prologue<4>, Epilogue<4>>(params);
  if (threadIdx.x == 0) PrefetchUpcoming(params);
  AwaitPreviousKernel();

  for (int index = blockIdx.x / kChannelTiles; index < tiles; index += stride) {
    const Tile tile(index);
    FillPatch(patch, params, tile);
    if (knob::ahead && index + stride < tiles) PrefetchPatch(params, Tile(index + stride));
    __syncthreads();
    ConvolveStrip(patch, filters, params, finisher, tile, warp / kWarpsPerStrip, channel);
    __syncthreads();
  }
}

}  // namespace ci8
