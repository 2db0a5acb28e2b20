// What the convolution kernels share. They see a convolution as a matrix product: a row of the
// left side is one output pixel's patch of the input, kDepth elements in the order tap, channel.
//
// The host defines Input, Output, WindowY, WindowX, Epilogue<V>, kHasZeroPoint and Layout().
#pragma once

#include "output.cuh"

namespace ci8 {

constexpr int kTaps = WindowY::kSize * WindowX::kSize;
constexpr int kTapDepth = Layout().tap_depth, kDepth = kTaps * kTapDepth;
constexpr bool kPadded = WindowY::kPadded || WindowX::kPadded;
constexpr bool kSignedInput = kSame<Input::Element, int8>;

inline unsigned PaddingWord(const KernelParams& params) { return kHasZeroPoint ? params.fill : 0; }

// One row of the left side, for the group or band of one filter.
struct Patch {
  int pixel, y, x;  // of its first tap, which may lie in the padding
  int start;        // its first channel

  Patch() = default;
  Patch(unsigned row, int filter) : start(Layout().Start(filter)) {
    y = WindowY::Start(row % Output::kPixels / Output::kWidth);
    x = WindowX::Start(row % Output::kWidth);
    pixel = (row / Output::kPixels * Input::kHeight + y) * Input::kWidth + x;
  }

  bool Inside(unsigned k) const {
    return !kPadded ||
           (unsigned(y + Down(k)) < Input::kHeight && unsigned(x + Across(k)) < Input::kWidth);
  }

  const Input::Element* Address(const KernelParams& params, unsigned k) const {
    const int tap = pixel + Down(k) * Input::kWidth + Across(k);
    return static_cast<const Input::Element*>(params.input) + int64(tap) * Input::kPitch +
           (start + k % kTapDepth);
  }

  // Sixteen bytes from depth k on.
  uint4 Load(const KernelParams& params, unsigned k) const {
    const unsigned padding = PaddingWord(params);
    return Inside(k) ? *reinterpret_cast<const uint4*>(Address(params, k))
                     : uint4{padding, padding, padding, padding};
  }

 private:
  static int Down(unsigned k) { return k / kTapDepth / WindowX::kSize * WindowY::kDilation; }
  static int Across(unsigned k) { return k / kTapDepth % WindowX::kSize * WindowX::kDilation; }
};

// Turns the sums of V channels into output, for any number of rows.
template <int V, bool kCorrects = kHasZeroPoint>
struct Finisher {
  using Operands = typename Epilogue<V>::Operands;
  typename Epilogue<V>::Constants constants;
  Pack<int32, V> corrections;

  Finisher() = default;
  Finisher(const KernelParams& params, int channel) {
    constants.Load(params, channel);
    if constexpr (kCorrects) corrections = corrections.Load(params.corrections + channel);
  }

  template <class Sum>
  Pack<Output::Element, V> Finish(const Sum (&sums)[V], const KernelParams& params,
                                  const Operands& operands) const {
    Sum values[V];
#pragma unroll
    for (int i = 0; i < V; ++i)
      values[i] = kCorrects ? sums[i] + int(corrections.word[i]) : sums[i];
    return Epilogue<V>::template Apply<Output::Element>(values, params, constants, operands);
  }

  template <class Sum>
  void Store(const Sum (&sums)[V], const KernelParams& params, const Operands& operands, int row,
             int channel) const {
    StoreOutput<Output>(params, row, channel, Finish(sums, params, operands));
  }
};

inline int Dot4(unsigned inputs, unsigned weights, int sum) {
  return Dot4<Input::Element>(inputs, weights, sum);
}

// A matrix instruction leaves a thread with 2 of every 8 columns. With weights taken in this
// order, its V columns of a block of 4V are consecutive channels, and go out in one store.
template <int V>
constexpr int ChannelOfColumn(int column) {
  return column / (4 * V) * (4 * V) + column % 8 / 2 * V + column % (4 * V) / 8 * 2 + column % 2;
}

#define CI8_MMA_16x8x32(types)                                     \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." types               \
      ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define CI8_MMA_8x8x16(types)                                                            \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
      : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])                                 \
      : "r"(a[i]), "r"(i < 2 ? b0 : b1))

// One warp adds 16 rows x 32 bytes times 32 bytes x 8 channels to its sums.
inline void Mma(int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if FEATURE_LEVEL >= 80
  if constexpr (kSignedInput) {
    CI8_MMA_16x8x32("s8.s8");
  } else {
    CI8_MMA_16x8x32("u8.s8");
  }
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kSignedInput) {
      CI8_MMA_8x8x16("s8.s8");
    } else {
      CI8_MMA_8x8x16("u8.s8");
    }
  }
#endif
}

}  // namespace ci8
