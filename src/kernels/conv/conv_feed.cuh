// Brings tiles of a convolution's input and weights to shared memory, for cards with no TMA. Blocks
// are persistent and keep their channels. Copies run ahead of the math from tile to tile: by
// cp.async from Ampere on, and before that through registers, one step ahead.
//
// A step is knob::depth bytes of the product's depth.
// knob::resident keeps a block's weights in shared memory for all of its tiles.
// knob::halo, where the output has the input's size, copies each pixel once instead of once a tap.
// A step is then knob::taps taps of one slice of the channels. A tap is a fixed number of rows
// further on, and one outside the image reads a line of padding instead.
//
// The host defines what conv.cuh needs, and the knobs.
#pragma once

#include "conv.cuh"

namespace ci8 {

constexpr int kTileRows = knob::rows, kTileChannels = knob::channels, kTileDepth = knob::depth;
constexpr int kChannelWarps = kTileChannels / 64, kThreads = 32 * knob::row_warps * kChannelWarps;
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, kTileChannels);
constexpr bool kHalo = knob::halo, kResident = knob::resident, kCopiesAhead = FEATURE_LEVEL >= 80;
constexpr int kStages = knob::stages, kStepTaps = knob::taps;
constexpr int kChunks = kTileDepth / 16, kRowsPerPass = kThreads / kChunks;
constexpr int kSliceDepth = kChunks * kChunkDepth, kSlicedDepth = kHalo ? kTapDepth : kDepth;
constexpr int kStepsPerSlice = kHalo ? kTaps / kStepTaps : 1;
constexpr int kSteps = CeilDiv(kSlicedDepth, kSliceDepth) * kStepsPerSlice;
static_assert(kTileRows % kRowsPerPass == 0 && kTileChannels % kRowsPerPass == 0);
static_assert(kCopiesAhead || kStages == 2);

// How many pixels of the input a tap lies after the first.
constexpr int PixelsOn(unsigned tap) {
  return tap / WindowX::kSize * WindowY::kDilation * Input::kWidth +
         tap % WindowX::kSize * WindowX::kDilation;
}

constexpr int kInputRows = kTileRows + (kHalo ? PixelsOn(kTaps - 1) : 0);
constexpr int kInputPasses = CeilDiv(kInputRows, kRowsPerPass);
constexpr int kWeightPasses = kTileChannels / kRowsPerPass;
constexpr int kInputSlots = CeilDiv(kStages - 1, kStepsPerSlice) + 1;
constexpr int kWeightSlots = kResident ? kSteps : kStages;
constexpr int kInputBytes = CeilDiv(kInputRows, 8) * 8 * kTileDepth;
constexpr int kTapBytes = kTileChannels * kTileDepth, kWeightBytes = kStepTaps * kTapBytes;
constexpr int kWeightsAt = kInputSlots * kInputBytes;
constexpr int kPaddingAt = kWeightsAt + kWeightSlots * kWeightBytes;
constexpr int kFeedBytes = kPaddingAt + (kHalo ? 128 : 0);

// Places in a slot. The same chunk of any eight rows that follow each other meets every bank.
constexpr unsigned InputPlace(unsigned row, unsigned chunk) {
  return row * kTileDepth + (chunk ^ row / (8 / kChunks) % kChunks) * 16;
}

// The same holds for two neighbouring channels of every sixteen, which are a matrix's columns.
constexpr unsigned WeightPlace(unsigned channel, unsigned chunk) {
  const unsigned turn = kChunks == 4 ? channel / 16 % 4 : channel / 16 % 4 * 2 + channel % 2;
  return channel * kTileDepth + (chunk ^ turn) * 16;
}

// A bit for each tap that lies inside the image.
using TapMask = Either<(kTaps > 32), unsigned long long, unsigned>::Type;

inline TapMask TapsInside(const Patch& patch) {
  TapMask line = 0, all = 0;
#pragma unroll
  for (int x = 0; x < WindowX::kSize; ++x)
    line |= TapMask(unsigned(patch.x + x * WindowX::kDilation) < Input::kWidth) << x;
#pragma unroll
  for (int y = 0; y < WindowY::kSize; ++y) {
    if (unsigned(patch.y + y * WindowY::kDilation) < Input::kHeight)
      all |= line << y * WindowX::kSize;
  }
  return all;
}

inline int FirstChannel() { return blockIdx.x % kChannelTiles * kTileChannels; }

// A block's tiles. The grid is a multiple of kChannelTiles.
struct Tile {
  int index = blockIdx.x / kChannelTiles;

  static int Count(const KernelParams& params) {
    return CeilDiv(params.batch * Output::kPixels, kTileRows);
  }
  bool Exists(const KernelParams& params) const { return index < Count(params); }
  bool IsFirst() const { return index == blockIdx.x / kChannelTiles; }
  Tile Next() const { return {int(index + gridDim.x / kChannelTiles)}; }
  int Row(const KernelParams& params) const {
    return (params.backwards ? Count(params) - 1 - index : index) * kTileRows;
  }
};

// A place in the rings. The copies and the math each have one.
struct Cursor {
  unsigned step = 0, input_slot = 0, weight_slot = 0;

  unsigned Slice() const { return step / kStepsPerSlice; }
  unsigned FirstTap() const { return step % kStepsPerSlice * kStepTaps; }
  unsigned Input() const { return input_slot * kInputBytes; }
  unsigned Weights() const { return kWeightsAt + (kResident ? step : weight_slot) * kWeightBytes; }

  // Returns whether the tile has more steps.
  bool Advance() {
    if (++weight_slot == kStages) weight_slot = 0;
    if (++step % kStepsPerSlice == 0 && ++input_slot == kInputSlots) input_slot = 0;
    if (step == kSteps) step = 0;
    return step != 0;
  }
};

// A thread's copies of N chunks to one slot.
template <int N>
struct Copies {
  uint4 held[N];
  int slot = -1;  // for which they are held

  void Start(int i, char* shared, const void* source, bool valid, unsigned filler) {
    const uint4 filled{filler, filler, filler, filler};
    if constexpr (!kCopiesAhead) {
      held[i] = filled;
      if (valid) held[i] = *static_cast<const uint4*>(source);
    } else if (valid || filler == 0) {
      asm volatile(
          "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
          "l"(source), "r"(valid ? 16 : 0)
          : "memory");
    } else {
      *reinterpret_cast<uint4*>(shared) = filled;
    }
  }
};

// A thread copies the same chunk of every kRowsPerPass-th row.
class Feed {
 public:
  Feed(const KernelParams& params, char* shared) : params_(params), shared_(shared) {
    if (kHalo && threadIdx.x < 32)
      reinterpret_cast<unsigned*>(shared + kPaddingAt)[threadIdx.x] = PaddingWord(params);
  }

  // Starts the copies of the next step, into slots that the block must have finished with.
  void Start() {
    inputs_.slot = weights_.slot = -1;
    if (tile_.Exists(params_)) {
      if (at_.step == 0) FindRows();
      if (at_.FirstTap() == 0) StartInput();
      if (!kResident || tile_.IsFirst()) StartWeights();
      if (!at_.Advance()) tile_ = tile_.Next();
    }
    if constexpr (kCopiesAhead) asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Returns once the oldest step is in shared memory, and every warp has finished the one before.
  void Await() const {
    if constexpr (kCopiesAhead) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    } else {
      auto put = [&](unsigned place, uint4 chunk) {
        *reinterpret_cast<uint4*>(shared_ + place) = chunk;
      };
#pragma unroll
      for (int i = 0; i < kInputPasses; ++i) {
        if (inputs_.slot >= 0 && HasRow(i)) put(inputs_.slot + OwnInput(i), inputs_.held[i]);
      }
#pragma unroll
      for (int i = 0; i < kStepTaps * kWeightPasses; ++i) {
        if (weights_.slot >= 0) put(weights_.slot + OwnWeights(i), weights_.held[i]);
      }
    }
    __syncthreads();
  }

 private:
  static constexpr bool kRowsFollow =
      kHalo || (kTaps == 1 && !kPadded && WindowY::kStride * WindowX::kStride == 1);

  static unsigned Row(int pass) { return threadIdx.x / kChunks + pass * kRowsPerPass; }
  static unsigned Chunk() { return threadIdx.x % kChunks; }
  static bool HasRow(int pass) {
    return (pass + 1) * kRowsPerPass <= kInputRows || Row(pass) < kInputRows;
  }
  static unsigned OwnInput(int pass) {
    return InputPlace(Row(0), Chunk()) + pass * kRowsPerPass * kTileDepth;
  }
  static unsigned OwnWeights(int i) {
    return i / kWeightPasses * kTapBytes + WeightPlace(Row(i % kWeightPasses), Chunk());
  }

  unsigned Depth() const { return at_.Slice() * kSliceDepth + Chunk() * kChunkDepth; }
  bool InDepth() const { return kSlicedDepth % kSliceDepth == 0 || Depth() < kSlicedDepth; }

  void FindRows() {
    const int first = tile_.Row(params_);
    if constexpr (kRowsFollow) {
      pixels_[0] = first + Row(0) + WindowY::Start(0) * Input::kWidth + WindowX::Start(0);
    } else {
#pragma unroll
      for (int i = 0; i < kInputPasses; ++i) {
        const Patch patch(min(int(first + Row(i)), params_.batch * Output::kPixels - 1), 0);
        pixels_[i] = patch.pixel, inside_[i] = TapsInside(patch);
      }
    }
  }

  void StartInput() {
    const unsigned k = InDepth() ? Depth() : 0, tap = kRowsFollow ? 0 : k / kTapDepth;
    const auto* first = static_cast<const Input::Element*>(params_.input) +
                        (Layout().Start(FirstChannel()) + k - tap * kTapDepth);
    inputs_.slot = at_.Input();
#pragma unroll
    for (int i = 0; i < kInputPasses; ++i) {
      const int pixel = kRowsFollow ? pixels_[0] + i * kRowsPerPass : pixels_[i] + PixelsOn(tap);
      const bool valid =
          InDepth() && (kRowsFollow ? unsigned(pixel) < params_.batch * Input::kPixels
                                    : !kPadded || (inside_[i] >> tap & 1));
      // A copy of no bytes reads nothing, so its address need not be in the tensor.
      if (HasRow(i)) {
        inputs_.Start(i, shared_ + inputs_.slot + OwnInput(i), first + int64(pixel) * Input::kPitch,
                      valid, kRowsFollow ? 0 : PaddingWord(params_));
      }
    }
  }

  void StartWeights() {
    const int channel = FirstChannel() + Row(0);
    const Weight* first = WeightsOf(params_, channel) + (at_.FirstTap() * kTapDepth + Depth());
    weights_.slot = at_.Weights();
#pragma unroll
    for (int i = 0; i < kStepTaps * kWeightPasses; ++i) {
      const int on = i % kWeightPasses * kRowsPerPass;
      const bool exists =
          Output::kPaddedChannels % kTileChannels == 0 || channel + on < Output::kPaddedChannels;
      weights_.Start(i, shared_ + weights_.slot + OwnWeights(i),
                     first + (int64(on) * kDepth + i / kWeightPasses * kTapDepth),
                     exists && InDepth(), 0);
    }
  }

  const KernelParams& params_;
  char* shared_;
  Tile tile_;
  Cursor at_;
  int pixels_[kInputPasses];  // of each row's first tap
  TapMask inside_[kInputPasses];
  Copies<kInputPasses> inputs_;
  Copies<kStepTaps * kWeightPasses> weights_;
};

}  // namespace ci8
