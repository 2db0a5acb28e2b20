// What the kernels for one channel a group share: a thread sums four channels of a tile of
// knob::rows x knob::columns outputs. Weights are in quads.
#pragma once

#include "conv.cuh"

namespace ci8 {

constexpr int kRows = knob::rows, kColumns = knob::columns;
constexpr int kQuads = Layout().Quads(), kVectors = Output::kPaddedChannels / 4;
constexpr int kQuadChunks = sizeof(Weight), kRowChunks = kQuads * kQuadChunks;
constexpr int kFilterChunks = WindowY::kSize * kRowChunks;

using Pixel = Pack<Input::Element, 4>;
using FilterRow = uint4[kRowChunks];  // of four channels

inline const uint4* FilterChunk(const KernelParams& params, int vector, int chunk) {
  const int quad = chunk / kQuadChunks * kVectors + vector;
  return reinterpret_cast<const uint4*>(params.weights) +
         (quad * kQuadChunks + chunk % kQuadChunks);
}

// From the first input that a tile sees, to the one that an output's tap sees.
template <class Window>
constexpr int Offset(int output, int tap) {
  return output * Window::kStride + tap * Window::kDilation;
}

// One of the (output, tap) pairs of an axis stands for all that see the same input.
template <class Window>
constexpr int FirstToSee(int output, int tap) {
  for (int other = 0; other < output; ++other) {
    const int distance = Offset<Window>(output - other, tap);
    if (distance % Window::kDilation == 0 && distance / Window::kDilation < Window::kSize) {
      return other * Window::kSize + distance / Window::kDilation;
    }
  }
  return output * Window::kSize + tap;
}

inline uint4 Transpose(unsigned a, unsigned b, unsigned c, unsigned d, int pixels) {
  if (pixels == 1) return {a, a >> 8, a >> 16, a >> 24};
  const unsigned low = __byte_perm(a, b, 0x5140), high = __byte_perm(a, b, 0x7362);
  if (pixels <= 3) {
    return {__byte_perm(low, c, 0x0410), __byte_perm(low, c, 0x0532), __byte_perm(high, c, 0x0610),
            __byte_perm(high, c, 0x0732)};
  }
  const unsigned next_low = __byte_perm(c, d, 0x5140), next_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(low, next_low, 0x5410), __byte_perm(low, next_low, 0x7632),
          __byte_perm(high, next_high, 0x5410), __byte_perm(high, next_high, 0x7632)};
}

// Lines hold the inputs of one row that a tile sees, by column and tap.
using Pixels = Pixel[kColumns * WindowX::kSize];

// Regroups four pixels of four channels into a word for each channel, so that one dp4a multiplies
// four taps.
struct ByteLine {
  uint4 quads[kColumns][kQuads];

  explicit ByteLine(const Pixels& pixels) {
#pragma unroll
    for (int i = 0; i < kColumns * kQuads; ++i) {
      const int tap = i % kQuads * 4, taps = Min(WindowX::kSize - tap, 4);
      const Pixel* four = pixels + i / kQuads * WindowX::kSize + tap;
      quads[i / kQuads][i % kQuads] =
          Transpose(four[0].word[0], four[Min(1, taps - 1)].word[0], four[Min(2, taps - 1)].word[0],
                    four[taps - 1].word[0], taps);
    }
  }

  void Multiply(int (&sums)[kColumns][4], const FilterRow& filter) const {
    using T = Input::Element;
#pragma unroll
    for (int i = 0; i < kColumns * kQuads; ++i) {
      const uint4 x = quads[i / kQuads][i % kQuads], w = filter[i % kQuads];
      int (&four)[4] = sums[i / kQuads];
      four[0] = Dot4<T>(x.x, w.x, four[0]), four[1] = Dot4<T>(x.y, w.y, four[1]);
      four[2] = Dot4<T>(x.z, w.z, four[2]), four[3] = Dot4<T>(x.w, w.w, four[3]);
    }
  }
};

struct FloatLine {
  const Pixels& pixels;

  void Multiply(float (&sums)[kColumns][4], const FilterRow& filter) const {
#pragma unroll
    for (int tap = 0; tap < WindowX::kSize; ++tap) {
      const auto quad = Pack<Weight, 16>::Load(filter + tap / 4 * kQuadChunks);
#pragma unroll
      for (int i = 0; i < kColumns * 4; ++i) {
        float& sum = sums[i / 4][i % 4];
        sum = fmaf(pixels[i / 4 * WindowX::kSize + tap].Float(i % 4),
                   quad.Float(i % 4 * 4 + tap % 4), sum);
      }
    }
  }
};

using Sums = Sum[kRows][kColumns][4];

// The sums start from the corrections for a zero point, so finishing need not add them.
struct TileFinisher : Finisher<4, false> {
  Pack<int32, 4> start = {};

  TileFinisher(const KernelParams& params, int channel) : Finisher(params, channel) {
    if constexpr (kHasZeroPoint) start = start.Load(params.corrections + channel);
  }

  void Start(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kRows * kColumns * 4; ++i)
      sums[i / 4 / kColumns][i / 4 % kColumns][i % 4] = int(start.word[i % 4]);
  }
};

// `line_at(down)(across)` gives the input at that distance from the first that the tile sees. It is
// called once for each.
template <class LineAt>
void SumTile(Sums& sums, const FilterRow* filter, LineAt line_at) {
#pragma unroll
  for (int i = 0; i < kRows * WindowY::kSize; ++i) {
    if (FirstToSee<WindowY>(i / WindowY::kSize, i % WindowY::kSize) != i) continue;
    const int down = Offset<WindowY>(i / WindowY::kSize, i % WindowY::kSize);
    const auto read = line_at(down);
    Pixels pixels;
#pragma unroll
    for (int j = 0; j < kColumns * WindowX::kSize; ++j) {
      const int column = j / WindowX::kSize, tap = j % WindowX::kSize;
      const int first = FirstToSee<WindowX>(column, tap);
      pixels[j] = first < j ? pixels[first] : read(Offset<WindowX>(column, tap));
    }
    const Either<kFloatInput, FloatLine, ByteLine>::Type line{pixels};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int distance = down - row * WindowY::kStride, tap = distance / WindowY::kDilation;
      if (distance >= 0 && distance % WindowY::kDilation == 0 && tap < WindowY::kSize) {
        line.Multiply(sums[row], filter[tap]);
      }
    }
  }
}

// The tile starts at `y`, `x`, inside the output.
inline void StoreTile(const Sums& sums, const KernelParams& params, const TileFinisher& finisher,
                      int image, int y, int x, int channel) {
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int down = y + i / kColumns, across = x + i % kColumns;
    if ((Output::kHeight % kRows && down >= Output::kHeight) ||
        (Output::kWidth % kColumns && across >= Output::kWidth)) {
      continue;
    }
    const int row = image * Output::kPixels + down * Output::kWidth + across;
    TileFinisher::Operands operands;
    operands.Load(params, row, channel);
    finisher.Store(sums[i / kColumns][i % kColumns], params, operands, row, channel);
  }
}

}  // namespace ci8
