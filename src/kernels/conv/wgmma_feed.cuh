// The producer of conv_wgmma.cu, and the places in shared memory that it fills by TMA.
#pragma once

#include "conv.cuh"
#include "hopper.cuh"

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

}  // namespace ci8
