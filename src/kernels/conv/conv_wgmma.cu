// Convolution on Hopper. Blocks are persistent: one thread keeps the copy engine ahead of the
// warpgroups, across tiles, so memory stays busy while they run the epilogue.
//
// knob::resident keeps a block's weights in shared memory for all of its tiles.
// knob::halo, at stride 1, copies each input pixel once instead of once a tap: rows then count
// the pixels of a padded image, so a tap is a fixed number of rows further on.
//
// The copy engine pads with zeros, so another zero point needs corrections that differ near the
// borders. All places from kFirstInner to kLastInner along an axis share theirs.
//
// The host defines what conv.cuh needs, the knobs, kHaloHeight, kHaloWidth, kInputRows, and those
// two for Y and X.
#include "conv.cuh"
#include "hopper.cuh"

namespace ci8 {

constexpr int kTileRows = knob::rows, kTileChannels = knob::channels, kTileDepth = knob::depth;
constexpr int kStages = knob::stages, kOperandStages = knob::operand_stages;
constexpr bool kResident = knob::resident, kHalo = knob::halo;
constexpr int kConsumerWarps = kTileRows / 16, kThreads = 32 * kConsumerWarps + 32;
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, kTileChannels);
constexpr int kSlabChannels = SlabChannels(kTileChannels), kSlabs = kTileChannels / kSlabChannels;
constexpr int kVector = kSlabChannels / 4, kFours = kVector / 4;
constexpr bool kPlainRows = kTaps == 1 && !kPadded && WindowY::kStride * WindowX::kStride == 1;
constexpr int kImageRows = kHalo ? kHaloHeight * kHaloWidth : Output::kPixels;

constexpr int kStepsPerTap = CeilDiv(kTapDepth, kTileDepth);
constexpr int kWeightSteps = kTaps * kStepsPerTap, kSteps = kHalo ? kStepsPerTap : kWeightSteps;
constexpr int kInputBytes = kInputRows * kTileDepth, kWeightBytes = kTileChannels * kTileDepth;
constexpr int kInputSlotBytes = CeilDiv(kInputBytes, 1024) * 1024;
constexpr int kSlabBytes = kTileRows * kSlabChannels, kOperandBytes = kTileRows * kTileChannels;
constexpr int kWeightsAt = kStages * kInputSlotBytes;
constexpr int kOperandsAt = kWeightsAt + (kResident ? kWeightSteps : kStages) * kWeightBytes;
constexpr int kBarriersAt = kOperandsAt + kOperandStages * kOperandBytes;

struct Pipeline {
  unsigned base;
  Ring<kStages> steps{base + kBarriersAt};
  Ring<kOperandStages> operands{steps.barriers + steps.kBarrierBytes};
  Barrier resident{operands.barriers + operands.kBarrierBytes};

  unsigned InputSlot() const { return base + steps.slot * kInputSlotBytes; }
  unsigned WeightSlot(int slot) const { return base + kWeightsAt + slot * kWeightBytes; }
  int OperandOffset() const { return kOperandsAt + operands.slot * kOperandBytes; }
};

// With resident weights the grid is a multiple of kChannelTiles, so a block keeps its channels.
struct Tile {
  int index = blockIdx.x, row_tiles;
  bool backwards;

  explicit Tile(const KernelParams& params)
      : row_tiles(CeilDiv(params.batch * kImageRows, kTileRows)), backwards(params.backwards) {}
  bool Exists() const { return index < row_tiles * kChannelTiles; }
  void Next() { index += gridDim.x; }
  int Row() const {
    const int place = unsigned(index) / kChannelTiles;
    return (backwards ? row_tiles - 1 - place : place) * kTileRows;
  }
  int Channel() const {
    return unsigned(kResident ? blockIdx.x : index) % kChannelTiles * kTileChannels;
  }
  int Slab() const { return Channel() / kSlabChannels; }
};

constexpr int DepthOfStep(unsigned step) {
  return step / kStepsPerTap * kTapDepth + step % kStepsPerTap * kTileDepth;
}

inline void CopyInput(const Pipeline& pipe, const TensorMap& map, const Tile& tile, unsigned step) {
  const unsigned row = tile.Row(), tap = step / kStepsPerTap;
  const int channel = Layout().Start(tile.Channel()) + step % kStepsPerTap * kTileDepth;
  if constexpr (kPlainRows) {
    CopyRows(pipe.InputSlot(), map, pipe.steps.Full(), channel, row);
  } else {
    constexpr int kWidth = kHalo ? kHaloWidth : Output::kWidth;
    CopyTap(pipe.InputSlot(), map, pipe.steps.Full(), channel, WindowX::Start(row % kWidth),
            WindowY::Start(row % kImageRows / kWidth), row / kImageRows,
            tap % WindowX::kSize * WindowX::kDilation, tap / WindowX::kSize * WindowY::kDilation);
  }
}

inline void Produce(Pipeline pipe, const KernelParams& params, const TensorMaps& maps) {
  Tile tile(params);
  Prefetch(maps.input);
  if (kOperandStages) Prefetch(maps.operand);
  constexpr int kStepBytes = kInputBytes + (kResident ? 0 : kWeightBytes);

  // Weights do not depend on the layer before, so the first ones go ahead.
  int ahead = kResident ? 0 : Min(kStages, kSteps);
  if constexpr (kResident) {
    pipe.resident.ArriveExpecting(kWeightSteps * kWeightBytes);
    for (int step = 0; step < kWeightSteps; ++step) {
      CopyWeights(pipe.WeightSlot(step), maps.weights, pipe.resident, DepthOfStep(step),
                  tile.Slab());
    }
  }
  for (auto ring = pipe.steps; ring.slot < ahead; ++ring.slot) {
    ring.Full().ArriveExpecting(kStepBytes);
    CopyWeights(pipe.WeightSlot(ring.slot), maps.weights, ring.Full(), DepthOfStep(ring.slot),
                tile.Slab());
  }
  AwaitPreviousKernel();

  for (; tile.Exists(); tile.Next()) {
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step, pipe.steps.Advance()) {
      if (ahead > 0) {
        --ahead;
      } else {
        pipe.steps.AwaitEmpty();
        pipe.steps.Full().ArriveExpecting(kStepBytes);
        if constexpr (!kResident) {
          CopyWeights(pipe.WeightSlot(pipe.steps.slot), maps.weights, pipe.steps.Full(),
                      DepthOfStep(step), tile.Slab());
        }
      }
      CopyInput(pipe, maps.input, tile, step);
    }
    if constexpr (kOperandStages != 0) {
      pipe.operands.AwaitEmpty();
      pipe.operands.Full().ArriveExpecting(kOperandBytes);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        CopyRows(pipe.base + pipe.OperandOffset() + slab * kSlabBytes, maps.operand,
                 pipe.operands.Full(), tile.Channel() + kSlabChannels * slab, tile.Row());
      }
      pipe.operands.Advance();
    }
  }
}

using Sums = int[kTileChannels / 2];

inline void Multiply(Sums& sums, Pipeline& pipe, int warpgroup) {
  auto previous = pipe.steps;
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step, pipe.steps.Advance()) {
    const auto input = MatrixDescriptor<kTileDepth>(pipe.InputSlot() + warpgroup * 64 * kTileDepth);
    const auto weights =
        MatrixDescriptor<kTileDepth>(pipe.WeightSlot(kResident ? step : pipe.steps.slot));
    pipe.steps.AwaitFull();
    BeginWgmmas();
#pragma unroll
    for (int tap = 0; tap < (kHalo ? kTaps : 1); ++tap) {
      const int shift = tap / WindowX::kSize * WindowY::kDilation * kHaloWidth +
                        tap % WindowX::kSize * WindowX::kDilation;
#pragma unroll
      for (int k = 0; k < kTileDepth; k += 32) {
        Wgmma(sums, input + (shift * kTileDepth + k) / 16,
              weights + (tap * kStepsPerTap * kWeightBytes + k) / 16, step + tap + k != 0);
      }
    }
    CommitWgmmas();
    if (step > 0) {
      AwaitWgmmas<1>();
      previous.Release();
    }
    previous = pipe.steps;
  }
  AwaitWgmmas<0>();
  previous.Release();
  Pin(sums);
}

// The row of the output that a row of the product belongs to, or -1.
inline int OutputRow(unsigned row, int batch) {
  if (row >= batch * kImageRows) return -1;
  if constexpr (!kHalo) return row;
  const int y = row % kImageRows / kHaloWidth, x = row % kHaloWidth;
  if (y >= Output::kHeight || x >= Output::kWidth) return -1;
  return row / kImageRows * Output::kPixels + y * Output::kWidth + x;
}

// Where registers allow, the epilogue's constants are loaded ahead and kept from tile to tile.
constexpr bool kKeepConstants = kSlabs == 1 || kThreads * knob::blocks <= 384;
constexpr bool kCorrectsBorders = kHasZeroPoint && kPadded;
using Finishers = Finisher<4, kHasZeroPoint && !kCorrectsBorders>[kFours];

inline const int* BorderCorrections(const KernelParams& params, unsigned row) {
  auto merged = [](int at, int first, int last) { return at - min(max(at, first), last) + first; };
  const int y = merged(row % Output::kPixels / Output::kWidth, kFirstInnerY, kLastInnerY);
  const int x = merged(row % Output::kWidth, kFirstInnerX, kLastInnerX);
  constexpr int kColumns = Output::kWidth - (kLastInnerX - kFirstInnerX);
  return params.corrections + (y * kColumns + x) * Output::kPaddedChannels;
}

// Where a thread past the last channel reads instead.
inline int Readable(int channel) {
  return Output::kPaddedChannels % kTileChannels ? min(channel, Output::kPaddedChannels - kVector)
                                                 : channel;
}

// A thread has kVector channels of two rows in each slab. It finishes four at a time, which keeps
// few constants in registers, and stores them all at once.
inline void FinishSlab(const Sums& sums, int slab, Finishers& finishers, const KernelParams& params,
                       int first_row, int channel, const char* staged) {
  int rows[2];
  Finisher<kVector>::Operands operands[2];
  Pack<Output::Element, kVector> results[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    rows[r] = OutputRow(first_row + 8 * r, params.batch);
    operands[r].Load(params, max(rows[r], 0), Readable(channel), staged + 8 * r * kSlabChannels);
  }
#pragma unroll
  for (int i = 0; i < kFours; ++i) {
    if (!kKeepConstants) finishers[i] = {params, Readable(channel) + 4 * i};
    const int* eight = &sums[32 * slab + 8 * i];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int own[4] = {eight[2 * r], eight[2 * r + 1], eight[2 * r + 4], eight[2 * r + 5]};
      if constexpr (kCorrectsBorders) {
        const int* corrections = BorderCorrections(params, max(rows[r], 0)) + Readable(channel);
        const int4 four = __ldg(reinterpret_cast<const int4*>(corrections) + i);
        own[0] += four.x, own[1] += four.y, own[2] += four.z, own[3] += four.w;
      }
      results[r].SetFour(i, finishers[i].Finish(own, params, operands[r].Four(i)));
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (rows[r] >= 0 && channel == Readable(channel)) {
      Output::Store(params.output, rows[r], channel, results[r]);
    }
  }
}

inline void Consume(Pipeline pipe, const KernelParams& params, const char* shared) {
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32;
  const int own_row = warpgroup * 64 + threadIdx.x / 32 % 4 * 16 + lane / 4;
  const int own_channel = lane % 4 * kVector;
  Tile tile(params);
  Finishers finishers[kSlabs];
  auto keep_constants = [&] {
#pragma unroll
    for (int i = 0; kKeepConstants && i < kFours * kSlabs; ++i) {
      const int channel = tile.Channel() + i / kFours * kSlabChannels + own_channel;
      finishers[i / kFours][i % kFours] = {params, Readable(channel) + i % kFours * 4};
    }
  };
  if constexpr (kResident) keep_constants();
  AwaitPreviousKernel();
  if constexpr (kResident) pipe.resident.Wait(0);

  for (; tile.Exists(); tile.Next()) {
    if constexpr (!kResident) keep_constants();
    Sums sums;
    Multiply(sums, pipe, warpgroup);
    if constexpr (kOperandStages != 0) pipe.operands.AwaitFull();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      FinishSlab(sums, slab, finishers[slab], params, tile.Row() + own_row,
                 tile.Channel() + kSlabChannels * slab + own_channel,
                 shared + pipe.OperandOffset() + slab * kSlabBytes + own_row * kSlabChannels +
                     own_channel);
    }
    if constexpr (kOperandStages != 0) {
      pipe.operands.ReleaseAfterLoads();
      pipe.operands.Advance();
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, knob::blocks)
    KERNEL_NAME(const __grid_constant__ KernelParams params,
                const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) char shared[];
  ReleaseNextKernel();
  const Pipeline pipe{SharedAddress(shared)};
  if (threadIdx.x == 0) {
    pipe.steps.Init(kConsumerWarps);
    pipe.operands.Init(kConsumerWarps);
    pipe.resident.Init(1);
    FenceAsyncProxy();
  }
  Epilogue<4>::CopyTables(params);
  __syncthreads();
  if (threadIdx.x >= 32 * kConsumerWarps) {
    if (threadIdx.x == 32 * kConsumerWarps) Produce(pipe, params, maps);
  } else {
    Consume(pipe, params, shared);
  }
}

}  // namespace ci8
