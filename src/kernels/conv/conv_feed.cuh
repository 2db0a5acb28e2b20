// Brings tiles of a convolution's input and weights to shared memory, for cards with no TMA. Blocks
// are persistent and keep their channels. Copies run ahead of the math from tile to tile: by
// cp.async from Ampere on, and before that through registers, which are one more stage. There a
// single stage in shared memory will do, if another block multiplies while this one refills it.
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
#include "copies.cuh"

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
// A loop over so few is unrolled, and their taps are then constants.
constexpr int kUnrolledSteps = kStepsPerSlice <= 3 ? kStepsPerSlice : 1;
static_assert(kTileChannels % kRowsPerPass == 0);
static_assert(kCopiesAhead ? kStages >= 2 : kStages <= 2);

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

// The compiler then adds constants to it last, where an instruction takes them for free.
inline unsigned Opaque(unsigned address) {
  asm("" : "+r"(address));
  return address;
}

template <class T>
T& InShared(unsigned address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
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

// Counts from 0 to kCount - 1, and returns whether it has started again.
template <int kCount>
bool Turn(unsigned& index) {
  index = kCount == 1 ? 0 : kCount == 2 ? index ^ 1 : index + 1 == kCount ? 0 : index + 1;
  return index == 0;
}

// A place in the rings. The copies and the math each have one.
struct Cursor {
  unsigned slice = 0, step_of_slice = 0, input_slot = 0, weight_slot = 0;

  unsigned FirstTap() const { return step_of_slice * kStepTaps; }
  unsigned FirstPixel() const {
    return kStepTaps == 1 ? PixelsOn(step_of_slice) : step_of_slice * PixelsOn(kStepTaps);
  }
  unsigned Input() const { return input_slot * kInputBytes; }
  unsigned Weights() const {
    const unsigned streamed = kStepsPerSlice == 1 ? input_slot : weight_slot;
    return kWeightsAt +
           (kResident ? slice * kStepsPerSlice + step_of_slice : streamed) * kWeightBytes;
  }

  // Tells the compiler how many steps of a tile lie behind, less any multiple of kUnrolledSteps.
  void Assume(int steps) {
    if constexpr (kUnrolledSteps == kStepsPerSlice) step_of_slice = steps % kStepsPerSlice;
  }

  // Returns whether the tile has more steps.
  bool Advance() {
    Turn<kStages>(weight_slot);
    if (!Turn<kStepsPerSlice>(step_of_slice)) return true;
    Turn<kInputSlots>(input_slot);
    return !Turn<kSteps / kStepsPerSlice>(slice);
  }
};

// Writes zeros unless `valid`.
inline void CopyChunkIf(bool wanted, unsigned shared, const void* source, bool valid) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0;"
      "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }" ::"r"(shared),
      "l"(source), "r"(valid ? 16 : 0), "r"(int(wanted))
      : "memory");
}

inline void LoadChunkIf(bool wanted, uint4& chunk, const void* source) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
               : "l"(source), "r"(int(wanted))
               : "memory");
}

// A thread copies the same chunk of every kRowsPerPass-th row. Its copies have no branches, so that
// they can go between the instructions of the math: while a block's warps only copy, nothing
// multiplies.
class Feed {
 public:
  Feed(const KernelParams& params, unsigned shared)
      : params_(params),
        own_input_(Opaque(shared + InputPlace(Row(0), Chunk()))),
        own_weights_(Opaque(shared + WeightPlace(Row(0), Chunk()))) {
    if (kHalo && threadIdx.x < 32)
      InShared<unsigned>(shared + kPaddingAt + 4 * threadIdx.x) = PaddingWord(params);
    EnterTile();
  }

  // Starts the first copies, and calls `meanwhile` before it waits for any.
  template <class Work>
  void Begin(Work meanwhile) {
#pragma unroll 1
    for (int i = 0; i < (kCopiesAhead ? kStages - 1 : 1); ++i) Fetch(0, 1);
    if constexpr (!kStreamsWeights) CopyAllWeights();
    meanwhile();
    if constexpr (kLandsEarly) Start();
  }

  // As Cursor::Assume, of the math.
  void Assume(int steps) { at_.Assume(steps + kLead), held_at_.Assume(steps + kLead - 1); }

  // Does one part of a step's copying, into slots that the block has finished with.
  void Start(int part = 0, int parts = 1) {
    if (kLandsEarly && part == 0) Land();
    if (!kLandsEarly || parts == 1) return Fetch(part, parts);
    if (part > 0) Fetch(part - 1, parts - 1);  // later, since the stores still read the registers
  }

  // Returns once the oldest step is in shared memory, and every warp has finished the one before.
  void Await() const {
    if constexpr (kCopiesAhead) {
      AwaitChunks<kStages - 2>();
    } else if constexpr (!kLandsEarly) {
      __syncthreads();
      Land();
    }
    __syncthreads();
  }

  void Drain() const {
    if constexpr (kCopiesAhead) AwaitChunks<0>();
  }

 private:
  static constexpr bool kLandsEarly = !kCopiesAhead && kStages == 2;
  static constexpr int kLead = kStages - kCopiesAhead;  // the steps by which it is ahead
  // Resident weights would take up registers long after the first tile.
  static constexpr bool kStreamsWeights = kCopiesAhead || !kResident;
  // Copies that only the first tile wants are worth a branch.
  static constexpr bool kBranches = kCopiesAhead && kResident;
  static constexpr int kWeightCopies = kStreamsWeights * kStepTaps * kWeightPasses;
  static constexpr bool kRowsFollow =
      kHalo || (kTaps == 1 && !kPadded && WindowY::kStride * WindowX::kStride == 1);

  static unsigned Row(int pass) { return threadIdx.x / kChunks + pass * kRowsPerPass; }
  static unsigned Chunk() { return threadIdx.x % kChunks; }

  // Copies are numbered from the input's first to the weights' last.
  static bool Has(const Cursor& at, int i) {
    return i >= kInputPasses ||
           (at.FirstTap() == 0 && ((i + 1) * kRowsPerPass <= kInputRows || Row(i) < kInputRows));
  }

  unsigned Place(const Cursor& at, int i) const {
    if (i < kInputPasses) return Opaque(own_input_ + at.Input()) + i * 16 * kThreads;
    i -= kInputPasses;
    return Below(Opaque(own_weights_ + at.Weights()), i % kWeightPasses * kRowsPerPass) +
           i / kWeightPasses * kTapBytes;
  }

  // The place of the same chunk, whole passes further on.
  static unsigned Below(unsigned place, unsigned rows) {
    return (place ^ WeightPlace(rows, 0) % kTileDepth) + rows * kTileDepth;
  }

  void Fetch(int part, int parts) {
    constexpr int kSpread = kInputPasses + !kBranches * kWeightCopies;
    if (part == 0) Plan();
#pragma unroll
    for (int i = 0; i < kSpread; ++i) {
      if (i * parts / kSpread != part) continue;
      i < kInputPasses ? StartInput(i) : StartWeights(i - kInputPasses);
    }
    if (part + 1 < parts) return;
    if (kBranches && tile_.IsFirst()) {
#pragma unroll
      for (int i = 0; i < kWeightCopies; ++i) StartWeights(i);
    }
    if constexpr (kCopiesAhead) {
      CommitChunks();
    } else {
      __syncwarp();  // or the loads sink to their use
    }
    held_at_ = at_;
    if (!at_.Advance()) tile_ = tile_.Next(), EnterTile();
  }

  void Land() const {
#pragma unroll
    for (int i = 0; i < kInputPasses + kWeightCopies; ++i) {
      if (Has(held_at_, i)) InShared<uint4>(Place(held_at_, i)) = held_[i];
    }
  }

  void CopyAllWeights() const {
    constexpr int kSliceTaps = kHalo ? kTaps : 1;
#pragma unroll 18
    for (unsigned i = 0; i < kSteps * kStepTaps * kWeightPasses; ++i) {
      const unsigned matrix = i / kWeightPasses, row = Row(i % kWeightPasses);
      const unsigned depth = matrix / kSliceTaps * kSliceDepth + Chunk() * kChunkDepth;
      uint4 chunk = {};
      LoadChunkIf(
          depth < kSlicedDepth && FirstChannel() + row < Output::kPaddedChannels, chunk,
          WeightsOf(params_, FirstChannel() + row) + matrix % kSliceTaps * kTapDepth + depth);
      InShared<uint4>(Below(own_weights_, i % kWeightPasses * kRowsPerPass) + kWeightsAt +
                      matrix * kTapBytes) = chunk;
    }
  }

  // No stored result depends on a row outside the tensor, so the last row is read in its place.
  void EnterTile() {
    const unsigned first = tile_.Row(params_) + Row(0), last = params_.batch * Output::kPixels - 1;
#pragma unroll
    for (int i = 0; i < kInputPasses; ++i) {
      const unsigned row = first + i * kRowsPerPass;
      if constexpr (kRowsFollow) {
        pixels_[i] = min(row + WindowY::Start(0) * Input::kWidth + WindowX::Start(0), last);
      } else {
        const Patch patch(min(row, last), 0);
        pixels_[i] = patch.pixel, inside_[i] = TapsInside(patch);
      }
    }
    Pin(pixels_);
  }

  void Plan() {
    const unsigned start = at_.slice * kSliceDepth, own = Chunk() * kChunkDepth,
                   depth = start + own;
    in_depth_ = kSlicedDepth % kSliceDepth == 0 || depth < kSlicedDepth;
    tap_ = kRowsFollow || !in_depth_ ? 0 : (kTapDepth % kSliceDepth ? depth : start) / kTapDepth;
    input_ = static_cast<const Input::Element*>(params_.input) +
             (Layout().Start(FirstChannel()) + own) + int64(PixelsOn(tap_)) * Input::kPitch +
             int(start - tap_ * kTapDepth);
    weights_ =
        WeightsOf(params_, FirstChannel() + Row(0)) + own + (at_.FirstTap() * kTapDepth + start);
    asm("" : "+l"(input_), "+l"(weights_));
  }

  void StartInput(int i) {
    constexpr bool kPads = kPadded && !kRowsFollow;
    Copy(i, input_ + int64(pixels_[i]) * Input::kPitch,
         in_depth_ && (!kPads || (inside_[i] >> tap_ & 1)), kPads ? PaddingWord(params_) : 0);
  }

  void StartWeights(int i) {
    const int on = i % kWeightPasses * kRowsPerPass;
    const bool exists = Output::kPaddedChannels % kTileChannels == 0 ||
                        FirstChannel() + Row(0) + on < Output::kPaddedChannels;
    Copy(kInputPasses + i, weights_ + (int64(on) * kDepth + i / kWeightPasses * kTapDepth),
         exists && in_depth_, 0);
  }

  // Reads nothing unless `valid`, so the source need not then lie in a tensor.
  void Copy(int i, const void* source, bool valid, unsigned filler) {
    const uint4 filled{filler, filler, filler, filler};
    if constexpr (kCopiesAhead) {
      // Before it ends a block waits for these copies, so none goes past its last tile.
      const bool wanted = Has(at_, i) && tile_.Exists(params_);
      CopyChunkIf(wanted && (valid || filler == 0), Place(at_, i), source, valid);
      if (wanted && !valid && filler != 0) InShared<uint4>(Place(at_, i)) = filled;
    } else {
      if (!valid) held_[i] = filled;
      LoadChunkIf(Has(at_, i) && valid, held_[i], source);
    }
  }

  const KernelParams& params_;
  const unsigned own_input_, own_weights_;  // the places of its first row in the first slots
  Tile tile_;
  Cursor at_;
  int pixels_[kInputPasses];  // of each row's first tap
  TapMask inside_[kInputPasses];

  // The step that is being copied, as Plan leaves it.
  const Input::Element* input_;
  const Weight* weights_;
  unsigned tap_;
  bool in_depth_;

  // The step that is on its way through registers.
  Cursor held_at_;
  uint4 held_[kInputPasses + kWeightCopies] = {};
};

}  // namespace ci8
