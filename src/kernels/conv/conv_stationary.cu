// A 1x1 convolution for Turing, of so little depth that its epilogue counts. Each warp keeps the
// weights of knob::channels channels in registers, and reads eight rows a step straight from
// memory, so the loop has no barrier. One step's epilogue goes between the next step's products.
//
// A thread takes the same 16 of every 64 bytes of depth from both sides, which reorders the sum.
//
// The host defines what conv.cuh needs, the knobs, and Skip, a tensor that is
// fetched to L2 ahead for step kSkipStep, unless that is -1.
#include "conv.cuh"
#include "shared_constants.cuh"

namespace ci8 {

// A team is the warps that share a step's rows.
constexpr int kTeamThreads = 32 * knob::channel_warps, kThreads = kTeamThreads * knob::teams;
constexpr int kTileChannels = knob::channels * knob::channel_warps;
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, kTileChannels);
constexpr int kSlices = CeilDiv(kDepth, 64), kMatrices = knob::channels / 8;
// A step's products and its epilogue each have a part for every four channels of a thread.
constexpr int kOwnChannels = knob::channels / 4, kParts = kOwnChannels / 4;
constexpr int kPartWords = 4 * kSlices / kParts;

using Chunk = Pack<int8, 16>;
using Constants = FourConstants<Epilogue<4>, kHasZeroPoint>;

inline unsigned Lane() { return threadIdx.x % 32; }
inline unsigned Slab() { return threadIdx.x % kTeamThreads / 32; }
inline int FirstChannel() { return blockIdx.x % kChannelTiles * kTileChannels; }
inline int WarpChannel() { return FirstChannel() + Slab() * knob::channels; }
inline int OwnChannel() { return WarpChannel() + Lane() % 4 * kOwnChannels; }
inline int ReadChannel() { return ReadableChannel<kTileChannels, kOwnChannels>(OwnChannel()); }
inline unsigned OwnDepth() { return Lane() % 4 * 16; }

// A thread's chunk of one slice of a row or a filter, given that of the first slice.
inline Chunk LoadSlice(const char* first, int slice) {
  const bool exists = 64 * slice + 64 <= kDepth || 64 * slice + OwnDepth() < kDepth;
  return exists ? Chunk::Load(first + 64 * slice) : Chunk{};
}

inline unsigned PixelOf(unsigned row) {
  constexpr bool kSubsamples = WindowY::kStride * WindowX::kStride > 1;
  return kSubsamples ? Patch(row, 0).pixel : row;
}

// The compiler then keeps it whole, and reaches a row from it in one instruction.
inline const char* Opaque(const void* start, int64 bytes) {
  const char* address = static_cast<const char*>(start) + bytes;
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// What stays with a warp.
class Filters {
 public:
  Filters(const KernelParams& params, char* shared) : shared_{shared} {
#pragma unroll
    for (int n = 0; n < kMatrices; ++n) {
      const int channel = WarpChannel() + ChannelOfColumn<kOwnChannels>(8 * n + Lane() / 4);
      const auto* filter = WeightsOf(params, min(channel, Output::kPaddedChannels - 1));
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice)
        weights_[n][slice] = LoadSlice(reinterpret_cast<const char*>(filter) + OwnDepth(), slice);
    }
    shared_.Load(params, params.corrections, FirstChannel(), kTileChannels,
                 Output::kPaddedChannels);
    Epilogue<4>::CopyTables(params);
    __syncthreads();
#pragma unroll
    for (int part = 0; part < knob::keeps_constants * kParts; ++part)
      kept_[part] = shared_.Get(Slab(), part);
  }

  unsigned Word(int matrix, int k) const { return weights_[matrix][k / 4].word[k % 4]; }
  Constants ConstantsOf(int part) const {
    return knob::keeps_constants ? kept_[part] : shared_.Get(Slab(), part);
  }

 private:
  Chunk weights_[kMatrices][kSlices];
  const SharedConstants<Constants, knob::channels> shared_;
  Constants kept_[kParts];
};

// A thread's row, in step after step of its team.
class Rows {
 public:
  explicit Rows(const KernelParams& params) : last_(params.batch * Output::kPixels - 1) {
    const int steps = last_ / 8 + 1, teams = gridDim.x / kChannelTiles * knob::teams;
    const int team = blockIdx.x / kChannelTiles * knob::teams + threadIdx.x / kTeamThreads;
    row_ = (params.backwards ? steps - 1 - team : team) * 8 + Lane() / 4;
    stride_ = (params.backwards ? -teams : teams) * 8;
    // After a shuffle, ptxas knows that a warp stays together.
    steps_left_ = __shfl_sync(~0u, CeilDiv(steps - team, teams), 0);
  }

  // One before the tensor wraps around, and so lies past its end too.
  unsigned At(int steps_on) const { return row_ + steps_on * stride_; }
  bool Has(unsigned row) const { return row <= last_; }
  unsigned Readable(int steps_on) const { return min(At(steps_on), last_); }
  bool AreLeft() const { return steps_left_ > 0; }
  void Advance() { row_ += stride_, --steps_left_; }

 private:
  const unsigned last_;
  unsigned row_;
  int stride_, steps_left_;
};

// Registers hold one step, which is too little for the latency of DRAM. So each thread of a team
// asks L2 for one place of a later step, in the input or in the skip.
class Prefetcher {
 public:
  explicit Prefetcher(const KernelParams& params) {
    constexpr int kAcross = kTeamThreads / 8, kSize = sizeof(Skip::Element);
    constexpr int kSkipChannels = (kSkipStep >= 0) * Min(kTileChannels, Output::kPaddedChannels);
    const int byte = threadIdx.x % kAcross * (kDepth + kSkipChannels * kSize) / kAcross;
    const int channel = min(FirstChannel(), Output::kPaddedChannels - kSkipChannels);
    rows_on_ = threadIdx.x % kTeamThreads / kAcross - Lane() / 4;
    in_skip_ = kSkipStep >= 0 && byte >= kDepth;
    pitch_ = in_skip_ ? Skip::kPitch * kSize : Input::kPitch;
    start_ = Opaque(in_skip_ ? params.steps[max(kSkipStep, 0)].first_array : params.input,
                    in_skip_ ? channel * kSize + byte - kDepth : byte);
  }

  void Fetch(const Rows& rows, int steps_on) const {
    const unsigned row = rows.At(steps_on) + rows_on_;
    const char* place = start_ + int64(in_skip_ ? row : PixelOf(row)) * pitch_;
    // If the last row stood in for those past it, every team would queue for one line of L2.
    if (rows.Has(row)) PrefetchToL2(place);
  }

 private:
  const char* start_;
  unsigned pitch_;
  int rows_on_;
  bool in_skip_;
};

// One step's registers.
struct Work {
  Chunk input[kSlices];
  Epilogue<kOwnChannels>::Operands operands;
  int sums[kOwnChannels];
  Pack<Output::Element, kOwnChannels> results;

  void LoadInput(const char* own_input, unsigned row) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice)
      input[slice] = LoadSlice(own_input + int64(PixelOf(row)) * Input::kPitch, slice);
  }

  // ptxas would start with all products and end with all of the epilogue, while the tensor cores
  // rest. So a part is made to depend on a result of the part before, by a zero that it cannot see.
  void Await(int part, unsigned result) { Word(part * kPartWords) |= result & blockIdx.y; }

  void Multiply(int part, const Filters& filters) {
#pragma unroll
    for (int i = 0; i < kPartWords * kMatrices; ++i) {
      const int k = part * kPartWords + i / kMatrices, n = i % kMatrices;
      if (k == 0) sums[2 * n] = sums[2 * n + 1] = 0;
      MultiplyAddEightRows<Input::Element>(sums + 2 * n, Word(k), filters.Word(n, k));
    }
  }

  // Returns a word of its results.
  unsigned Finish(int part, const Filters& filters, const KernelParams& params) {
    const int* own = sums + 4 * part;
    const auto four = filters.ConstantsOf(part).Finish<Output::Element>(
        {own[0], own[1], own[2], own[3]}, params, operands.Four(part));
    results.SetFour(part, four);
    return four.word[0];
  }

  void StoreBehind(const Rows& rows, const KernelParams& params) {
    Pin(results.word);  // or the epilogue moves into the branch
    if (rows.Has(rows.At(-1)) && OwnChannel() == ReadChannel())
      StoreOutput<Output>(params, rows.At(-1), OwnChannel(), results);
  }

  unsigned& Word(int k) { return input[k / 4].word[k % 4]; }
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(128) char shared[];
  __builtin_assume(threadIdx.x < kThreads);
  const char* own_input = Opaque(params.input, OwnDepth());
  const Prefetcher prefetcher(params);
  Rows rows(params);
  Work even = {}, odd = {};
  even.LoadInput(own_input, rows.Readable(0));
#pragma unroll
  for (int step = 0; step < knob::ahead; ++step) prefetcher.Fetch(rows, step);
  const Filters filters(params, shared);
  if (!rows.AreLeft()) return;

  // The first step finishes zeros, for a row outside the tensor.
  auto run_step = [&](Work& now, Work& other) {
    other.LoadInput(own_input, rows.Readable(1));
    now.operands.Load(params, rows.Readable(0), ReadChannel());
    if constexpr (knob::ahead > 0) prefetcher.Fetch(rows, knob::ahead);
    __syncwarp();  // or the loads sink to their use
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      now.Multiply(part, filters);
      const unsigned result = other.Finish(part, filters, params);
      if (part + 1 < kParts) now.Await(part + 1, result);
    }
    other.StoreBehind(rows, params);
    rows.Advance();
    if (rows.AreLeft()) return true;
#pragma unroll
    for (int part = 0; part < kParts; ++part) now.Finish(part, filters, params);
    now.StoreBehind(rows, params);
    return false;
  };
#pragma unroll 1
  while (run_step(even, odd) && run_step(odd, even)) {
  }
}

}  // namespace ci8
