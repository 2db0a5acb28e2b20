// How conv_stack.cu moves a tile's tensors between global and shared memory.
#pragma once

#include "copies.cuh"

namespace ci8 {

constexpr int kTileRows = knob::rows, kWarps = knob::warps, kThreads = 32 * kWarps;
constexpr int kCluster = knob::cluster;

inline int Rank() { return blockIdx.x % kCluster; }

// Some consecutive pixels of the output. `count` is less than kTileRows only in the last tile.
struct Tile {
  unsigned first;
  int count;
};

// Calls `move(row, channel)` for each chunk in kRows rows of kChannels. A thread keeps its channel.
template <int kRows, int kChannels, class Move>
void ForChunks(int rows, int channels, Move move) {
  constexpr int kChunks = kChannels / 16, kRowsAtOnce = kThreads / kChunks;
  const int channel = threadIdx.x % kChunks * 16, own_row = threadIdx.x / kChunks;
  if (own_row >= kRowsAtOnce || channel >= channels) return;
  constexpr int kPasses = CeilDiv(kRows, kRowsAtOnce);
#pragma unroll(kPasses <= 8 ? kPasses : 4)
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = own_row + pass * kRowsAtOnce;
    if (row < rows) move(row, channel);
  }
}

template <class Layer>
struct Traffic {
  using Input = typename Layer::Input;
  using Output = typename Layer::Output;
  using WindowY = typename Layer::WindowY;
  using WindowX = typename Layer::WindowX;
  static constexpr StackLayer kPlan = Layer::kPlan;
  static constexpr int kTaps = WindowY::kSize * WindowX::kSize;
  static constexpr int kSourcePitch = OddPitch(kPlan.source_channels);
  static constexpr int kPitch = OddPitch(kPlan.slice), kSliceBytes = kTileRows * kPitch;
  // A row of the zero point, for taps outside the image.
  static constexpr int kPaddingAt = kPlan.source_at + kPlan.fetched_rows * kSourcePitch;

  static int FirstChannel() { return Rank() * kPlan.slice; }
  static int OwnResultAt() { return kPlan.result_at + kPlan.shares_result * Rank() * kSliceBytes; }

  // In pixels, from a window's first tap.
  static constexpr int TapOffset(int y, int x) {
    return y * WindowY::kDilation * Input::kWidth + x * WindowX::kDilation;
  }

  // The input pixel of a row's first tap, which may be outside.
  static int Corner(unsigned row) {
    if constexpr (WindowY::kStride * WindowX::kStride == 1 && Input::kWidth == Output::kWidth &&
                  Input::kHeight == Output::kHeight) {
      return row + WindowY::Start(0) * Input::kWidth + WindowX::Start(0);
    }
    const int y = WindowY::Start(row % Output::kPixels / Output::kWidth);
    return (row / Output::kPixels * Input::kHeight + y) * Input::kWidth +
           WindowX::Start(row % Output::kWidth);
  }

  // A bit for each tap.
  static unsigned TapsInside(unsigned row) {
    const int top = WindowY::Start(row % Output::kPixels / Output::kWidth);
    const int left = WindowX::Start(row % Output::kWidth);
    unsigned across = 0, taps = 0;
#pragma unroll
    for (int x = 0; x < WindowX::kSize; ++x)
      across |= (unsigned(left + x * WindowX::kDilation) < Input::kWidth) << x;
#pragma unroll
    for (int y = 0; y < WindowY::kSize; ++y) {
      if (unsigned(top + y * WindowY::kDilation) < Input::kHeight)
        taps |= across << y * WindowX::kSize;
    }
    return taps;
  }

  // Starts the copies of what no earlier layer hands on, as one group. A window's input is one run
  // of pixels, from the tile's first tap to its last.
  template <bool kIsFirstRead = false>
  static void Fetch(const KernelParams& params, char* shared, const Tile& tile) {
    const unsigned base = SharedAddress(shared);
    const int skipped = kPlan.depthwise ? FirstChannel() : 0;
    const char* input = static_cast<const char*>(params.layers[Layer::kIndex].input) + skipped;
    auto copy = [&](int row, int pixel, int channel) {
      CopyChunk(base + kPlan.source_at + row * kSourcePitch + channel,
                input + Input::Index(pixel, channel));
    };
    if constexpr (kTaps > 1) {
      const int corner = Corner(tile.first);
      const int end = min(Corner(tile.first + tile.count - 1) + 1 +
                              TapOffset(WindowY::kSize - 1, WindowX::kSize - 1),
                          params.batch * Input::kPixels);
      static_assert(kTileRows <= kThreads);
      if (const int row = kThreads - 1 - threadIdx.x; row < kTileRows) {
        reinterpret_cast<uint2*>(shared + kPlan.places_at)[row] = {
            unsigned(Corner(tile.first + row) - corner) * kSourcePitch,
            row < tile.count ? TapsInside(tile.first + row) : 0};
      }
      if constexpr (kIsFirstRead) AwaitPreviousKernel();
      ForChunks<kPlan.fetched_rows, kPlan.source_channels>(
          end - corner, Input::kPaddedChannels - skipped, [&](int row, int channel) {
            if (corner + row >= 0) copy(row, corner + row, channel);
          });
    } else if constexpr (kPlan.fetched_rows != 0) {
      if constexpr (kIsFirstRead) AwaitPreviousKernel();
      ForChunks<kTileRows, kPlan.source_channels>(
          tile.count, Input::kPaddedChannels,
          [&](int row, int channel) { copy(row, Corner(tile.first + row), channel); });
    }
    if constexpr (kPlan.fetches_skip) {
      const char* skip = static_cast<const char*>(params.steps[kPlan.skip_step].first_array) +
                         Layer::Skip::Index(tile.first, FirstChannel());
      ForChunks<kTileRows, kPlan.slice>(tile.count, Output::kPaddedChannels - FirstChannel(),
                                        [&](int row, int channel) {
                                          CopyChunk(base + kPlan.skip_at + row * kPitch + channel,
                                                    skip + row * Layer::Skip::kPitch + channel);
                                        });
    }
    CommitChunks();
  }

  // Gives this block's slice to the others of its cluster.
  static void Share(char* shared, Barrier received) {
    if (threadIdx.x % 32 != 0) return;
    for (unsigned peer = 1 + threadIdx.x / 32; peer < kCluster; peer += kWarps) {
      SendBytes((Rank() + peer) % kCluster, SharedAddress(shared) + OwnResultAt(), kSliceBytes,
                received);
    }
  }

  static void Store(const KernelParams& params, const char* shared, const Tile& tile) {
    ForChunks<kTileRows, kPlan.slice>(
        tile.count, Output::kPaddedChannels - FirstChannel(), [&](int row, int channel) {
          Output::Store(params.layers[Layer::kIndex].output, tile.first + row,
                        FirstChannel() + channel,
                        Pack<typename Output::Element, 16>::Load(shared + OwnResultAt() +
                                                                 row * kPitch + channel));
        });
  }
};

}  // namespace ci8
