// Two or three 1x1 convolutions, and perhaps a window before them, which hand their bytes on in
// registers. Input is stored if other layers read it.
//
//                skip ─► [Projection] ─┐
//   [Seen ─► Window] ─► Source ─► Expansion ─► Input ─► Reduction ─► Output
//
// In a residual network these are the end of one block and the start of the next. Each layer rounds
// as it does alone, so the bits are the same.
//
// A warp takes knob::rows rows and all channels, in slabs of 64. Weights and constants stay in
// shared memory. Each thread copies ahead exactly the bytes that it will use, so the loop has no
// barrier; Turing copies into registers. With USE_WGMMA a warp has 16 rows. Without it each warp
// reads all the weights itself, and 32 rows halve that traffic.
//
// The host defines what conv.cuh needs for the reduction, but with the first layer's window. It
// adds the knobs, Seen, Source, Skip, Projected, kSkipStep (-1 for none), kProjects, kStoresInput,
// and for the other layers an epilogue and kHasZeroPoint.
#include "conv.cuh"
#include "copies.cuh"
#include "shared_constants.cuh"
#include "window_lines.cuh"
#if USE_WGMMA
#include "hopper.cuh"
#endif

namespace ci8 {

#if !USE_WGMMA
// mma.sync has nothing to wait for.
inline void BeginWgmmas() {}
inline void CommitWgmmas() { __syncwarp(); }  // or later weights are loaded early, and spill
template <int>
void AwaitWgmmas() {}
#endif

// The first wgmma of a product overwrites its sums by itself.
template <int N>
void Clear(int (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N * !USE_WGMMA; ++i) sums[i] = 0;
}

constexpr bool kCopiesAhead = FEATURE_LEVEL >= 80;
constexpr int kThreads = 128 * knob::warpgroups, kStages = knob::stages;
// A matrix instruction takes one pair of a thread's rows.
constexpr int kTileRows = 4 * knob::rows, kOwnRows = knob::rows / 8, kPairs = kOwnRows / 2;
constexpr int kSlabSums = 16 * kOwnRows;

constexpr bool kHasWindow = kTaps > 1, kHasSkip = kSkipStep >= 0;
constexpr int kProjectionLayer = kHasWindow, kExpansionLayer = kProjectionLayer + kProjects;

template <class T>
constexpr int kSlabsOf = CeilDiv(T::kPaddedChannels, 64);
constexpr int kSourcePieces = kHasWindow ? 0 : kSlabsOf<Source>;
constexpr int kPieces = kSourcePieces + kHasSkip * kSlabsOf<Skip>;

// Sixteen channels of a thread's rows.
struct Slab {
  Pack<uint8, 16> rows[kOwnRows];
};

// The same bytes, as two wgmmas take them. That reorders the channels, and the host has reordered
// the weights to match.
struct Fragments {
  unsigned words[2 * kPairs][4];

  Fragments() = default;
  explicit Fragments(const Slab& slab) {
    // Ampere's mma.sync takes four registers in a row. ptxas would gather plain copies anew for
    // each instruction, and cannot see through this one.
    const unsigned one = !USE_WGMMA && FEATURE_LEVEL >= 80 ? gridDim.y : 1;
#pragma unroll
    for (int i = 0; i < 8 * kPairs; ++i)
      words[i / 4][i % 4] = slab.rows[i / 8 * 2 + i % 2].word[i % 8 / 2] * one;
#pragma unroll
    for (auto& four : words) Pin(four);
  }
};

// A thread's rows, in tile after tile of its warpgroup.
struct Rows {
  int tile, tiles, first;
  unsigned count;

  Rows(const KernelParams& params, int warpgroup)
      : tile(warpgroup * gridDim.x + blockIdx.x), count(params.batch * Output::kPixels) {
    tiles = CeilDiv(count, kTileRows);
    first = (params.backwards ? tiles - 1 - tile : tile) * kTileRows +
            threadIdx.x / 32 % 4 * knob::rows + threadIdx.x % 32 / 4;
  }
  void Advance(const KernelParams& params) {
    const int step = knob::warpgroups * gridDim.x;
    tile += step;
    first += params.backwards ? -kTileRows * step : kTileRows * step;
  }
  bool Has(int r) const { return unsigned(first + 8 * r) < count; }
  int Readable(int r) const { return Has(r) ? first + 8 * r : 0; }
};

// A thread's first channel in a slab of T. One past the last channel reads the first instead.
template <class T>
struct OwnChannel {
  int index;
  bool exists;

  explicit OwnChannel(int slab)
      : index(64 * slab + threadIdx.x % 4 * 16),
        exists(T::kPaddedChannels % 64 == 0 || index < T::kPaddedChannels) {
    if (!exists) index = 0;
  }
};

// Asks L2 for a warp's rows of T.
template <class T>
void PrefetchRows(const void* data, const Rows& rows) {
  constexpr int kAcross = kSlabsOf<T>, kSlabs = knob::rows * kAcross;
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int first = 0; first < kSlabs; first += 32) {
    const unsigned slab = first + lane, row = rows.first - lane / 4 + slab / kAcross;
    if (slab < kSlabs && row < rows.count)
      PrefetchToL2(static_cast<const char*>(data) + T::Index(row, slab % kAcross * 64));
  }
}

// Turing's stages hold too little of a skip for the latency of DRAM.
inline void PrefetchNextTile(const KernelParams& params, Rows rows) {
  rows.Advance(params);
  PrefetchRows<Source>(params.layers[kExpansionLayer].input, rows);
  PrefetchRows<Skip>(params.steps[kHasSkip * kSkipStep].first_array, rows);
}

// The slabs of the source and then of the skip, tile after tile, copied kStages ahead.
struct Stream {
  Rows rows;
  char* own;
  int piece = 0, slot = 0;
  Slab held[kStages] = {};  // the oldest first, unless kCopiesAhead

  void Refill(const KernelParams& params) {
#pragma unroll
    for (int i = 0; i + 1 < kStages; ++i) held[i] = held[i + 1];
    if (!kHasSkip || piece < kSourcePieces) {
      Copy<Source>(params.layers[kExpansionLayer].input, piece);
    } else {
      Copy<Skip>(kProjects ? params.layers[kProjectionLayer].input
                           : params.steps[kHasSkip * kSkipStep].first_array,
                 piece - kSourcePieces);
    }
    if constexpr (kCopiesAhead) CommitChunks();
    if (++piece == kPieces) piece = 0, rows.Advance(params);
    if (++slot == kStages) slot = 0;
  }

  Slab Next(const KernelParams& params) {
    if constexpr (kCopiesAhead) AwaitChunks<kStages - 1>();
    const Slab slab = Oldest();
    Refill(params);
    return slab;
  }

  void Drain() const {
    if constexpr (kCopiesAhead) AwaitChunks<0>();
  }

  Slab Oldest() const {
    if constexpr (!kCopiesAhead) return held[0];
    Slab slab;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) slab.rows[r] = Pack<uint8, 16>::Load(Place(r));
    return slab;
  }

  char* Place(int r) const { return own + (kOwnRows * slot + r) * 16 * kThreads; }

  template <class T>
  void Copy(const void* data, int slab) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const char* from =
          static_cast<const char*>(data) + T::Index(rows.Readable(r), OwnChannel<T>(slab).index);
      if constexpr (!kCopiesAhead) {
        held[kStages - 1].rows[r] = Pack<uint8, 16>::Load(from);
      } else {
        asm volatile(
            "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(Place(r))),
            "l"(from), "r"(rows.Has(r) ? 16 : 0)
            : "memory");
      }
    }
  }
};

// What is still free in shared memory: of the room for weights, and after it.
struct Room {
  unsigned weights;
  char* rest;
};

// One convolution. Its weights are a swizzled matrix of 64-byte rows for each tap and each slab of
// its input. One with no taps does not exist.
template <class From, class To, template <int> class Steps, bool kCorrects, int kOwnTaps = 1>
struct Product {
  using Constants = FourConstants<Steps<4>, kCorrects>;
  static constexpr int kColumns = 64 * kSlabsOf<To>;
  static constexpr int kWeightBytes = kOwnTaps * kSlabsOf<From> * kColumns * 64;
  unsigned weights;
  SharedConstants<Constants> constants;

  Product(const KernelParams& params, const int* corrections, Room& room)
      : weights(room.weights), constants{room.rest} {
    if constexpr (kOwnTaps != 0) {
      room.weights += kWeightBytes, room.rest += kSlabsOf<To> * constants.kSlabBytes;
      constants.Load(params, corrections, 0, kColumns, To::kPaddedChannels);
    }
  }

  // Adds one slab of the input to the sums of the columns from `column` on.
  template <int N>
  void Add(int (&sums)[N], const Fragments& input, int slab, int column) const {
#if USE_WGMMA
    constexpr bool kSigned = kSame<typename From::Element, int8>;
    const auto matrix = MatrixDescriptor<64>(weights + (slab * kColumns + column) * 64);
    Wgmma<kSigned>(sums, input.words[0], matrix, slab != 0);
    Wgmma<kSigned>(sums, input.words[1], matrix + 2, true);
#else
    const unsigned lane = threadIdx.x % 32;
    const unsigned own = weights + lane % 8 * 64 + (lane / 8 ^ lane % 8 / 2) * 16;
#pragma unroll
    for (int n = 0; n < N / 4 / kPairs; ++n) {
      unsigned b[4];
      LoadMatrices(b, own + (slab * kColumns + column + 8 * n) * 64);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        int (&four)[4] = reinterpret_cast<int (&)[4]>(sums[4 * (n * kPairs + pair)]);
        MultiplyAdd<typename From::Element>(four, input.words[2 * pair], b[0], b[1]);
        MultiplyAdd<typename From::Element>(four, input.words[2 * pair + 1], b[2], b[3]);
      }
    }
#endif
  }

  // Starts on one slab of the result.
  void Start(int (&sums)[kSlabSums], const Fragments (&input)[kSlabsOf<From>], int slab) const {
    Clear(sums);
    BeginWgmmas();
#pragma unroll
    for (int k = 0; k < kSlabsOf<From>; ++k) Add(sums, input[k], k, 64 * slab);
    CommitWgmmas();
  }

  // Applies the epilogue to a slab of sums. What it returns has a meaning if To is of bytes.
  template <bool kStores>
  Slab Finish(const int* sums, const Slab& skip, const KernelParams& params, const Rows& rows,
              int slab, void* output) const {
    const OwnChannel<To> channel(slab);
    typename Steps<16>::Operands operands[kOwnRows];
    Pack<typename To::Element, 16> results[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r)
      operands[r].Load(params, rows.Readable(r), channel.index, &skip.rows[r]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Constants four = constants.Get(slab, i);
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) {
        const int* at = sums + 8 * kPairs * i + 2 * r;
        results[r].SetFour(i, four.template Finish<typename To::Element>(
                                  {at[0], at[1], at[4 * kPairs], at[4 * kPairs + 1]}, params,
                                  operands[r].Four(i)));
      }
    }
    Slab bytes;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      Pin(results[r].word);
      if (kStores && rows.Has(r) && channel.exists)
        To::Store(output, rows.first + 8 * r, channel.index, results[r]);
      bytes.rows[r] = Pack<uint8, 16>::Load(&results[r]);
    }
    return bytes;
  }
};

using Projection = Product<Skip, Projected, ProjectionEpilogue, kProjectionHasZeroPoint, kProjects>;
using Expansion = Product<Source, Input, ExpansionEpilogue, kExpansionHasZeroPoint>;
using Reduction = Product<Input, Output, Epilogue, kHasZeroPoint>;
using Window = Product<Seen, Source, WindowEpilogue, kWindowHasZeroPoint, kHasWindow * kTaps>;
constexpr int kAllWeightBytes = Window::kWeightBytes + Projection::kWeightBytes +
                                Expansion::kWeightBytes + Reduction::kWeightBytes;

using Lines = WindowLines<Seen, kSlabsOf<Seen>>;

struct Products {
  Window window;
  Projection projection;
  Expansion expansion;
  Reduction reduction;

  // The next tile's lines join the stream's next group of copies.
  void RunWindow(Fragments (&source)[kSlabsOf<Source>], const KernelParams& params,
                 const Rows& rows, const Lines& lines) const {
    const Lines::Borders borders[2] = {{rows.first}, {rows.first + 8}};
    AwaitChunks<Min(kStages, kPieces) - 1>();
    __syncwarp();
    int sums[32 * kSlabsOf<Source>];
#pragma unroll
    for (int y = 0; y < WindowY::kSize; ++y) {
      constexpr int kRowSlabs = WindowX::kSize * kSlabsOf<Seen>;
      Fragments seen[kRowSlabs];
#pragma unroll
      for (int i = 0; i < kRowSlabs; ++i) {
        const int x = i / kSlabsOf<Seen>, slab = i % kSlabsOf<Seen>;
        seen[i] = Fragments(
            {{lines.Read(borders[0], 0, y, x, slab), lines.Read(borders[1], 8, y, x, slab)}});
      }
      BeginWgmmas();
#pragma unroll
      for (int i = 0; i < kRowSlabs; ++i) window.Add(sums, seen[i], y * kRowSlabs + i, 0);
      CommitWgmmas();
      if (y > 0) AwaitWgmmas<1>();
    }
    __syncwarp();
    Rows next = rows;
    next.Advance(params);
    if (next.tile < next.tiles) lines.Fetch(params, next.first, rows.count);
    AwaitWgmmas<0>();
    Pin(sums);
#pragma unroll
    for (int slab = 0; slab < kSlabsOf<Source>; ++slab)
      source[slab] =
          Fragments(window.Finish<false>(sums + 32 * slab, {}, params, rows, slab, nullptr));
  }

  void RunTile(const KernelParams& params, const Rows& rows, Stream& stream,
               const Lines& lines) const {
    Fragments source[kSlabsOf<Source>], unprojected[kSlabsOf<Skip>];
    if constexpr (!kCopiesAhead && kHasSkip && !kProjects) PrefetchNextTile(params, rows);
    if constexpr (kHasWindow) {
      RunWindow(source, params, rows, lines);
    } else {
#pragma unroll
      for (Fragments& slab : source) slab = Fragments(stream.Next(params));
    }
    if constexpr (kProjects) {
#pragma unroll
      for (Fragments& slab : unprojected) slab = Fragments(stream.Next(params));
    }
    int totals[kSlabSums * kSlabsOf<Output>];
    Clear(totals);
    // Unrolled, mma.sync spills. Where the loop takes a skip from Turing's stages it is needed all
    // the same, to pass them on for free.
#pragma unroll(USE_WGMMA || (!kCopiesAhead && !kProjects) ? kSlabsOf<Input> : 1)
    for (int slab = 0; slab < kSlabsOf<Input>; ++slab) {
      int sums[kSlabSums];
      Slab skip = {};
      if constexpr (kProjects) {
        projection.Start(sums, unprojected, slab);
        AwaitWgmmas<0>();
        Pin(sums);
        skip = projection.Finish<false>(sums, {}, params, rows, slab, nullptr);
      }
      expansion.Start(sums, source, slab);
      if constexpr (kHasSkip && !kProjects) skip = stream.Next(params);
      AwaitWgmmas<0>();
      Pin(sums);
      const Fragments input(expansion.Finish<kStoresInput>(sums, skip, params, rows, slab,
                                                           params.layers[kExpansionLayer].output));
      BeginWgmmas();
      reduction.Add(totals, input, slab, 0);
      CommitWgmmas();
    }
    AwaitWgmmas<0>();
    Pin(totals);
#pragma unroll
    for (int slab = 0; slab < kSlabsOf<Output>; ++slab) {
      reduction.Finish<true>(totals + kSlabSums * slab, {}, params, rows, slab, params.output);
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(1024) char shared[];
  ReleaseNextKernel();
  Room room{SharedAddress(shared), shared + kAllWeightBytes + kChainBarrierBytes};
#if USE_WGMMA
  const Barrier has_weights{room.weights + kAllWeightBytes};
  if (threadIdx.x == 0) {
    has_weights.Init(1);
    FenceAsyncProxy();
    has_weights.ArriveExpecting(kAllWeightBytes);
    CopyBytes(room.weights, params.weights, kAllWeightBytes, has_weights);
  }
#else
#pragma unroll 8
  for (int at = 16 * threadIdx.x; at < kAllWeightBytes; at += 16 * kThreads) {
    if constexpr (kCopiesAhead) {
      CopyChunk(room.weights + at, params.weights + at);
    } else {
      Pack<int8, 16>::Load(params.weights + at).Store(shared + at);
    }
  }
#endif
  const Products products{{params, params.layers[0].corrections, room},
                          {params, params.layers[kProjectionLayer].corrections, room},
                          {params, params.layers[kExpansionLayer].corrections, room},
                          {params, params.layers[kExpansionLayer + 1].corrections, room}};
  ShareTables<WindowEpilogue<4>, ProjectionEpilogue<4>, ExpansionEpilogue<4>, Epilogue<4>>(params);
  Rows rows(params, __shfl_sync(~0u, threadIdx.x / 128, 0));
  Stream stream{rows, room.rest + 16 * threadIdx.x};
  const Lines lines(room.rest + 16 * kOwnRows * kStages * kThreads);
  if constexpr (kHasWindow) lines.FillPadding(params.layers[0].fill);
  if (threadIdx.x == 32) PrefetchUpcoming(params);
  AwaitPreviousKernel();
  if constexpr (kHasWindow) lines.Fetch(params, rows.first, rows.count);
#pragma unroll(kCopiesAhead ? 1 : kStages)
  for (int i = 0; i < kStages; ++i) stream.Refill(params);
  if constexpr (kCopiesAhead && !USE_WGMMA) AwaitChunks<kStages - 1>();  // it has the weights
  __syncthreads();
#if USE_WGMMA
  has_weights.Wait(0);
#endif
  for (; rows.tile < rows.tiles; rows.Advance(params))
    products.RunTile(params, rows, stream, lines);
  stream.Drain();
}

}  // namespace ci8
