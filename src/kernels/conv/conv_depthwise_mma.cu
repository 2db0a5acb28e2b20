// Convolution of bytes with one channel a group, on tensor cores, for a stride of 1 and a window 5
// to 7 wide. A row of the left side is eight neighbouring pixels of four channels. The right side
// holds one row of their filters twice, a pixel apart and amid zeros, so the eight columns of the
// result are those channels of two neighbouring outputs.
//
// A warp takes 16 channels. The 16 rows of its instructions are knob::pairs such pairs of outputs,
// in each of as many bands as fit, and a band is knob::rows high. A block has knob::down x
// knob::across warps for each 16 of its knob::channels.
//
// The host defines what staging.cuh needs, with the weights in quads, and the knobs.
#include "staging.cuh"

namespace ci8 {

constexpr int kRows = knob::rows, kBands = 16 / knob::pairs, kGroups = knob::channels / 16;
constexpr int kWarpHeight = kBands * kRows, kWarpWidth = 2 * knob::pairs;
constexpr int kThreads = 32 * kGroups * knob::down * knob::across;
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, knob::channels);
constexpr int kPatchHeight = PatchSize<WindowY>(knob::down * kWarpHeight);
constexpr int kPatchWidth = PatchSize<WindowX>(knob::across * kWarpWidth);
// With room for the last row to be read past its end, and the groups on different banks.
constexpr int kPlaneWords = (CeilDiv(kPatchHeight * kPatchWidth, 8) + 1) * 8 + 8 / kGroups;

// A group has four planes. Plane p has its channels 2p, 2p + 1, 2p + 8 and 2p + 9, which leaves a
// thread with the sums of eight consecutive ones.
using Planes = unsigned[4][kPlaneWords];

struct Staged {
  uint2 filters[WindowY::kSize][knob::channels];  // the taps of a row, and zeros
  Planes groups[kGroups];
};

inline void StageFilters(Staged& staged, const KernelParams& params, int first_channel) {
  static_assert(Layout().Quads() == 2 && WindowX::kSize < 8);
  constexpr int kRowsPerPass = kThreads / knob::channels;
  const int own = threadIdx.x % knob::channels;
  const auto* quads = reinterpret_cast<const unsigned*>(params.weights) +
                      min(first_channel + own, Output::kPaddedChannels - 1);
#pragma unroll
  for (int first = 0; first < WindowY::kSize; first += kRowsPerPass) {
    const int y = min(first + int(threadIdx.x) / knob::channels, WindowY::kSize - 1);
    const unsigned* row = quads + 2 * y * Output::kPaddedChannels;
    staged.filters[y][own] = {__ldg(row), __ldg(row + Output::kPaddedChannels)};
  }
}

// Where in a warp's tile one of the 16 rows starts. Those left over repeat the last band.
inline int Down(unsigned row) { return min(int(row / knob::pairs), kBands - 1) * kRows; }
inline int Across(unsigned row) { return row % knob::pairs * 2; }

// `corner` is the first pixel of the patch that the warp sees.
inline void Multiply(int (&sums)[4][kRows][4], const Staged& staged, int group, int corner) {
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  // A thread's column is one channel of a plane, for the left or the right output.
  const int slot = quad % 4, channel = 16 * group + slot / 2 * 8 + slot % 2;
  unsigned selectors[2];
  const unsigned* starts[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    // Byte 7 of a filter's row is zero. It fills the other slots, and stands for tap -1.
    const int tap = (member + 4 * i - quad / 4) & 7;
    selectors[i] = 0x7777 ^ (7 ^ tap) << 4 * slot;
    const int row = quad + 8 * i;
    starts[i] = staged.groups[group][0] + corner + Down(row) * kPatchWidth + Across(row) + member;
  }
#pragma unroll
  for (int plane = 0; plane < 4; ++plane) {
    unsigned b[WindowY::kSize][2];
#pragma unroll
    for (int y = 0; y < WindowY::kSize; ++y) {
      const uint2 taps = staged.filters[y][channel + 2 * plane];
      b[y][0] = __byte_perm(taps.x, taps.y, selectors[0]);
      b[y][1] = __byte_perm(taps.x, taps.y, selectors[1]);
    }
#pragma unroll
    for (int y = 0; y < PatchSize<WindowY>(kRows); ++y) {
      const int line = plane * kPlaneWords + y * kPatchWidth;
      const unsigned a[4] = {starts[0][line], starts[1][line], starts[0][line + 4],
                             starts[1][line + 4]};
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const int tap = y - row;
        if (tap >= 0 && tap < WindowY::kSize) Mma(sums[plane][row], a, b[tap][0], b[tap][1]);
      }
    }
  }
}

// The warp's tile starts at `top`, `left`.
inline void Store(const int (&sums)[4][kRows][4], const KernelParams& params,
                  const Finisher<8>& finisher, int image, int top, int left, int channel) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own_row = threadIdx.x % 32 / 4 + 8 * half;
    const int y = top + Down(own_row), x = left + Across(own_row) + threadIdx.x % 4 / 2;
    if (own_row >= kBands * knob::pairs || x >= Output::kWidth) continue;
#pragma unroll
    for (int down = 0; down < kRows; ++down) {
      if (Output::kHeight % kWarpHeight && y + down >= Output::kHeight) break;
      int own[8];
#pragma unroll
      for (int c = 0; c < 8; ++c) own[c] = sums[c / 2][down][2 * half + c % 2];
      const int row = image * Output::kPixels + (y + down) * Output::kWidth + x;
      Finisher<8>::Operands operands;
      operands.Load(params, row, channel);
      finisher.Store(own, params, operands, row, channel);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, CeilDiv(kRows >= 4 ? 384 : 512, kThreads))
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ Staged shared[];
  Staged& staged = shared[0];
  ReleaseNextKernel();
  const unsigned block = params.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const ImageTile<knob::down * kWarpHeight, knob::across * kWarpWidth> tile(block / kChannelTiles);
  const int first_channel = block % kChannelTiles * knob::channels;
  const int group = threadIdx.x / 32 % kGroups, member = threadIdx.x / 32 / kGroups;
  const int channel = first_channel + 16 * group + threadIdx.x % 2 * 8;
  StageFilters(staged, params, first_channel);
  const Finisher<8> finisher(params, min(channel, Output::kPaddedChannels - 8));
  ShareTables<Prologue<4>, Epilogue<4>>(params);
  AwaitPreviousKernel();
  StagePatch<kPatchHeight, kPatchWidth, kGroups, 16, kThreads>(
      params, tile, first_channel, [&](int pixel, int pack, const auto& values) {
#pragma unroll
        for (int plane = 0; plane < 4; ++plane) {
          staged.groups[pack][plane][pixel] = __byte_perm(
              values.word[plane / 2], values.word[plane / 2 + 2], plane % 2 ? 0x7632 : 0x5410);
        }
      });
  __syncthreads();

  const int y = member / knob::across * kWarpHeight, x = member % knob::across * kWarpWidth;
  if (tile.y + y >= Output::kHeight || tile.x + x >= Output::kWidth ||
      channel >= Output::kPaddedChannels) {
    return;
  }
  int sums[4][kRows][4] = {};
  Multiply(sums, staged, group, y * kPatchWidth + x);
  Store(sums, params, finisher, tile.image, tile.y + y, tile.x + x, channel);
}

}  // namespace ci8
