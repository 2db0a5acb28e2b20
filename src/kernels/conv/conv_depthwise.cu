// Convolution with one channel a group. A thread takes four channels of a tile of the output. It
// regroups four pixels of four channels into a word for each channel, so that one dp4a multiplies
// four taps of a filter's row.
//
// The host defines what conv.cuh needs, with the weights in quads, and the knobs.
#include "conv.cuh"

namespace ci8 {

constexpr int kRows = knob::rows, kColumns = knob::columns;
constexpr int kQuads = Layout().Quads(), kVectors = Output::kPaddedChannels / 4;
constexpr int kTilesDown = CeilDiv(Output::kHeight, kRows);
constexpr int kTilesAcross = CeilDiv(Output::kWidth, kColumns);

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

// Whether some tile reaches outside the input at this offset.
template <class Window, int kInput, int kTiles, int kTile>
constexpr bool MayBeOutside(int offset) {
  return offset < Window::kPadBefore || Window::Start((kTiles - 1) * kTile) + offset >= kInput;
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

// The inputs of one row that a tile sees, by column and quad of taps.
struct Line {
  uint4 quads[kColumns][kQuads];

  // `corner` is the address of the tile's first input, which is at `top`, `left`.
  Line(const KernelParams& params, const char* corner, int top, int left, int down) {
    const bool row_inside = !MayBeOutside<WindowY, Input::kHeight, kTilesDown, kRows>(down) ||
                            unsigned(top + down) < Input::kHeight;
    unsigned words[kColumns * WindowX::kSize];
#pragma unroll
    for (int i = 0; i < kColumns * WindowX::kSize; ++i) {
      const int column = i / WindowX::kSize, tap = i % WindowX::kSize;
      const int across = Offset<WindowX>(column, tap), first = FirstToSee<WindowX>(column, tap);
      const bool inside =
          row_inside && (!MayBeOutside<WindowX, Input::kWidth, kTilesAcross, kColumns>(across) ||
                         unsigned(left + across) < Input::kWidth);
      const char* source = corner + (int64(down) * Input::kWidth + across) * Input::kPitch;
      words[i] = first < i ? words[first]
                 : inside  ? *reinterpret_cast<const unsigned*>(source)
                           : PaddingWord(params);
    }
#pragma unroll
    for (int i = 0; i < kColumns * kQuads; ++i) {
      const int tap = i % kQuads * 4, pixels = Min(WindowX::kSize - tap, 4);
      const unsigned* four = words + i / kQuads * WindowX::kSize + tap;
      quads[i / kQuads][i % kQuads] = Transpose(four[0], four[Min(1, pixels - 1)],
                                                four[Min(2, pixels - 1)], four[pixels - 1], pixels);
    }
  }

  void Multiply(int (&sums)[kColumns][4], const uint4 (&filter)[kQuads]) const {
#pragma unroll
    for (int i = 0; i < kColumns * kQuads; ++i) {
      const uint4 x = quads[i / kQuads][i % kQuads], w = filter[i % kQuads];
      int (&four)[4] = sums[i / kQuads];
      four[0] = Dot4(x.x, w.x, four[0]), four[1] = Dot4(x.y, w.y, four[1]);
      four[2] = Dot4(x.z, w.z, four[2]), four[3] = Dot4(x.w, w.w, four[3]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(128)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const unsigned block = params.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int64 thread = int64(block) * blockDim.x + threadIdx.x;
  const unsigned tile = thread / kVectors;
  const int channel = thread % kVectors * 4, image = tile / (kTilesDown * kTilesAcross);
  const int y = tile / kTilesAcross % kTilesDown * kRows, x = tile % kTilesAcross * kColumns;
  uint4 filter[WindowY::kSize][kQuads];
#pragma unroll
  for (int i = 0; i < WindowY::kSize * kQuads; ++i) {
    filter[i / kQuads][i % kQuads] =
        reinterpret_cast<const uint4*>(params.weights)[i * kVectors + channel / 4];
  }
  const Finisher<4> finisher(params, channel);
  const int top = WindowY::Start(y), left = WindowX::Start(x);
  const char* corner =
      static_cast<const char*>(params.input) + channel +
      ((int64(image) * Input::kHeight + top) * Input::kWidth + left) * Input::kPitch;
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();
  if (image >= params.batch) return;

  int sums[kRows][kColumns][4] = {};
#pragma unroll
  for (int i = 0; i < kRows * WindowY::kSize; ++i) {
    if (FirstToSee<WindowY>(i / WindowY::kSize, i % WindowY::kSize) != i) continue;
    const int down = Offset<WindowY>(i / WindowY::kSize, i % WindowY::kSize);
    const Line line(params, corner, top, left, down);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int distance = down - row * WindowY::kStride, tap = distance / WindowY::kDilation;
      if (distance >= 0 && distance % WindowY::kDilation == 0 && tap < WindowY::kSize) {
        line.Multiply(sums[row], filter[tap]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int down = y + i / kColumns, across = x + i % kColumns;
    if ((Output::kHeight % kRows && down >= Output::kHeight) ||
        (Output::kWidth % kColumns && across >= Output::kWidth)) {
      continue;
    }
    const int row = image * Output::kPixels + down * Output::kWidth + across;
    Finisher<4>::Operands operands;
    operands.Load(params, row, channel);
    finisher.Store(sums[i / kColumns][i % kColumns], params, operands, row, channel);
  }
}

}  // namespace ci8
