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
inline int ReadChannel() { return ReadableChannel<kTileChannels, 16>(OwnChannel()); }

struct Sums {
  Sum of[kOwnRows / 2][8][4] = {};  // as mma.sync leaves them

  Sum& At(int row, int channel) { return of[row / 2][channel / 2][row % 2 * 2 + channel % 2]; }
};

// Where in shared memory a lane reads.
struct Reader {
  unsigned shared, column;
  Cursor at;
  TapMask inside[kReadRows];

  explicit Reader(unsigned shared) : shared(shared) {
    const unsigned lane = Lane();
    const unsigned own = kUsesDp4a ? lane % 4 * 16 : lane % 8 / 2 * 16 + lane / 16 * 2 + lane % 2;
    column = Opaque(shared + WeightPlace(64 * Slab() + own, kUsesDp4a ? 0 : lane / 8 % 2));
  }

  void EnterTile(int first_row) {
#pragma unroll
    for (int m = 0; m < kReadRows; ++m)
      inside[m] = TapsInside(Patch(first_row + ReadRow() + m * kReadEvery, 0));
  }

  // Of its first column, from byte k of the depth on.
  unsigned Column(int tap, int k) const {
    return (Opaque(column + at.Weights()) ^ k) + tap * kTapBytes;
  }
};

// The places of a lane's rows, for one tap of a step.
class TapRows {
 public:
  TapRows(const Reader& reader, int tap) {
    const Cursor& at = reader.at;
    const unsigned row = ReadRow() + at.FirstPixel() + PixelsOn(tap);
    first_ =
        Opaque(Opaque(reader.shared + InputPlace(row, kUsesDp4a ? 0 : Lane() / 16)) + at.Input());
    // The padding is read from the banks that the row would have used.
    const unsigned padding = Opaque(reader.shared + kPaddingAt) | first_ % 128;
#pragma unroll
    for (int m = 0; m < kReadRows; ++m)
      masked_[m] = reader.inside[m] >> at.FirstTap() >> tap & 1 ? first_ + m * kPitch : padding;
  }

  // Of row m, from byte k of its depth on.
  unsigned Place(int m, int k) const { return kHalo ? masked_[m] ^ k : (first_ ^ k) + m * kPitch; }

 private:
  static constexpr int kPitch = kReadEvery * kTileDepth;
  unsigned first_, masked_[kReadRows];
};

// A step is multiplied in groups: all of a warp's rows, 16 channels, and 32 bytes of depth.
constexpr int kTapGroups = kTileDepth / 8, kGroups = kStepTaps * kTapGroups;
// The next copies start among a step's first groups: the sooner, the fewer stages.
constexpr int kFeedParts = !kCopiesAhead ? 3 : kGroups * (kStages > 2 ? 3 : 1) / 4;

struct Fragments {
  unsigned rows[kReadRows][4], columns[4][4];

  void LoadRows(int group, const Reader& reader) {
    const TapRows places(reader, group / kTapGroups);
#pragma unroll
    for (int m = 0; m < kReadRows; ++m) LoadMatrices(rows[m], places.Place(m, Depth(group)));
  }

  void LoadColumns(int group, const Reader& reader) {
    LoadMatrices(columns[group % 4],
                 reader.Column(group / kTapGroups, Depth(group)) + group % 4 * 4 * kTileDepth);
  }

  void Multiply(int group, Sums& sums) const {
    const unsigned* b = columns[group % 4];
#pragma unroll
    for (int m = 0; m < kOwnRows / 2; ++m) {
      Mma(sums.of[m][group % 4 * 2], rows[m], b[0], b[1]);
      Mma(sums.of[m][group % 4 * 2 + 1], rows[m], b[2], b[3]);
    }
  }

  static int Depth(int group) { return group % kTapGroups / 4 * 32; }
};

// Columns are loaded kAhead groups before their use, and rows as soon as there are registers. So a
// step's barrier comes before its last groups, which keep the tensor cores busy until the next
// step's first fragments arrive. The loop begins in the middle of a step: the first products then
// add to a literal zero, and no instructions are spent on clearing the sums.
template <class Work>
void MultiplyByMma(Sums& sums, Reader& reader, Feed& feed, Work once_begun) {
  constexpr int kAhead = 2, kLast = kGroups - kAhead;
  Fragments fragments;
  auto multiply = [&](int first, int end) {
#pragma unroll
    for (int group = first; group < end; ++group) {
      if (group < kLast) fragments.LoadColumns(group + kAhead, reader);
      fragments.Multiply(group, sums);
      if (group % 4 == 3 && group < kLast) fragments.LoadRows(group + 1, reader);
      if (group < kFeedParts) feed.Start(group, kFeedParts);
    }
  };
  auto begin_step = [&](int step, bool ends_another) {
    reader.at.Assume(step), feed.Assume(step);
    // Or the masks of all taps are worked out before the loop, and spill.
    if constexpr (kHalo && kUnrolledSteps == kStepsPerSlice && sizeof(TapMask) == 4)
      Pin(reader.inside);
    feed.Await();
#pragma unroll
    for (int group = 0; group < kAhead; ++group) fragments.LoadColumns(group, reader);
    if (ends_another) multiply(kLast, kGroups);
    fragments.LoadRows(0, reader);
    multiply(0, 4);
  };
  begin_step(0, false);
  once_begun();
#pragma unroll 1
  while (true) {
#pragma unroll
    for (int step = 1; step < kUnrolledSteps; ++step) {
      multiply(4, kLast);
      reader.at.Advance();
      begin_step(step, true);
    }
    multiply(4, kLast);
    if (!reader.at.Advance()) break;
    begin_step(0, true);
  }
  multiply(kLast, kGroups);
}

inline void MultiplyTapByDp4a(Sums& sums, const Reader& reader, int tap) {
  using Chunk = Pack<int8, 16>;
  const TapRows rows(reader, tap);
#pragma unroll 1
  for (int k = 0; k < kTileDepth; k += 16) {
    Chunk a[kReadRows];
#pragma unroll
    for (int r = 0; r < kReadRows; ++r) a[r] = Chunk::Load(&InShared<char>(rows.Place(r, k)));
#pragma unroll
    for (int c = 0; c < 16; ++c) {
      const unsigned column = reader.Column(tap, k ^ WeightPlace(c, 0) % kTileDepth);
      const Chunk b = Chunk::Load(&InShared<char>(column + c * kTileDepth));
#pragma unroll
      for (int i = 0; i < 4 * kReadRows; ++i) {
        Sum& sum = sums.At(i % kReadRows, c);
        sum =
            Dot4<Input::Element>(a[i % kReadRows].word[i / kReadRows], b.word[i / kReadRows], sum);
      }
    }
  }
}

inline void MultiplyByDp4a(Sums& sums, Reader& reader, Feed& feed) {
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step, reader.at.Advance()) {
    feed.Await();
    feed.Start();
#pragma unroll 1
    for (int tap = 0; tap < kStepTaps; ++tap) MultiplyTapByDp4a(sums, reader, tap);
  }
}

// A thread's rows are a constant apart, so one address serves them all.
struct OwnRows {
  unsigned first;
  int left;  // from there to the end of the tensor

  OwnRows(const KernelParams& params, int first_row)
      : first(Opaque(first_row + OwnRow(0)) & 0x7FFFFFFF),
        left(Opaque(params.batch * Output::kPixels - first)) {}
  bool Has(int i) const { return left > 8 * i; }
  unsigned operator[](int i) const { return first + 8 * i; }
};

inline void PrefetchSkip(const KernelParams& params, const Tile& tile) {
  if constexpr (kSkipStep >= 0) {
    if (!tile.Exists(params)) return;
    const auto* skip = static_cast<const Skip::Element*>(params.steps[kSkipStep].first_array);
    constexpr int kEvery = 32 / sizeof(Skip::Element), kAcross = kTileChannels / kEvery;  // sectors
    const int channel = FirstChannel() + threadIdx.x % kAcross * kEvery;
#pragma unroll
    for (int on = 0; on < kTileRows; on += kThreads / kAcross) {
      const int own = threadIdx.x / kAcross + on, row = tile.Row(params) + own;
      if (own < kTileRows && row < params.batch * Output::kPixels &&
          channel < Output::kPaddedChannels)
        PrefetchToL2(skip + Skip::Index(row, channel));
    }
  }
}

// Four channels of two rows at a time, which keeps few constants in registers.
inline void FinishPair(Sums& sums, int first, const Operands* operands, const KernelParams& params,
                       const SharedConstants<Constants>& constants, const OwnRows& rows) {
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
    if (rows.Has(first + r) && OwnChannel() == ReadChannel())
      StoreOutput<Output>(params, rows[first + r], OwnChannel(), results[r]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, knob::blocks)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(128) char shared[];
  __builtin_assume(threadIdx.x < kThreads);
  ReleaseNextKernel();
  // After a shuffle, ptxas keeps each tap's place in a register and does not work it out again.
  const unsigned address =
      kHalo ? __shfl_sync(~0u, SharedAddress(shared), 0) : SharedAddress(shared);
  Feed feed(params, address);
  AwaitPreviousKernel();
  const SharedConstants<Constants> constants{shared + kFeedBytes};
  feed.Begin([&] {
    constants.Load(params, params.corrections, FirstChannel(), kTileChannels,
                   Output::kPaddedChannels);
    Epilogue<4>::CopyTables(params);
  });

  Reader reader(address);
  for (Tile tile; tile.Exists(params); tile = tile.Next()) {
    const OwnRows rows(params, tile.Row(params));
    Operands operands[kOwnRows];
    auto load_operands = [&](int i) {
      if (rows.Has(i)) operands[i].Load(params, rows[i], ReadChannel());
    };
    // Turing begins a tile by waiting for its loads, so these must come after that.
    constexpr bool kAfterFirstWait = !kCopiesAhead && !kUsesDp4a;
    auto look_ahead = [&] {
      if constexpr (kLoadsOperandsEarly) {
#pragma unroll
        for (int i = 0; i < kOwnRows; ++i) load_operands(i);
        if (kAfterFirstWait) __syncwarp();  // or they sink to their use
      }
      PrefetchSkip(params, tile.Next());
    };
    if (!kAfterFirstWait) look_ahead();
    reader.EnterTile(tile.Row(params));

    Sums sums;
    if constexpr (kUsesDp4a) {
      MultiplyByDp4a(sums, reader, feed);
    } else {
      MultiplyByMma(sums, reader, feed, [&] {
        if (kAfterFirstWait) look_ahead();
      });
    }
    constexpr int kAtOnce = sizeof(operands) <= 128 ? kOwnRows : 2;
#pragma unroll
    for (int i = 0; i < kOwnRows; i += 2) {
#pragma unroll
      for (int row = i; row < i + kAtOnce; ++row) {
        if (!kLoadsOperandsEarly && i % kAtOnce == 0) load_operands(row);
      }
      FinishPair(sums, i, operands + i, params, constants, rows);
    }
  }
  feed.Drain();
}

}  // namespace ci8
