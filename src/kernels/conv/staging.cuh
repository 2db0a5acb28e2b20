// Copies a patch of a convolution's input to shared memory, for windows that read each pixel many
// times. The pointwise layer before the convolution, such as a quantize, runs on the way.
//
// The host defines what conv.cuh needs, and that layer: Prologue<V>, which reads Source.
#pragma once

#include "conv.cuh"

namespace ci8 {

// The inputs along an axis that a run of outputs sees.
template <class Window>
constexpr int PatchSize(int outputs) {
  return (outputs - 1) * Window::kStride + (Window::kSize - 1) * Window::kDilation + 1;
}

// One of the tiles of kHeight x kWidth pixels that cover the output.
template <int kHeight, int kWidth>
struct ImageTile {
  static unsigned Down() { return CeilDiv(Output::kHeight, kHeight); }
  static unsigned Across() { return CeilDiv(Output::kWidth, kWidth); }
  static unsigned PerImage() { return Down() * Across(); }
  int image, y, x;

  explicit ImageTile(unsigned index)
      : image(index / PerImage()),
        y(index / Across() % Down() * kHeight),
        x(index % Across() * kWidth) {}
};

// All kThreads of a block copy the kHeight x kWidth pixels that a tile sees, from `first_channel`
// on. A pixel comes in kPacks packs of V channels, and `put(pixel, pack, values)` stores each.
template <int kHeight, int kWidth, int kPacks, int V, int kThreads, class Tile, class Put>
void StagePatch(const KernelParams& params, const Tile& tile, int first_channel, Put put) {
  static_assert(kThreads % kPacks == 0);
  __builtin_assume(threadIdx.x < kThreads);
  using Loaded = Pack<Source::Element, V>;
  constexpr unsigned kPixels = kHeight * kWidth, kPixelsPerPass = kThreads / kPacks;
  constexpr int kPasses = CeilDiv(kPixels, kPixelsPerPass);
  // The loads of several passes are in flight at once.
  constexpr int kRounds = CeilDiv(kPasses, Min(56 / Loaded::kWords, 14));
  constexpr int kInFlight = CeilDiv(kPasses, kRounds);
  constexpr int kPixelStride = Source::kStorage == kNchw ? 1 : Source::kPitch;

  const int pack = threadIdx.x % kPacks, wanted = first_channel + pack * V;
  const int top = WindowY::Start(tile.y), left = WindowX::Start(tile.x);
  const unsigned height = wanted < Input::kPaddedChannels ? Input::kHeight : 0;
  const int channel = kPacks == 1 || height ? wanted : 0;
  // An aligned load has no use for its channel, so that goes into the address once.
  const int skipped = Source::kStorage == kArena ? channel : 0;
  const auto* image = static_cast<const Source::Element*>(params.input) +
                      Source::Index(tile.image * Source::kPixels, skipped);
  asm("" : "+l"(image));  // or its terms are added again for each pixel
  __builtin_assume(__isGlobal(image));
  typename Prologue<V>::Constants constants;
  constants.Load(params, channel);
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    const unsigned first = round * kInFlight * kPixelsPerPass + threadIdx.x / kPacks;
    Loaded loaded[kInFlight];
    bool inside[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned pixel = first + i * kPixelsPerPass;
      const unsigned y = top + pixel / kWidth, x = left + pixel % kWidth;
      inside[i] = pixel < kPixels && y < height && x < Input::kWidth;
      int place = inside[i] ? y * Input::kWidth + x : 0;
      asm("" : "+r"(place));  // or the choice is made on 64 bits
      loaded[i] =
          Source::template Load<V>(image + int64(place) * kPixelStride, 0, channel - skipped);
    }
    __syncwarp();  // or each load sinks to its use
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned pixel = first + i * kPixelsPerPass;
      auto values = Pack<Input::Element, V>::Filled(PaddingWord(params));
      if (inside[i]) {
        values = ApplyToPack<Prologue<V>, Input::Element>(loaded[i], params, constants, {});
      }
      if (pixel < kPixels) put(pixel, pack, values);
    }
  }
}

}  // namespace ci8
