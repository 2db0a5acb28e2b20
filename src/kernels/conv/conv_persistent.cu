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

// Where in shared memory the lane's rows are, for one tap of a step.
class TapRows {
 public:
  TapRows(const Cursor& at, int tap, const TapMask (&inside)[kReadRows]) : slot_(at.Input()) {
    const unsigned on = at.FirstPixel() + PixelsOn(tap);
    first_ = InputPlace(ReadRow() + on, kUsesDp4a ? 0 : Lane() / 16);
#pragma unroll
    for (int m = 0; m < kReadRows; ++m) {
      // The padding is read from the banks that the row would have used.
      masked_[m] = inside[m] >> at.FirstTap() >> tap & 1 ? slot_ + first_ + m * kPitch
                                                         : kPaddingAt + first_ % 128;
    }
  }

  // Of row m, from byte k of its depth on.
  unsigned Place(int m, int k) const {
    return kHalo ? masked_[m] ^ k : slot_ + (first_ ^ k) + m * kPitch;
  }

 private:
  static constexpr int kPitch = kReadEvery * kTileDepth;
  unsigned slot_, first_, masked_[kReadRows];
};

// A step is multiplied in groups: all of a warp's rows, 16 channels, and 32 bytes of depth.
constexpr int kTapGroups = kTileDepth / 8, kGroups = kStepTaps * kTapGroups;
// The next copies start among a step's first groups: the sooner, the fewer stages.
constexpr int kFeedParts = !kCopiesAhead ? 3 : kGroups * (kStages > 2 ? 3 : 1) / 4;

struct Fragments {
  unsigned rows[2][kReadRows][4], columns[4][4];

  void Load(int group, const char* shared, const Cursor& at, const TapMask (&inside)[kReadRows]) {
    const int tap = group / kTapGroups, k = group % kTapGroups / 4 * 32;
    if (group % 4 == 0) {
      const TapRows places(at, tap, inside);
#pragma unroll
      for (int m = 0; m < kReadRows; ++m)
        LoadMatrices(rows[group / 4 % 2][m], shared + places.Place(m, k));
    }
    const unsigned column = WeightPlace(
        64 * Slab() + Lane() % 8 / 2 * 16 + Lane() / 16 * 2 + Lane() % 2, Lane() / 8 % 2);
    LoadMatrices(columns[group % 4], shared + (at.Weights() + (column ^ k)) + tap * kTapBytes +
                                         group % 4 * 4 * kTileDepth);
  }

  void Multiply(int group, Sums& sums) const {
    const unsigned* b = columns[group % 4];
#pragma unroll
    for (int m = 0; m < kOwnRows / 2; ++m) {
      Mma(sums.of[m][group % 4 * 2], rows[group / 4 % 2][m], b[0], b[1]);
      Mma(sums.of[m][group % 4 * 2 + 1], rows[group / 4 % 2][m], b[2], b[3]);
    }
  }
};

// Fragments are loaded kAhead groups before their use. So a step's barrier comes before its last
// groups, which keep the tensor cores busy until the next step's first fragments arrive. The loop
// begins in the middle of a step: the first products then add to a literal zero, and no
// instructions are spent on clearing the sums.
inline void MultiplyByMma(Sums& sums, const char* shared, Cursor& at,
                          const TapMask (&inside)[kReadRows], Feed& feed) {
  constexpr int kAhead = 2, kLast = kGroups - kAhead;
  Fragments fragments;
  auto enter_step = [&] {
    feed.Await();
#pragma unroll
    for (int group = 0; group < kAhead; ++group) fragments.Load(group, shared, at, inside);
  };
  auto multiply = [&](int first, int end) {
#pragma unroll
    for (int group = first; group < end; ++group) {
      if (group < kLast) fragments.Load(group + kAhead, shared, at, inside);
      fragments.Multiply(group, sums);
      if (group < kFeedParts) feed.Start(group, kFeedParts);
    }
  };
  enter_step();
  multiply(0, 4);
#pragma unroll 1
  while (true) {
    multiply(4, kLast);
    if (!at.Advance()) break;
    enter_step();
    multiply(kLast, kGroups);
    multiply(0, 4);
  }
  multiply(kLast, kGroups);
}

inline void MultiplyTapByDp4a(Sums& sums, const char* shared, const TapRows& rows,
                              unsigned weights) {
  using Chunk = Pack<int8, 16>;
  const unsigned columns[2] = {WeightPlace(64 * Slab() + Lane() % 4 * 16, 0),
                               WeightPlace(64 * Slab() + Lane() % 4 * 16 + 1, 0)};
#pragma unroll 1
  for (int k = 0; k < kTileDepth; k += 16) {
    Chunk a[kReadRows];
#pragma unroll
    for (int r = 0; r < kReadRows; ++r) a[r] = Chunk::Load(shared + rows.Place(r, k));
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

inline void MultiplyByDp4a(Sums& sums, const char* shared, Cursor& at,
                           const TapMask (&inside)[kReadRows], Feed& feed) {
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step, at.Advance()) {
    feed.Await();
    feed.Start();
#pragma unroll 1
    for (int tap = 0; tap < kStepTaps; ++tap)
      MultiplyTapByDp4a(sums, shared, {at, tap, inside}, at.Weights() + tap * kTapBytes);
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
  const SharedConstants<Constants> constants{shared + kFeedBytes};
  feed.Begin([&] {
    constants.Load(params, params.corrections, FirstChannel(), kTileChannels,
                   Output::kPaddedChannels);
    Epilogue<4>::CopyTables(params);
  });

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
    if constexpr (kUsesDp4a) {
      MultiplyByDp4a(sums, shared, at, inside, feed);
    } else {
      MultiplyByMma(sums, shared, at, inside, feed);
    }
    constexpr int kAtOnce = sizeof(operands) <= 128 ? kOwnRows : 2;
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 2) {
#pragma unroll
      for (int row = i; row < i + kAtOnce; ++row) {
        if (!kLoadsOperandsEarly && i % kAtOnce == 0) load_operands(row);
      }
      FinishPair(sums, i, operands + i, params, constants, first_row);
    }
  }
  feed.Drain();
}

}  // namespace ci8
