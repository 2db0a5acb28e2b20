// Convolution on Hopper. Blocks are persistent: one thread keeps TMA ahead of the warpgroups,
// across tiles, so memory stays busy while they run the epilogue.
//
// knob::teams of warpgroups take a block's tiles in turn, so that one multiplies while the others
// run the epilogue. knob::registers, unless 0, is what their threads have once the producer has
// given up its own.
// knob::resident keeps a block's weights in shared memory for all of its tiles.
// knob::halo, at stride 1, copies each input pixel once instead of once a tap: rows then count
// the pixels of a padded image, so a tap is a fixed number of rows further on.
//
// TMA pads with zeros, so another zero point needs corrections that differ near the
// borders. All places from kFirstInner to kLastInner along an axis share theirs.
//
// For the `shortcut` tactic, a tile's first steps sum the Projection of its skip. Then
// maps.operand is that layer's input, and each row of weights starts with that layer's.
//
// The host defines what conv.cuh needs, the knobs, kHaloHeight, kHaloWidth, kInputRows, those
// two for Y and X, and kStagedSize, the bytes of an element of the operand that TMA brings.
#include "shared_constants.cuh"
#include "wgmma_feed.cuh"

namespace ci8 {

using Sums = Sum[kTileChannels / 2];

// Sums start from the corrections for their borders, which the epilogue then need not wait for.
constexpr bool kCorrectsBorders = kHasZeroPoint && kPadded;

// Leaves the last step running, and returns its place in the ring. `previous` is that of the step
// before kFirst.
template <int kFirst, int kEnd, class From>
Ring<kStages> StartProduct(Sums& sums, Pipeline& pipe, int warpgroup, Ring<kStages> previous) {
#pragma unroll 1
  for (int step = kFirst; step < kEnd; ++step, pipe.steps.Advance()) {
    const auto input = MatrixDescriptor<kTileDepth>(pipe.InputSlot() + warpgroup * 64 * kTileDepth);
    const auto weights = MatrixDescriptor<kTileDepth>(pipe.WeightSlot(step));
    pipe.steps.AwaitFull();
    BeginWgmmas();
#pragma unroll
    for (int i = 0; i < kStepBoxes; ++i) {
      const int rows_on = kHalo ? i / WindowX::kSize * WindowY::kDilation * kHaloWidth +
                                      i % WindowX::kSize * WindowX::kDilation
                                : i * kInputRows;
#pragma unroll
      for (int k = 0; k < kTileDepth; k += 32) {
        Wgmma<kSame<typename From::Element, int8>>(sums, input + (rows_on * kTileDepth + k) / 16,
                                                   weights + (i * kWeightBytes + k) / 16,
                                                   kCorrectsBorders || step + i + k != kFirst);
      }
    }
    CommitWgmmas();
    if (step > 0) {
      AwaitWgmmas<1>();
      previous.Release();
    }
    previous = pipe.steps;
  }
  return previous;
}

using Constants = FourConstants<Epilogue<4>, kHasZeroPoint && !kCorrectsBorders>;

using StagedBytes = Pack<uint8, kVector * kStagedSize>;

// What a thread can find out about one of its two rows while the product still runs.
struct Row {
  int index;  // in the output, if it exists
  bool exists;
  int corrections;  // where those for its borders start
  StagedBytes staged[kSlabs];

  Row() = default;
  Row(unsigned of_product, int batch)
      : index(of_product), exists(of_product < batch * ImageRows()) {
    const unsigned width = LineRows(), height = kHalo ? kHaloHeight : Output::kHeight;
    const unsigned line = of_product / width, image = line / height;
    const int x = of_product - line * width, y = line - image * height;
    if constexpr (kHalo) {
      exists &= y < Output::kHeight & x < Output::kWidth;
      index = image * Output::kPixels + y * Output::kWidth + x;
    }
    auto entry = [](int at, int first, int last) { return at - min(max(at, first), last) + first; };
    const int columns = Output::kWidth - (kLastInnerX - kFirstInnerX);
    corrections = Output::kPaddedChannels * (entry(y, kFirstInnerY, kLastInnerY) * columns +
                                             entry(x, kFirstInnerX, kLastInnerX));
    if (!exists) corrections = 0;
  }
};

inline int OwnChannel(int slab) { return slab * kSlabChannels + threadIdx.x % 4 * kVector; }
inline int Readable(int channel) { return ReadableChannel<kTileChannels, kVector>(channel); }

// The constants of a tile's channels: each thread's own in registers, or all in shared memory.
struct TileConstants {
  SharedConstants<Constants, kSlabChannels> shared;
  Constants own[kSlabs][kFours];

  // All consumers call this together.
  void Load(const KernelParams& params, int first_channel) {
    if constexpr (kSharesConstants) {
      shared.Load(params, params.corrections, first_channel, kTileChannels,
                  Output::kPaddedChannels);
      AwaitThreads<32 * kConsumerWarps>(kConstantsBarrier);
    } else {
#pragma unroll
      for (int i = 0; i < kSlabs * kFours; ++i) {
        const int channel = Readable(first_channel + OwnChannel(i / kFours)) + i % kFours * 4;
        own[i / kFours][i % kFours].Load(params, params.corrections, channel);
      }
    }
  }
  Constants Get(int slab, int i) const {
    return kSharesConstants ? shared.Get(slab, i) : own[slab][i];
  }
};

inline void StartFromCorrections(Sums& sums, const KernelParams& params, const Row (&rows)[2],
                                 int first_channel) {
#pragma unroll
  for (int i = 0; i < kTileChannels / 2; i += 2) {
    const int slab = i / (kSlabChannels / 2), pair = i % (kSlabChannels / 2) / 4;
    const int* own = params.corrections + rows[i / 2 % 2].corrections +
                     Readable(first_channel + OwnChannel(slab));
    const int2 two = __ldg(reinterpret_cast<const int2*>(own) + pair);
    sums[i] = two.x, sums[i + 1] = two.y;
  }
}

// A thread has kVector channels of two rows in each slab. It finishes four at a time, which keeps
// few constants in registers, and stores them all at once.
inline void FinishSlab(const Sums& sums, int slab, const TileConstants& constants,
                       const KernelParams& params, const Row (&rows)[2], int channel) {
  Epilogue<kVector>::Operands operands[2];
  Pack<Output::Element, kVector> results[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    operands[r].Load(params, rows[r].exists ? rows[r].index : 0, Readable(channel),
                     &rows[r].staged[slab]);
  }
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    const Constants four = constants.Get(slab, i);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Sum* at = &sums[kSlabChannels / 2 * slab + 8 * i + 2 * r];
      const Sum own[4] = {at[0], at[1], at[4], at[5]};
      results[r].SetFour(i, four.Finish<Output::Element>(own, params, operands[r].Four(i)));
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    Pin(results[r].word);  // or the work above moves into the branch, a row at a time
    if (rows[r].exists && channel == Readable(channel)) {
      StoreOutput<Output>(params, rows[r].index, channel, results[r]);
    }
  }
}

// The fence waits for a thread's earlier stores, so it comes here and not amid the epilogue's.
inline void LoadStaged(Row (&rows)[2], Pipeline& pipe, const char* first_row) {
  pipe.operands.AwaitFull();
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i) {
    rows[i % 2].staged[i / 2] =
        StagedBytes::Load(first_row + pipe.OperandOffset() + i % 2 * 8 * kOperandPitch +
                          OwnChannel(i / 2) * kStagedSize);
  }
  pipe.operands.ReleaseAfterLoads();
  pipe.operands.Advance(kTeams);
}

// Turns the sums of a projection into the bytes that the epilogue adds.
struct Projector {
  using Steps = Projection::Epilogue<4>;
  SharedConstants<FourConstants<Steps, Projection::kCorrects>, kSlabChannels> constants;

  void Load(const KernelParams& params, int first_channel) const {
    constants.Load(params, params.layers[0].corrections, first_channel, kTileChannels,
                   Output::kPaddedChannels);
  }

  void Finish(const Sums& sums, int slab, const KernelParams& params, Row (&rows)[2],
              int channel) const {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const auto four = constants.Get(slab, i);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        Steps::Operands operands;
        operands.Load(params, rows[r].exists ? rows[r].index : 0, Readable(channel) + 4 * i);
        const Sum* at = &sums[kSlabChannels / 2 * slab + 8 * i + 2 * r];
        const Sum own[4] = {at[0], at[1], at[4], at[5]};
        rows[r].staged[slab].word[i] =
            four.Finish<Projection::Output::Element>(own, params, operands).word[0];
      }
    }
  }
};

inline void Consume(Pipeline pipe, const KernelParams& params, char* shared, unsigned warp) {
  const int team = kTeams > 1 ? warp / kTeamWarps : 0, own_warp = warp - team * kTeamWarps;
  const int own_row = own_warp * 16 + threadIdx.x % 32 / 4;
  Tile tile(params);
  tile.Advance(team);
  pipe.steps.Advance(team * kSteps);
  pipe.operands.Advance(team);
  TileConstants constants{{shared + kConstantsAt}};
  const Projector projector{{shared + kConstantsAt + kSlabs * constants.shared.kSlabBytes}};
  if constexpr (kProjects) projector.Load(params, tile.Channel());
  if constexpr (kKeepsChannels) constants.Load(params, tile.Channel());
  if (warp == 1 && IsElected()) PrefetchUpcoming(params);
  AwaitPreviousKernel();

  for (; tile.Exists(); tile.Advance(kTeams)) {
    if constexpr (!kKeepsChannels) constants.Load(params, tile.Channel());
    Sums skip_sums, sums;
    const unsigned row = tile.Row() + own_row;
    if constexpr (kCorrectsBorders) {
      StartFromCorrections(sums, params, {{row, params.batch}, {row + 8, params.batch}},
                           tile.Channel());
      Pin(sums);
    }
    // Taking turns also keeps a team from waiting a lap ahead on the ring that they all share.
    if (kTeams > 1 && !tile.IsFirst()) AwaitThreads<64 * kTeamWarps>(kFirstTurnBarrier + team);
    const int warpgroup = unsigned(own_warp) / 4;
    auto last_step =
        StartProduct<0, kSkipSteps, Projection::Input>(skip_sums, pipe, warpgroup, pipe.steps);
    last_step = StartProduct<kSkipSteps, kSteps, Input>(sums, pipe, warpgroup, last_step);
    if constexpr (kTeams > 1) {
      if (!tile.IsLast()) ReleaseThreads<64 * kTeamWarps>(kFirstTurnBarrier + (team + 1) % kTeams);
      pipe.steps.Advance((kTeams - 1) * kSteps);
    }
    Row rows[2] = {{row, params.batch}, {row + 8, params.batch}};
    if constexpr (kOperandStages != 0) LoadStaged(rows, pipe, shared + own_row * kOperandPitch);
    AwaitWgmmas<0>();
    last_step.Release();
    Pin(sums);
    if constexpr (kProjects) Pin(skip_sums);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (kProjects)
        projector.Finish(skip_sums, slab, params, rows, tile.Channel() + OwnChannel(slab));
      FinishSlab(sums, slab, constants, params, rows, tile.Channel() + OwnChannel(slab));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, knob::blocks)
    KERNEL_NAME(const __grid_constant__ KernelParams params,
                const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char shared[];
  ReleaseNextKernel();
  // The shuffles tell the compiler that these are the same in a whole warp, and worth keeping.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Pipeline pipe{__shfl_sync(~0u, SharedAddress(shared), 0)};
  if (threadIdx.x == 0) {
    pipe.steps.Init(kTeamWarps);
    pipe.operands.Init(kTeamWarps);
    FenceAsyncProxy();
  }
  Epilogue<4>::CopyTables(params);
  Projector::Steps::CopyTables(params);
  __syncthreads();
  if (warp >= kConsumerWarps) {
    if constexpr (knob::registers != 0) ShrinkRegisters<32>();
    if (warp == kConsumerWarps && IsElected()) Produce(pipe, params, maps);
  } else {
    if constexpr (knob::registers != 0) GrowRegisters<knob::registers>();
    Consume(pipe, params, shared, warp);
  }
}

}  // namespace ci8
