// The stem's weights, and their product with a strip of pixels. A thread gets kVector channels of
// two columns, in the order in which matrix instructions leave them.
#pragma once

#include "conv.cuh"
#if USE_WGMMA
#include "hopper.cuh"
#endif

namespace ci8 {

constexpr int kVector = USE_WGMMA ? 16 : Min(knob::channels / 4, 8);

// Where products are dear, a pixel's spare fourth byte takes the first channel of the pixel below.
// Every odd line is then left with two bytes a pixel, and needs half an instruction.
constexpr bool kPairsLines = FEATURE_LEVEL < 90 && Input::kChannels <= 3 &&
                             WindowY::kStride % 2 == 0 && WindowX::kStride % 2 == 0;
constexpr bool IsHalfLine(int line) { return kPairsLines && line % 2; }

inline unsigned WithFirstOf(unsigned pixel, unsigned below) {
  return __byte_perm(pixel, below, 0x4210);
}

// The four channels of one tap, or zeros beyond the filter's width.
inline unsigned FilterWord(const KernelParams& params, int first_channel, int column, int y,
                           int x) {
  const int channel =
      min(first_channel + ChannelOfColumn<kVector>(column), Output::kPaddedChannels - 1);
  const int8* tap = params.weights + channel * kDepth + (y * WindowX::kSize + x) * kTapDepth;
  return x < WindowX::kSize ? *reinterpret_cast<const unsigned*>(tap) : 0;
}

#if USE_WGMMA

// 64 channels in shared memory, for a block of one warpgroup. The block must meet at a barrier
// before it multiplies.
struct Filters {
  static constexpr int kRowWords = 64 * 8;
  unsigned long long descriptor;

  Filters(const KernelParams& params, int first_channel) {
    __shared__ __align__(256) unsigned words[WindowY::kSize * kRowWords];
#pragma unroll
    for (int pass = 0; pass < WindowY::kSize * kRowWords / 128; ++pass) {
      const unsigned i = pass * 128 + threadIdx.x;
      const unsigned swizzled = i ^ i / 32 % 2 * 4;
      words[swizzled] = FilterWord(params, first_channel, i / 8 % 64, i / kRowWords, i % 8);
    }
    FenceAsyncProxy();
    descriptor = MatrixDescriptor<32>(SharedAddress(words));
  }

  void Start(int (&sums)[32], const unsigned (*lines)[4]) const {
    BeginWgmmas();
#pragma unroll
    for (int y = 0; y < WindowY::kSize; ++y)
      Wgmma(sums, lines[y], descriptor + y * kRowWords / 4, y);
    CommitWgmmas();
  }

  template <int kStillRunning>
  void Await(int (&sums)[32]) const {
    AwaitWgmmas<kStillRunning>();
    Pin(sums);
  }
};

#else

// 16 or 32 channels in a warp's registers.
struct Filters {
  static constexpr int kBlocks = kVector / 2;
  unsigned words[WindowY::kSize][kBlocks][2];

  Filters(const KernelParams& params, int first_channel) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kVector * WindowY::kSize; ++i) {
      const int y = i / kVector, block = i / 2 % kBlocks;
      auto tap = [&](int y, int x) {
        return FilterWord(params, first_channel, block * 8 + lane / 4, y, x);
      };
      const int x = i % 2 * 4 + lane % 4;
      unsigned& word = words[y][block][i % 2];
      word = IsHalfLine(y) ? __byte_perm(tap(y, 2 * x), tap(y, 2 * x + 1), 0x6521) : tap(y, x);
      if (IsHalfLine(y + 1) && y + 1 < WindowY::kSize) word = WithFirstOf(word, tap(y + 1, x));
    }
  }

  void Start(int (&sums)[2 * kVector], const unsigned (*lines)[4]) const {
    int blocks[kBlocks][4] = {};
#pragma unroll
    for (int i = 0; i < kBlocks * WindowY::kSize; ++i) {
      const int y = i / kBlocks, block = i % kBlocks;
      if (IsHalfLine(y)) {
        MultiplyAddHalf<Input::Element>(blocks[block], lines[y], words[y][block][0]);
      } else {
        Mma(blocks[block], lines[y], words[y][block][0], words[y][block][1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kVector; ++i) sums[i] = blocks[i / 4][i % 4];
  }

  template <int>
  void Await(int (&)[2 * kVector]) const {}
};

#endif

}  // namespace ci8
