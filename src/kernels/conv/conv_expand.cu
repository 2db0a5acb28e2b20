// A 1x1 convolution and the depthwise one after it, as in an inverted residual block. The tensor
// between them is the network's widest, and stays in shared memory.
//
// A block keeps knob::channels channels, and loops over tiles of knob::height x knob::width
// outputs. For each it expands a rectangle that lies wholly inside the image and holds all that the
// tile sees. Only at the image's edges do windows reach past it, into margins of the zero point.
//
// The host defines what depthwise.cuh needs, the knobs, and the first layer: Source, Prologue<V>
// and kSourceHasZeroPoint.
#include "copies.cuh"
#include "depthwise.cuh"
#include "shared_constants.cuh"
#include "staging.cuh"

namespace ci8 {

constexpr int kThreads = knob::threads, kSlabs = knob::channels / 16;
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, knob::channels);
constexpr int kHeight = Min(PatchSize<WindowY>(knob::height), Input::kHeight);
constexpr int kWidth = Min(PatchSize<WindowX>(knob::width), Input::kWidth);
constexpr int kPixels = kHeight * kWidth;

// A thread's tile may hang over the output's edge, and so sees further than the padding.
template <class Window>
constexpr int Margins(int outputs) {
  return Window::kPadBefore + Window::kPadAfter + (outputs - 1) * Window::kStride;
}

constexpr int kPlaneWidth = kWidth + Margins<WindowX>(kColumns);
constexpr int kPlanePixels = (kHeight + Margins<WindowY>(kRows)) * kPlaneWidth;
constexpr int kPitch = OddPitch(knob::channels);

// A step is 32 bytes of depth. Weights of zero follow the last channel.
constexpr int kChunks = Source::kPaddedChannels / 16, kSteps = CeilDiv(kChunks, 2);
constexpr int kSourcePitch = OddPitch(Source::kPaddedChannels),
              kFilterPitch = OddPitch(32 * kSteps);

using ExpansionConstants = SharedConstants<FourConstants<Prologue<4>, kSourceHasZeroPoint>, 16>;
using Tile = ImageTile<knob::height, knob::width>;

struct Shared {
  uint4 windows[4 * kSlabs][kFilterChunks | 1];  // the depthwise layer's filters
  char plane[kPlanePixels * kPitch];
  char source[CeilDiv(kPixels, 32) * 32 * kSourcePitch + 16];
  char filters[knob::channels * kFilterPitch];
  char constants[kSlabs * ExpansionConstants::kSlabBytes + 16];
};

// Of the input, for a tile.
struct Rectangle {
  int top, left;

  explicit Rectangle(const Tile& tile)
      : top(min(max(WindowY::Start(tile.y), 0), Input::kHeight - kHeight)),
        left(min(max(WindowX::Start(tile.x), 0), Input::kWidth - kWidth)) {}
};

// In the order that leaves each lane four consecutive channels of a slab.
inline void FetchFilters(Shared& shared, const KernelParams& params, int first_channel) {
  for (unsigned i = threadIdx.x; i < knob::channels * 2 * kSteps; i += kThreads) {
    const unsigned column = i / (2 * kSteps), chunk = i % (2 * kSteps);
    const int filter = min(first_channel + ChannelOfColumn<4>(column), Input::kPaddedChannels - 1);
    char* place = shared.filters + column * kFilterPitch + 16 * chunk;
    if (chunk < kChunks) {
      CopyChunk(SharedAddress(place), params.layers[0].weights + 16 * (filter * kChunks + chunk));
    } else {
      Pack<int8, 16>{}.Store(place);
    }
  }
}

inline void FetchSource(Shared& shared, const KernelParams& params, const Tile& tile) {
  const Rectangle seen(tile);
  const char* corner =
      static_cast<const char*>(params.input) +
      Source::Index(tile.image * Source::kPixels + seen.top * Source::kWidth + seen.left, 0);
#pragma unroll 2
  for (unsigned i = threadIdx.x; i < kPixels * kChunks; i += kThreads) {
    const unsigned pixel = i / kChunks, channel = i % kChunks * 16;
    const unsigned skipped = pixel / kWidth * (Source::kWidth - kWidth);
    CopyChunk(SharedAddress(shared.source + pixel * kSourcePitch + channel),
              corner + Source::Index(pixel + skipped, channel));
  }
}

// A warp expands 32 pixels of the rectangle.
inline void Expand(Shared& shared, const KernelParams& params, unsigned first) {
  const unsigned lane = threadIdx.x % 32;
  const char* pixels = shared.source + (first + lane % 16) * kSourcePitch + lane / 16 * 16;
  const char* filters = shared.filters + (lane / 16 * 8 + lane % 8) * kFilterPitch + (lane & 8) * 2;
  int sums[kSlabs][2][2][4] = {};
#pragma unroll(kSteps <= 6 ? kSteps : 2)
  for (int step = 0; step < kSteps; ++step) {
    unsigned a[2][4], b[4];
    LoadMatrices(a[0], pixels + 32 * step);
    LoadMatrices(a[1], pixels + 32 * step + 16 * kSourcePitch);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      LoadMatrices(b, filters + 32 * step + 16 * slab * kFilterPitch);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        MultiplyAdd<Source::Element>(sums[slab][i / 2][i % 2], a[i / 2], b[i % 2 * 2],
                                     b[i % 2 * 2 + 1]);
      }
    }
  }
  char* places[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned pixel = first + 8 * i + lane / 4;
    constexpr int kCorner = WindowY::kPadBefore * kPlaneWidth + WindowX::kPadBefore;
    places[i] = shared.plane +
                (kCorner + pixel + pixel / kWidth * (kPlaneWidth - kWidth)) * kPitch + lane % 4 * 4;
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const auto constants = ExpansionConstants{shared.constants}.Get(slab, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int *left = sums[slab][i / 2][0] + i % 2 * 2, *right = sums[slab][i / 2][1] + i % 2 * 2;
      const int own[4] = {left[0], left[1], right[0], right[1]};
      auto four = constants.Finish<Input::Element>(own, params, {});
      Pin(four.word);
      if (kPixels % 32 == 0 || first + 8 * i + lane / 4 < kPixels)
        four.Store(places[i] + 16 * slab);
    }
  }
}

// A thread keeps four channels, and takes some of the tile's parts of kRows x kColumns.
inline void Convolve(const Shared& shared, const KernelParams& params, const FilterRow* filter,
                     const TileFinisher& finisher, const Tile& tile, int channel) {
  constexpr unsigned kBlockVectors = 4 * kSlabs, kAcross = knob::width / kColumns;
  const Rectangle seen(tile);
#pragma unroll 1
  for (unsigned part = threadIdx.x / kBlockVectors; part < knob::height / kRows * kAcross;
       part += kThreads / kBlockVectors) {
    const int y = tile.y + part / kAcross * kRows, x = tile.x + part % kAcross * kColumns;
    if (y >= Output::kHeight || x >= Output::kWidth) continue;
    const int first =
        (y * WindowY::kStride - seen.top) * kPlaneWidth + x * WindowX::kStride - seen.left;
    const char* corner = shared.plane + first * kPitch + threadIdx.x % kBlockVectors * 4;
    Sums sums;
    finisher.Start(sums);
    SumTile(sums, filter, [&](int down) {
      const char* line = corner + down * kPlaneWidth * kPitch;
      return [line](int across) { return Pixel::Load(line + across * kPitch); };
    });
    StoreTile(sums, params, finisher, tile.image, y, x, channel);
  }
}

// The grid is a multiple of kChannelTiles.
extern "C" __global__ void __launch_bounds__(kThreads, knob::blocks)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(16) char memory[];
  static_assert(sizeof(Shared) <= kSharedBytes && kThreads % (4 * kSlabs) == 0);
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ReleaseNextKernel();
  const int first_channel = blockIdx.x % kChannelTiles * knob::channels;
  const int wanted = first_channel + threadIdx.x % (4 * kSlabs) * 4;
  const int channel = min(wanted, Output::kPaddedChannels - 4);
  FetchFilters(shared, params, first_channel);
  uint4* window = shared.windows[threadIdx.x % (4 * kSlabs)];
  for (int i = threadIdx.x / (4 * kSlabs); i < kFilterChunks; i += kThreads / (4 * kSlabs))
    CopyChunk(SharedAddress(window + i), FilterChunk(params, channel / 4, i));
  const TileFinisher finisher(params, channel);
  for (int at = 16 * threadIdx.x; at < sizeof shared.plane; at += 16 * kThreads)
    Pack<uint8, 16>::Filled(params.fill).Store(shared.plane + at);
  ExpansionConstants{shared.constants}.Load(params, params.layers[0].corrections, first_channel,
                                            knob::channels, Input::kPaddedChannels,
                                            kThreads - 1 - threadIdx.x);
  ShareTables<Prologue<4>, Epilogue<4>>(params);

  constexpr int kImageTiles =
      CeilDiv(Output::kHeight, knob::height) * CeilDiv(Output::kWidth, knob::width);
  const int tiles = params.batch * kImageTiles, stride = gridDim.x / kChannelTiles;
  auto tile_at = [&](int index) { return Tile(params.backwards ? tiles - 1 - index : index); };
  int index = blockIdx.x / kChannelTiles;
  if (threadIdx.x == 0) PrefetchUpcoming(params);
  AwaitPreviousKernel();
  FetchSource(shared, params, tile_at(index));
  for (; index < tiles; index += stride) {
    CommitChunks();
    AwaitChunks<0>();
    __syncthreads();
#pragma unroll 1
    for (unsigned first = threadIdx.x / 32 * 32; first < kPixels; first += kThreads)
      Expand(shared, params, first);
    __syncthreads();
    if (index + stride < tiles) FetchSource(shared, params, tile_at(index + stride));
    if (channel == wanted)
      Convolve(shared, params, reinterpret_cast<const FilterRow*>(window), finisher, tile_at(index),
               channel);
  }
}

}  // namespace ci8
