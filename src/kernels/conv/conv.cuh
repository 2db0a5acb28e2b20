// What the convolution kernels share. They see a convolution as a matrix product: a row of the
// left side is one output pixel's patch of the input, kDepth elements in the order tap, channel.
//
// The host defines Input, Output, WindowY, WindowX, Epilogue<V>, kHasZeroPoint and Layout().
#pragma once

#include "mma.cuh"
#include "output.cuh"

namespace ci8 {

constexpr int kTaps = WindowY::kSize * WindowX::kSize;
constexpr int kTapDepth = Layout().tap_depth, kDepth = kTaps * kTapDepth;
constexpr bool kPadded = WindowY::kPadded || WindowX::kPadded;
constexpr bool kSignedInput = kSame<Input::Element, int8>, kFloatInput = kIsFloat<Input::Element>;
constexpr int kChunkDepth = 16 / sizeof(Input::Element);  // a chunk is 16 bytes

using Sum = Either<kFloatInput, float, int>::Type;
using Weight = Either<kFloatInput, Input::Element, int8>::Type;

// Those of one filter, in a layout of groups or bands.
inline const Weight* WeightsOf(const KernelParams& params, int filter) {
  return reinterpret_cast<const Weight*>(params.weights) + int64(filter) * kDepth;
}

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

  // The chunk from depth k on.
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

  Pack<Output::Element, V> Finish(const Sum (&sums)[V], const KernelParams& params,
                                  const Operands& operands) const {
    Sum values[V];
#pragma unroll
    for (int i = 0; i < V; ++i)
      values[i] = kCorrects ? sums[i] + int(corrections.word[i]) : sums[i];
    return Epilogue<V>::template Apply<Output::Element>(values, params, constants, operands);
  }

  void Store(const Sum (&sums)[V], const KernelParams& params, const Operands& operands, int row,
             int channel) const {
    StoreOutput<Output>(params, row, channel, Finish(sums, params, operands));
  }
};

// A matrix instruction leaves a thread with 2 of every 8 columns. With weights taken in this
// order, its V columns of a block of 4V are consecutive channels, and go out in one store.
template <int V>
constexpr int ChannelOfColumn(int column) {
  return column / (4 * V) * (4 * V) + column % 8 / 2 * V + column % (4 * V) / 8 * 2 + column % 2;
}

// Where a thread reads the operands of its V channels, since a tile may pass the last channel.
template <int kTileChannels, int V>
inline int ReadableChannel(int first) {
  return Output::kPaddedChannels % kTileChannels ? min(first, Output::kPaddedChannels - V) : first;
}

// Adds 16 rows of the input times 8 channels to a warp's sums.
inline void Mma(Sum (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  MultiplyAdd<Input::Element>(sums, a, b0, b1);
}

}  // namespace ci8
