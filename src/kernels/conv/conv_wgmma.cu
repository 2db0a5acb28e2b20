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
#include "conv.cuh"
#include "hopper.cuh"
#include "shared_constants.cuh"

namespace ci8 {

#ifdef HAS_PROJECTION
constexpr bool kProjects = true;
#else
constexpr bool kProjects = false;
struct Projection {
  using Input = ci8::Input;
  using Output = ci8::Input;
  using WindowY = ci8::WindowY;
  using WindowX = ci8::WindowX;
  template <int V>
  using Epilogue = Chain<V, 0>;
  static constexpr bool kCorrects = false;
};
#endif

constexpr int kTileRows = knob::rows, kTileChannels = knob::channels, kTileDepth = knob::depth;
constexpr int kStages = knob::stages, kOperandStages = kProjects ? 0 : knob::operand_stages;
constexpr bool kResident = knob::resident, kHalo = knob::halo;
constexpr bool kSharesConstants = knob::shared_constants;
constexpr bool kKeepsChannels = kResident || kSharesConstants;
constexpr int kTeams = knob::teams, kTeamWarps = kTileRows / 16,
              kConsumerWarps = kTeams * kTeamWarps;
constexpr int kThreads = 32 * kConsumerWarps + (knob::registers ? 128 : 32);
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, kTileChannels);
constexpr int kSlabChannels = SlabChannels(kTileChannels, sizeof(Output::Element));
constexpr int kSlabs = kTileChannels / kSlabChannels;
constexpr int kVector = kSlabChannels / 4, kFours = kVector / 4;
constexpr bool kPlainRows = kTaps == 1 && !kPadded && WindowY::kStride * WindowX::kStride == 1;

// The rows of the product that an image has, and a line of it.
inline int ImageRows() { return kHalo ? kHaloHeight * kHaloWidth : Output::kPixels; }
inline int LineRows() { return kHalo ? kHaloWidth : Output::kWidth; }

// A box is kTileDepth bytes of the depth. A step, which has one slot of the ring, multiplies
// kStepBoxes boxes of weights: by as many boxes of input, or with a halo all by the same one.
constexpr int kTapBytes = kTapDepth * sizeof(Input::Element);
constexpr int kSkipBoxes = kProjects ? CeilDiv(Projection::Input::kPaddedChannels, kTileDepth) : 0;
constexpr int kBoxesPerTap = kSkipBoxes + CeilDiv(kTapBytes, kTileDepth),
              kBoxes = kTaps * kBoxesPerTap;
constexpr int kInputBoxes = knob::boxes, kStepBoxes = kHalo ? kTaps : kInputBoxes;
constexpr int kSteps = kBoxes / kStepBoxes, kSkipSteps = kSkipBoxes / kStepBoxes;
constexpr int kInputBytes = kInputRows * kTileDepth, kWeightBytes = kTileChannels * kTileDepth;
constexpr int kInputSlotBytes = CeilDiv(kInputBoxes * kInputBytes, 1024) * 1024;
constexpr int kOperandPitch = kTileChannels * kStagedSize,
              kOperandBytes = kTileRows * kOperandPitch;
constexpr int kWeightsAt = kStages * kInputSlotBytes;
constexpr int kOperandsAt = kWeightsAt + (kResident ? kSteps : kStages) * kStepBoxes * kWeightBytes;
constexpr int kBarriersAt = kOperandsAt + kOperandStages * kOperandBytes;
constexpr int kConstantsAt = kBarriersAt + 16 * (kStages + kOperandStages);

constexpr int kConstantsBarrier = 1, kFirstTurnBarrier = 2;
static_assert(kOperandStages % kTeams == 0, "each slot of operands belongs to one team");

struct Pipeline {
  unsigned base;
  Ring<kStages> steps{base + kBarriersAt};
  Ring<kOperandStages> operands{steps.barriers + steps.kBarrierBytes};

  unsigned InputSlot() const { return base + steps.slot * kInputSlotBytes; }
  unsigned WeightSlot(int step) const {
    return base + kWeightsAt + (kResident ? step : steps.slot) * kStepBoxes * kWeightBytes;
  }
  int OperandOffset() const { return kOperandsAt + operands.slot * kOperandBytes; }
};

// If kKeepsChannels, the grid is a multiple of kChannelTiles.
struct Tile {
  int index = blockIdx.x, row_tiles;
  bool backwards;

  explicit Tile(const KernelParams& params)
      : row_tiles(CeilDiv(params.batch * ImageRows(), kTileRows)), backwards(params.backwards) {}
  bool Exists() const { return index < row_tiles * kChannelTiles; }
  bool IsFirst() const { return index == blockIdx.x; }
  bool IsLast() const { return index + gridDim.x >= row_tiles * kChannelTiles; }
  void Advance(int tiles = 1) { index += tiles * gridDim.x; }
  int Row() const {
    const int place = unsigned(index) / kChannelTiles;
    return (backwards ? row_tiles - 1 - place : place) * kTileRows;
  }
  int Channel() const {
    return unsigned(kKeepsChannels ? blockIdx.x : index) % kChannelTiles * kTileChannels;
  }
  int Slab() const { return Channel() / kSlabChannels; }
};

// Opens a step's slot, and starts the copy of its weights unless they are resident already.
inline void BeginStep(const Pipeline& pipe, const TensorMap& map, const Tile& tile, unsigned step) {
  const bool needs_weights = !kResident || tile.IsFirst();
  pipe.steps.Full().ArriveExpecting(kInputBoxes * kInputBytes +
                                    needs_weights * kStepBoxes * kWeightBytes);
  if (!needs_weights) return;
#pragma unroll
  for (int i = 0; i < kStepBoxes; ++i) {
    const unsigned box = kHalo ? i * kBoxesPerTap + step : step * kStepBoxes + i;
    CopyWeights(pipe.WeightSlot(step) + i * kWeightBytes, map, pipe.steps.Full(),
                box / kBoxesPerTap * kTapBytes + box % kBoxesPerTap * kTileDepth, tile.Slab());
  }
}

inline void CopyInput(const Pipeline& pipe, const TensorMap& map, const Tile& tile, unsigned step) {
  const unsigned row = tile.Row();
#pragma unroll
  for (int i = 0; i < kInputBoxes; ++i) {
    const unsigned box = step * kInputBoxes + i, tap = kTaps > 1 ? box / kBoxesPerTap : 0;
    const unsigned place = pipe.InputSlot() + i * kInputBytes;
    const int channel = Layout().Start(tile.Channel()) + (box - tap * kBoxesPerTap) * kTileDepth;
    if constexpr (kPlainRows) {
      CopyRows(place, map, pipe.steps.Full(), channel, row);
    } else {
      CopyTap(place, map, pipe.steps.Full(), channel, WindowX::Start(row % LineRows()),
              WindowY::Start(row % ImageRows() / LineRows()), row / ImageRows(),
              tap % WindowX::kSize * WindowX::kDilation, tap / WindowX::kSize * WindowY::kDilation);
    }
  }
}

inline void CopySkip(const Pipeline& pipe, const TensorMap& map, const Tile& tile, unsigned step) {
  using Down = Projection::WindowY;
  using Across = Projection::WindowX;
  const unsigned row = tile.Row();
#pragma unroll
  for (int i = 0; i < kInputBoxes; ++i) {
    const unsigned place = pipe.InputSlot() + i * kInputBytes;
    const int channel = (step * kInputBoxes + i) * kTileDepth;
    if constexpr (Down::kStride * Across::kStride == 1) {
      CopyRows(place, map, pipe.steps.Full(), channel, row);
    } else {
      CopyTap(place, map, pipe.steps.Full(), channel, Across::Start(row % Output::kWidth),
              Down::Start(row % Output::kPixels / Output::kWidth), row / Output::kPixels, 0, 0);
    }
  }
}

inline void Produce(Pipeline pipe, const KernelParams& params, const TensorMaps& maps) {
  Tile tile(params);
  Prefetch(maps.input);
  if (kOperandStages || kProjects) Prefetch(maps.operand);

  // Weights do not depend on the layer before, so the first ones go ahead.
  int ahead = Min(kStages, kSteps);
  for (Pipeline early = pipe; early.steps.slot < ahead; ++early.steps.slot) {
    BeginStep(early, maps.weights, tile, early.steps.slot);
  }
  AwaitPreviousKernel();

  for (; tile.Exists(); tile.Advance()) {
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step, pipe.steps.Advance()) {
      if (ahead > 0) {
        --ahead;
      } else {
        pipe.steps.AwaitEmpty();
        BeginStep(pipe, maps.weights, tile, step);
      }
      if (kProjects && step < kSkipSteps) {
        CopySkip(pipe, maps.operand, tile, step);
      } else {
        CopyInput(pipe, maps.input, tile, step - kSkipSteps);
      }
    }
    if constexpr (kOperandStages != 0) {
      pipe.operands.AwaitEmpty();
      pipe.operands.Full().ArriveExpecting(kOperandBytes);
      CopyRows(pipe.base + pipe.OperandOffset(), maps.operand, pipe.operands.Full(),
               tile.Channel() * kStagedSize, tile.Row());
      pipe.operands.Advance();
    }
  }
}

using Sums = Sum[kTileChannels / 2];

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
                                                   step + i + k != kFirst);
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

constexpr bool kCorrectsBorders = kHasZeroPoint && kPadded;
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

// Where a thread past the last channel reads instead.
inline int Readable(int channel) {
  return Output::kPaddedChannels % kTileChannels ? min(channel, Output::kPaddedChannels - kVector)
                                                 : channel;
}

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
    Constants four = constants.Get(slab, i);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (kCorrectsBorders) {
        const int* corrections = params.corrections + rows[r].corrections + Readable(channel);
        four.corrections = __ldg(reinterpret_cast<const int4*>(corrections) + i);
      }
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
    // Taking turns also keeps a team from waiting a lap ahead on the ring that they all share.
    if (kTeams > 1 && !tile.IsFirst()) AwaitThreads<64 * kTeamWarps>(kFirstTurnBarrier + team);
    Sums skip_sums, sums;
    const int warpgroup = unsigned(own_warp) / 4;
    auto last_step =
        StartProduct<0, kSkipSteps, Projection::Input>(skip_sums, pipe, warpgroup, pipe.steps);
    last_step = StartProduct<kSkipSteps, kSteps, Input>(sums, pipe, warpgroup, last_step);
    if constexpr (kTeams > 1) {
      if (!tile.IsLast()) ReleaseThreads<64 * kTeamWarps>(kFirstTurnBarrier + (team + 1) % kTeams);
      pipe.steps.Advance((kTeams - 1) * kSteps);
    }
    const unsigned row = tile.Row() + own_row;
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
