// Up to four convolutions of bytes, which hand a tile of pixels on in shared memory:
//
//   window or depthwise ─► [projected skip] ─► 1x1 and skip ─► 1x1
//
// Small layers wait longer for each other than they work, so this pays at small batches. Each layer
// rounds as it does alone. The blocks of a cluster share a tile: each keeps a slice of every
// layer's filters, and sends its part of a result to the others. A block that is alone loops over
// tiles.
//
// The host defines the knobs, kLayers, kAllWeightBytes (of one block), kPartialsAt, and for each
// layer a struct with its types, kIndex, and kPlan. LAYERS lists those.
#include "mma.cuh"
#include "shared_constants.cuh"
#include "stack_fetch.cuh"

namespace ci8 {

inline Barrier WeightsBarrier(const char* shared, int layer) {
  return {SharedAddress(shared) + 16 * layer};
}

// For the other blocks' slices of a layer's result.
inline Barrier ResultBarrier(const char* shared, int layer) {
  return {SharedAddress(shared) + 16 * layer + 8};
}

template <class Layer>
struct Stage : Traffic<Layer> {
  using Moves = Traffic<Layer>;
  using Moves::kPlan, Moves::kTaps, Moves::kSourcePitch, Moves::kPitch;
  using Element = typename Layer::Input::Element;
  using Output = typename Layer::Output;
  using Steps = typename Layer::template Epilogue<4>;
  using Constants = FourConstants<Steps, kPlan.corrects>;
  static constexpr int kRowBlocks = kPlan.row_blocks, kSlabs = kPlan.slabs, kParts = kPlan.parts;
  static constexpr int kRowUnits = kTileRows / 16 / kRowBlocks;
  static constexpr int kUnits = kRowUnits * (kPlan.slice / 16 / kSlabs);
  static constexpr int kAcross = Layer::WindowX::kSize;
  // For each block of rows and slab: two columns of eight, as mma.sync leaves them.
  using Sums = int[kRowBlocks][kSlabs][2][4];

  static SharedConstants<Constants, 16> ConstantsIn(char* shared) {
    return {shared + kPlan.constants_at};
  }

  // By one thread.
  static void StartCopies(const KernelParams& params, char* shared) {
    const Barrier weights = WeightsBarrier(shared, Layer::kIndex);
    const Barrier result = ResultBarrier(shared, Layer::kIndex);
    if constexpr (kPlan.shares_result) result.ArriveExpecting((kCluster - 1) * Moves::kSliceBytes);
    weights.ArriveExpecting(kPlan.weight_bytes);
    CopyBytes(SharedAddress(shared) + kPlan.weights_at,
              params.weights + Rank() * kAllWeightBytes + kPlan.weights_from, kPlan.weight_bytes,
              weights);
  }

  static void Prepare(const KernelParams& params, char* shared) {
    const LayerParams& own = params.layers[Layer::kIndex];
    // Other warps start on each layer, so that their loads overlap.
    ConstantsIn(shared).Load(params, own.corrections, Moves::FirstChannel(), kPlan.slice,
                             Output::kPaddedChannels,
                             (threadIdx.x - 64 * Layer::kIndex) % kThreads);
    Steps::CopyTables(params);
    if (kTaps > 1 && threadIdx.x < kSourcePitch / 16)
      Pack<uint8, 16>::Filled(own.fill).Store(shared + Moves::kPaddingAt + 16 * threadIdx.x);
  }

  // The rows that a lane names to ldmatrix.
  struct Rows {
    unsigned start[kRowBlocks], inside[kRowBlocks], padding;

    Rows(const char* shared, int first, int skipped) {
      const unsigned base = SharedAddress(shared) + skipped;
      padding = base + Moves::kPaddingAt;
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) {
        const unsigned row = first + 16 * m + threadIdx.x % 16;
        uint2 place = {row * kSourcePitch, ~0u};
        if constexpr (kTaps > 1)
          place = reinterpret_cast<const uint2*>(shared + kPlan.places_at)[row];
        start[m] = base + kPlan.source_at + place.x, inside[m] = place.y;
      }
    }
    unsigned At(int m, int tap, int offset) const {
      return kTaps == 1 || inside[m] >> tap & 1 ? start[m] + offset * kSourcePitch : padding;
    }
  };

  static constexpr unsigned kChunks = Layer::Input::kPaddedChannels / 16;
  static constexpr unsigned kSliceChunks = kPlan.source_channels / 16;

  static constexpr unsigned ChunkAt(unsigned chunk) {
    if (kSliceChunks >= kChunks) return 16 * chunk;
    return chunk / kSliceChunks * kTileRows * kSourcePitch + chunk % kSliceChunks * 16;
  }

  static void MultiplyDense(Sums& sums, const char* shared, int first_row, int slab, int part) {
    const Rows rows(shared, first_row, 0);
    const auto* weights = reinterpret_cast<const uint4*>(shared + kPlan.weights_at) +
                          (slab * kTaps * kPlan.steps + part) * 32 + threadIdx.x % 32;
    const unsigned own_chunk = 2 * part + threadIdx.x % 32 / 16;
    constexpr bool kAddsUp = kSliceChunks >= kChunks || kSliceChunks % (2 * kParts) == 0 ||
                             2 * kParts % kSliceChunks == 0;
    constexpr int kDown = kTaps / kAcross;
#pragma unroll(kTaps* kPlan.steps / kParts * kRowBlocks * kSlabs > 72 ? 1 : kDown)
    for (int y = 0; y < kDown; ++y) {
#pragma unroll
      for (int i = 0; i < kAcross * kPlan.steps; i += kParts) {
        const int x = i / kPlan.steps, chunk = i % kPlan.steps * 2;
        // Weights of zero follow the last channel.
        const unsigned offset = kAddsUp && chunk + 2 * kParts <= kChunks
                                    ? ChunkAt(own_chunk) + ChunkAt(chunk)
                                    : ChunkAt(min(own_chunk + chunk, kChunks - 1));
        unsigned a[kRowBlocks][4];
#pragma unroll
        for (int m = 0; m < kRowBlocks; ++m)
          LoadMatrices(a[m], rows.At(m, y * kAcross + x, Moves::TapOffset(y, x)) + offset);
#pragma unroll
        for (int n = 0; n < kSlabs; ++n) {
          const uint4 b = weights[((n * kTaps + y * kAcross) * kPlan.steps + i) * 32];
#pragma unroll
          for (int m = 0; m < kRowBlocks; ++m) {
            MultiplyAdd<Element>(sums[m][n][0], a[m], b.x, b.y);
            MultiplyAdd<Element>(sums[m][n][1], a[m], b.z, b.w);
          }
        }
      }
    }
  }

  // As a product with a diagonal matrix for each tap, which takes a third of dp4a's instructions.
  static void MultiplyDepthwise(Sums& sums, const char* shared, int first_row, int slab) {
    const unsigned lane = threadIdx.x % 32, second = lane / 16;
    Rows rows(shared, first_row, 16 * slab);
#pragma unroll
    for (unsigned& inside : rows.inside) inside >>= second;
    const auto* weights = reinterpret_cast<const uint2*>(shared + kPlan.weights_at) +
                          slab * kPlan.steps * 4 + lane % 4;
    const unsigned own = lane % 4 == lane / 8 ? 0xFF << lane / 4 % 2 * 8 : 0;
    auto offset_of = [](int tap) { return Moves::TapOffset(tap / kAcross, tap % kAcross); };
#pragma unroll
    for (int step = 0; step < kPlan.steps; ++step) {
      const int offset = second ? offset_of(2 * step + 1) : offset_of(2 * step);
#pragma unroll
      for (int n = 0; n < kSlabs; ++n) {
        const uint2 b = weights[(n * kPlan.steps + step) * 4];
#pragma unroll
        for (int m = 0; m < kRowBlocks; ++m) {
          unsigned a[4];
          LoadMatrices(a, rows.At(m, 2 * step, offset) + 16 * n);
          MultiplyAdd<Element>(sums[m][n][0], a, b.x & own, b.y & own);
          MultiplyAdd<Element>(sums[m][n][1], a, b.x & own << 16, b.y & own << 16);
        }
      }
    }
  }

  // Four channels of one row. `first_row` is that of the warp's first lanes.
  struct Four {
    typename Steps::Operands operands;
    int at;

    Four() = default;
    Four(const KernelParams& params, const char* shared, const Tile& tile, int first_row,
         int slab) {
      const int row = first_row + threadIdx.x % 32 / 4, channel = 16 * slab + threadIdx.x % 4 * 4;
      at = row * kPitch + channel;
      operands.Load(params, tile.first + min(row, tile.count - 1),
                    min(Moves::FirstChannel() + channel, Output::kPaddedChannels - 4),
                    shared + kPlan.skip_at + at);
    }
    void Finish(const int (&sums)[4], const Constants& constants, const KernelParams& params,
                char* shared) const {
      constants.template Finish<typename Output::Element>(sums, params, operands)
          .Store(shared + Moves::OwnResultAt() + at);
    }
  };

  static int FirstRowOf(unsigned unit) { return unit % kRowUnits * 16 * kRowBlocks; }
  static int FirstSlabOf(unsigned unit) { return unit / kRowUnits * kSlabs; }

  static void Multiply(Sums& sums, const char* shared, unsigned unit, int part) {
    if constexpr (kPlan.depthwise) {
      MultiplyDepthwise(sums, shared, FirstRowOf(unit), FirstSlabOf(unit));
    } else {
      MultiplyDense(sums, shared, FirstRowOf(unit), FirstSlabOf(unit), part);
    }
  }

  static void RunWhole(const KernelParams& params, char* shared, const Tile& tile, unsigned unit) {
    Sums sums = {};
    Multiply(sums, shared, unit, 0);
#pragma unroll
    for (int n = 0; n < kSlabs; ++n) {
      const Constants constants = ConstantsIn(shared).Get(FirstSlabOf(unit) + n, 0);
      Four fours[2 * kRowBlocks];
#pragma unroll
      for (int i = 0; i < 2 * kRowBlocks; ++i)
        fours[i] = Four(params, shared, tile, FirstRowOf(unit) + 8 * i, FirstSlabOf(unit) + n);
#pragma unroll
      for (int i = 0; i < 2 * kRowBlocks; ++i) {
        const int *left = sums[i / 2][n][0] + i % 2 * 2, *right = sums[i / 2][n][1] + i % 2 * 2;
        fours[i].Finish({left[0], left[1], right[0], right[1]}, constants, params, shared);
      }
    }
  }

  // An item is eight rows of a slab. Any warp adds up its parts.
  static void RunInParts(const KernelParams& params, char* shared, const Tile& tile,
                         unsigned warp) {
    constexpr int kSlabItems = kTileRows / 8, kItems = kSlabItems * kPlan.slice / 16;
    int4* partials = reinterpret_cast<int4*>(shared + kPartialsAt) + threadIdx.x % 32;
    if (warp < kUnits * kParts) {
      const unsigned unit = warp % kUnits, part = warp / kUnits;
      Sums sums = {};
      Multiply(sums, shared, unit, part);
      int4* own =
          partials + (part * kItems + FirstSlabOf(unit) * kSlabItems + FirstRowOf(unit) / 8) * 32;
#pragma unroll
      for (int n = 0; n < kSlabs; ++n) {
#pragma unroll
        for (int i = 0; i < 2 * kRowBlocks; ++i) {
          const int *left = sums[i / 2][n][0] + i % 2 * 2, *right = sums[i / 2][n][1] + i % 2 * 2;
          own[(n * kSlabItems + i) * 32] = {left[0], left[1], right[0], right[1]};
        }
      }
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kItems; first += kWarps) {
      const unsigned item = first + warp;
      if (first + kWarps > kItems && item >= kItems) break;
      const Four four(params, shared, tile, item % kSlabItems * 8, item / kSlabItems);
      int total[4] = {};
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int4 one = partials[(part * kItems + item) * 32];
        total[0] += one.x, total[1] += one.y, total[2] += one.z, total[3] += one.w;
      }
      four.Finish(total, ConstantsIn(shared).Get(item / kSlabItems, 0), params, shared);
    }
  }

  // Ends with the next layer's copies complete, and this one's for the next tile begun.
  static void Run(const KernelParams& params, char* shared, const Tile& tile, const Tile& next) {
    WeightsBarrier(shared, Layer::kIndex).Wait(0);
    if constexpr (kCluster > 1 && kPlan.fetched_rows == 0)
      ResultBarrier(shared, Layer::kIndex - (kPlan.skip_step >= 0 && !kPlan.fetches_skip) - 1)
          .Wait(0);
    if constexpr (kCluster > 1 && Layer::kIndex == kLayers - 1) ArriveInCluster();
    const unsigned warp = threadIdx.x / 32;
    if constexpr (kParts > 1) {
      RunInParts(params, shared, tile, warp);
    } else {
#pragma unroll 1
      for (unsigned unit = warp; unit < kUnits; unit += kWarps)
        RunWhole(params, shared, tile, unit);
    }
    if constexpr (kPlan.shares_result) FenceAsyncProxy();
    AwaitChunks<kLayers - 2>();
    __syncthreads();
    if constexpr (kPlan.shares_result) Moves::Share(shared, ResultBarrier(shared, Layer::kIndex));
    if constexpr (kPlan.stores_result) Moves::Store(params, shared, tile);
    if (kCluster == 1 && next.count > 0) {
      Moves::Fetch(params, shared, next);
    } else {
      CommitChunks();
    }
  }
};

// It has no rows if it is past the last.
inline Tile TileAt(const KernelParams& params, int index) {
  const int rows = params.batch * Layer0::Output::kPixels, tiles = CeilDiv(rows, kTileRows);
  const int first = (params.backwards ? tiles - 1 - index : index) * kTileRows;
  return {unsigned(first), index < tiles ? min(rows - first, kTileRows) : 0};
}

template <class... Layer>
void RunStack(const KernelParams& params, char* shared) {
  if (threadIdx.x == kThreads - 32) {
    ((WeightsBarrier(shared, Layer::kIndex).Init(1), ResultBarrier(shared, Layer::kIndex).Init(1)),
     ...);
    FenceAsyncProxy();
    (Stage<Layer>::StartCopies(params, shared), ...);
    PrefetchUpcoming(params);
  }
  __syncwarp();
  if constexpr (kCluster > 1) ArriveInCluster();
  (Stage<Layer>::Prepare(params, shared), ...);
  if constexpr (kCluster > 1) AwaitCluster();
  int index = blockIdx.x / kCluster;
  Tile tile = TileAt(params, index);
  (Stage<Layer>::template Fetch<Layer::kIndex == 0>(params, shared, tile), ...);
  AwaitChunks<kLayers - 1>();
  __syncthreads();
  do {
    const Tile next = TileAt(params, index += gridDim.x);
    (Stage<Layer>::Run(params, shared, tile, next), ...);
    tile = next;
  } while (kCluster == 1 && tile.count > 0);
  // The others may still be reading what this block sent.
  if constexpr (kCluster > 1) AwaitCluster();
}

extern "C" __global__ void CLUSTER __launch_bounds__(kThreads, 512 / kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(128) char shared[];
  ReleaseNextKernel();
  RunStack<LAYERS>(params, shared);
}

}  // namespace ci8
