// The convolution of every card but Hopper: conv_feed.cuh brings the tiles, and each warp
// multiplies 64 channels of its rows, by mma.sync or, if kUsesDp4a, without tensor cores. Either
// way a thread ends with 16 consecutive channels of every eighth row.
//
// The host defines what conv_feed.cuh needs, kUsesDp4a, kLoadsOperandsEarly, and Skip, a tensor
// that is fetched to L2 a tile ahead for step kSkipStep, unless that is -1.
#include "conv_feed.cuh"
#include "shared_constants.cuh"

namespace ci8 {

constexpr int kWarpRows = kTileRows / knob::row_warps, kOwnRows = kWarpRows / 8;
// For ldmatrix a lane names one row in sixteen. For dp4a it reads its own.
constexpr int kReadEvery = kUsesDp4a ? 8 : 16, kReadRows = kWarpRows / kReadEvery;

using Constants = FourConstants<Epilogue<4>, kHasZeroPoint>;
using Operands = Epilogue<16>::Operands;

inline unsigned Lane() { return threadIdx.x % 32; }
inline unsigned WarpRow() { return threadIdx.x / 32 / kChannelWarps * kWarpRows; }
inline unsigned Slab() { return threadIdx.x / 32 % kChannelWarps; }
inline unsigned OwnRow(int i) { return WarpRow() + Lane() / 4 + 8 * i; }
inline unsigned ReadRow() { return WarpRow() + (kUsesDp4a ? Lane() / 4 : Lane() % 16); }
inline int OwnChannel() { return FirstChannel() + 64 * Slab() + Lane() % 4 * 16; }

// Where a thread past the last channel reads instead.
inline int ReadableChannel() {
  return Output::kPaddedChannels % kTileChannels ? min(OwnChannel(), Output::kPaddedChannels - 16)
                                                 : OwnChannel();
}

struct Sums {
  Sum of[kOwnRows / 2][8][4] = {};  // as mma.sync leaves them

  Sum& At(int row, int channel) { return of[row / 2][channel / 2][row % 2 * 2 + channel % 2]; }
};

// `rows` are the places of the lane's first chunks. Later chunks differ by an exclusive or.
inline void MultiplyByMma(Sums& sums, const char* shared, const unsigned (&rows)[kReadRows],
                          unsigned weights) {
  const unsigned column =
      WeightPlace(64 * Slab() + Lane() % 8 / 2 * 16 + Lane() / 16 * 2 + Lane() % 2, Lane() / 8 % 2);
#pragma unroll
  for (int k = 0; k < kTileDepth; k += 32) {
    unsigned a[kReadRows][4];
#pragma unroll
    for (int m = 0; m < kReadRows; ++m) LoadMatrices(a[m], shared + (rows[m] ^ k));
#pragma unroll
    for (int n = 0; n < 8; n += 2) {
      unsigned b[4];
      LoadMatrices(b, shared + (weights + (column ^ k)) + 2 * n * kTileDepth);
#pragma unroll
      for (int m = 0; m < kOwnRows / 2; ++m) {
        Mma(sums.of[m][n], a[m], b[0], b[1]);
        Mma(sums.of[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

inline void MultiplyByDp4a(Sums& sums, const char* shared, const unsigned (&rows)[kReadRows],
                           unsigned weights) {
  using Chunk = Pack<int8, 16>;
  const unsigned columns[2] = {WeightPlace(64 * Slab() + Lane() % 4 * 16, 0),
                               WeightPlace(64 * Slab() + Lane() % 4 * 16 + 1, 0)};
#pragma unroll 1
  for (int k = 0; k < kTileDepth; k += 16) {
    Chunk a[kReadRows];
#pragma unroll
    for (int r = 0; r < kReadRows; ++r) a[r] = Chunk::Load(shared + (rows[r] ^ k));
#pragma unroll
    for (int c = 0; c < 16; ++c) {
      const Chunk b =
          Chunk::Load(shared + (weights + (columns[c % 2] ^ k)) + c / 2 * 2 * kTileDepth);
#pragma unroll
      for (int i = 0; i < 4 * kReadRows; ++i) {
        Sum& sum = sums.At(i % kReadRows, c);
        sum =
            Dot4<Input::Element>(a[i % kReadRows].word[i / kReadRows], b.word[i / kReadRows], sum);
      }
    }
  }
}

inline void MultiplyStep(Sums& sums, const char* shared, const Cursor& at,
                         const TapMask (&inside)[kReadRows]) {
#pragma unroll(kUsesDp4a ? 1 : kStepTaps)
  for (int i = 0; i < kStepTaps; ++i) {
    const unsigned tap = at.FirstTap() + i;
    const unsigned place =
        at.Input() + InputPlace(ReadRow() + PixelsOn(tap), kUsesDp4a ? 0 : Lane() / 16);
    unsigned rows[kReadRows];
#pragma unroll
    for (int m = 0; m < kReadRows; ++m) {
      // The padding is read from the banks that the row would have used.
      rows[m] = !kHalo || (inside[m] >> tap & 1) ? place + m * kReadEvery * kTileDepth
                                                 : kPaddingAt + place % 128;
    }
    if constexpr (kUsesDp4a) {
      MultiplyByDp4a(sums, shared, rows, at.Weights() + i * kTapBytes);
    } else {
      MultiplyByMma(sums, shared, rows, at.Weights() + i * kTapBytes);
    }
  }
}

inline int ReadableRow(const KernelParams& params, int first_row, int i) {
  return min(int(first_row + OwnRow(i)), params.batch * Output::kPixels - 1);
}

inline void PrefetchSkip(const KernelParams& params, const Tile& tile) {
  if constexpr (kSkipStep >= 0) {
    if (!tile.Exists(params)) return;
    const auto* skip = static_cast<const Skip::Element*>(params.steps[kSkipStep].first_array);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = ReadableRow(params, tile.Row(params), i);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(skip + Skip::Index(row, ReadableChannel())));
    }
  }
}

// Four channels of two rows at a time, which keeps few constants in registers.
inline void FinishPair(Sums& sums, int first, const Operands* operands, const KernelParams& params,
                       const SharedConstants<Constants>& constants, int first_row) {
  Pack<Output::Element, 16> results[2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Constants four = constants.Get(Slab(), i);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Sum own[4] = {sums.At(first + r, 4 * i), sums.At(first + r, 4 * i + 1),
                          sums.At(first + r, 4 * i + 2), sums.At(first + r, 4 * i + 3)};
      results[r].SetFour(i, four.Finish<Output::Element>(own, params, operands[r].Four(i)));
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    Pin(results[r].word);  // or the work above moves into the branch, a row at a time
    const int row = first_row + OwnRow(first + r);
    if (row < params.batch * Output::kPixels && OwnChannel() == ReadableChannel())
      StoreOutput<Output>(params, row, OwnChannel(), results[r]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, knob::blocks)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(128) char shared[];
  __builtin_assume(threadIdx.x < kThreads);
  ReleaseNextKernel();
  Feed feed(params, shared);
  AwaitPreviousKernel();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) feed.Start();
  const SharedConstants<Constants> constants{shared + kFeedBytes};
  constants.Load(params, params.corrections, FirstChannel(), kTileChannels,
                 Output::kPaddedChannels);
  Epilogue<4>::CopyTables(params);

  Cursor at;
  for (Tile tile; tile.Exists(params); tile = tile.Next()) {
    const int first_row = tile.Row(params);
    Operands operands[kOwnRows];
    auto load_operands = [&](int i) {
      operands[i].Load(params, ReadableRow(params, first_row, i), ReadableChannel());
    };
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (kLoadsOperandsEarly) load_operands(i);
    }
    PrefetchSkip(params, tile.Next());
    TapMask inside[kReadRows];
#pragma unroll
    for (int m = 0; m < kReadRows; ++m)
      inside[m] = TapsInside(Patch(first_row + ReadRow() + m * kReadEvery, 0));

    Sums sums;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step, at.Advance()) {
      feed.Await();
      feed.Start();
      MultiplyStep(sums, shared, at, inside);
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 2) {
      if (!kLoadsOperandsEarly) load_operands(i), load_operands(i + 1);
      FinishPair(sums, i, operands + i, params, constants, first_row);
    }
  }
}

}  // namespace ci8
