// The mean of each channel and the dense layer after it. With GATES, squeeze-and-excite:
//
//   Input ─► mean ─► Pooled ─► dense ─► Hidden ─► dense ─► Gate ─┐
//     └──────────────────────────────────────────► pointwise ◄───┘ ─► Output
//
// A cluster takes an image. Its blocks divide the pixels and add up their sums, or with
// knob::by_channels they divide the channels and add up the first dense layer's. Without a gate,
// knob::groups clusters each make a part of Hidden. Each layer rounds as it does alone.
//
// The host defines those tensors, an epilogue for each but the first, the knobs, GATES,
// kHiddenCorrects, kGateCorrects and kSharedBytes.
#include "copies.cuh"
#include "mean.cuh"
#include "shared_constants.cuh"

namespace ci8 {

constexpr int kThreads = knob::threads, kCluster = knob::cluster;
constexpr int kChannelParts = knob::by_channels ? kCluster : 1;
constexpr int kPixelParts = kCluster / kChannelParts;
// What one block has of the channels, in vectors of 16, of the pixels, and of Hidden.
constexpr int kVectors = CeilDiv(Input::kPaddedChannels / 16, kChannelParts);
constexpr int kPixels = CeilDiv(Input::kPixels, kPixelParts);
constexpr int kHidden = 16 * CeilDiv(Hidden::kPaddedChannels / 16, knob::groups);
// A thread keeps its vector, and takes every kLanes-th pixel. It has kHeld loads in flight.
constexpr int kLanes = Min(kThreads / kVectors, kPixels), kPasses = CeilDiv(kPixels, kLanes);
constexpr int kRounds = CeilDiv(kPasses, 8), kHeld = CeilDiv(kPasses, kRounds);
constexpr int kSentFours = knob::by_channels ? kHidden / 4 : 4 * kVectors;

using Vector = Pack<Input::Element, 16>;

struct Place {
  int rank = blockIdx.x % kCluster, image = blockIdx.x / kCluster / knob::groups;
  int first_channel = rank % kChannelParts * 16 * kVectors;
  int first_hidden = blockIdx.x / kCluster % knob::groups * kHidden;
};

// A thread's part of the image.
struct Column {
  int channel, first, end;
  Vector held[kHeld];

  explicit Column(const Place& place) : channel(place.first_channel + threadIdx.x % kVectors * 16) {
    const int start = place.rank / kChannelParts * kPixels, lane = threadIdx.x / kVectors;
    first = place.image * Input::kPixels + start + lane;
    const bool exists = lane < kLanes && channel < Input::kPaddedChannels;
    end = exists ? place.image * Input::kPixels + min(start + kPixels, Input::kPixels) : 0;
    channel = min(channel, Input::kPaddedChannels - 16);
  }

  int Row(int round, int i) const { return first + (round * kHeld + i) * kLanes; }

  void Load(const KernelParams& params, int round) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held[i] =
          Row(round, i) < end ? Input::Load<16>(params.input, Row(round, i), channel) : Vector{};
    }
  }

  // Leaves the last round in `held`.
  void Sum(const KernelParams& params, int4 (&partials)[4][kThreads]) {
    int sums[16] = {};
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      Load(params, round);
#pragma unroll
      for (int i = 0; i < 16 * kHeld; ++i) {
        sums[i % 16] =
            Dot4<Input::Element>(held[i / 16].word[i % 16 / 4], 1 << i % 4 * 8, sums[i % 16]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      partials[i][threadIdx.x] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  }

  void Scale(const KernelParams& params, const Gate::Element* gates) {
    const auto gate = Pack<Gate::Element, 16>::Load(gates + threadIdx.x % kVectors * 16);
    Epilogue<4>::Constants constants[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) constants[i].Load(params, channel + 4 * i);
#pragma unroll 1
    for (int round = kRounds - 1; round >= 0; --round) {
      if (round != kRounds - 1) Load(params, round);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (Row(round, i) >= end) break;
        Epilogue<16>::Operands operands;
        operands.Load(params, Row(round, i), channel, &gate);
        Pack<Output::Element, 16> result;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          result.SetFour(j, ApplyToPack<Epilogue<4>, Output::Element>(
                                held[i].Four(j), params, constants[j], operands.Four(j)));
        }
        Output::Store(params.output, Row(round, i), channel, result);
      }
    }
  }
};

inline void Add(int4& total, int4 part) {
  total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
}

inline void AddPartials(const int4 (&partials)[4][kThreads], int* totals) {
  constexpr int kFours = 4 * kVectors,
                kMembers = Min(Min(kThreads / kFours, 16), CeilDiv(kLanes, 4));
  const unsigned vector = threadIdx.x % kVectors, i = threadIdx.x / kVectors % 4;
  const unsigned member = threadIdx.x / kFours;
  if (member >= kMembers) return;
  int4 sum = {};
#pragma unroll 8
  for (unsigned lane = member; lane < kLanes; lane += kMembers)
    Add(sum, partials[i][lane * kVectors + vector]);
  int* four = totals + 16 * vector + 4 * i;
  atomicAdd(four, sum.x), atomicAdd(four + 1, sum.y);
  atomicAdd(four + 2, sum.z), atomicAdd(four + 3, sum.w);
}

// The most threads, up to a warp, that can share each of `outputs` sums of `chunks`.
constexpr int TeamFor(int outputs, int chunks) {
  int team = 1;
  while (team < 32 && team < chunks && 2 * team * outputs <= kThreads) team *= 2;
  return team;
}

// kOutputs filters over kChunks chunks of their depth, in the registers of a block.
template <class From, class To, int kOutputs, int kChunks>
struct Dense {
  static constexpr int kTeam = TeamFor(kOutputs, kChunks), kOwn = CeilDiv(kChunks, kTeam);
  Pack<int8, 16> weights[kOwn];

  Dense(const LayerParams& layer, int first_filter, int first_channel) {
    const int output = threadIdx.x / kTeam, filter = first_filter + output;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int channel = first_channel + 16 * Chunk(i);
      weights[i] = {};
      if (output < kOutputs && filter < To::kPaddedChannels && Chunk(i) < kChunks &&
          channel < From::kPaddedChannels) {
        weights[i] = weights[i].Load(layer.weights + filter * From::kPaddedChannels + channel);
      }
    }
  }

  static int Chunk(int i) { return threadIdx.x % kTeam + i * kTeam; }

  // Between two barriers.
  void Multiply(const unsigned* input, int* sums) const {
    int parts[4] = {};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const auto bytes = Pack<uint8, 16>::Load(input + 4 * min(Chunk(i), kChunks - 1));
#pragma unroll
      for (int w = 0; w < 4; ++w)
        parts[w] = Dot4<typename From::Element>(bytes.word[w], weights[i].word[w], parts[w]);
    }
    int sum = parts[0] + parts[1] + parts[2] + parts[3];
#pragma unroll
    for (int lanes = 1; lanes < kTeam; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (threadIdx.x % kTeam == 0 && threadIdx.x / kTeam < kOutputs) sums[threadIdx.x / kTeam] = sum;
  }
};

// Finishes kChannels of a tensor of one pixel, four for each of a block's first threads.
template <class To, template <int> class Steps, bool kCorrects, int kChannels>
struct Ending {
  using Constants = FourConstants<Steps<4>, kCorrects>;
  static constexpr int kBytes = kChannels * 4 * Constants::kFours;
  SharedConstants<Constants, 16> constants;
  int channel;

  Ending(const KernelParams& params, const LayerParams& layer, int first, char* room)
      : constants{room}, channel(first + 4 * threadIdx.x) {
    constants.Load(params, layer.corrections, first, kChannels, To::kPaddedChannels);
  }

  static bool IsOwn() { return threadIdx.x < kChannels / 4; }

  template <class Sum>
  auto Finish(const Sum (&sums)[4], const KernelParams& params, int image) const {
    typename Steps<4>::Operands operands;
    operands.Load(params, image, min(channel, To::kPaddedChannels - 4));
    return constants.Get(threadIdx.x / 4, 0)
        .template Finish<typename To::Element>(sums, params, operands);
  }
};

using PoolEnding = Ending<Pooled, PoolEpilogue, false, 16 * kVectors>;
using HiddenEnding = Ending<Hidden, HiddenEpilogue, kHiddenCorrects, kHidden>;
using GateEnding = Ending<Gate, GateEpilogue, kGateCorrects, 16 * kVectors>;

struct Shared {
  union {
    int4 partials[4][kThreads];
    Pack<Gate::Element, 4> gates[4 * kVectors];
  };
  int4 sums[4 * kVectors], hidden_sums[kHidden / 4], received[kCluster][kSentFours];
  unsigned pooled[4 * kVectors], hidden[kHidden / 4];
  char constants[16 + PoolEnding::kBytes + HiddenEnding::kBytes + GATES * GateEnding::kBytes];
  unsigned long long barrier;
};

// The first kSentFours threads of each block call this.
inline int4 AddOverCluster(int4 own, Shared& shared, int rank) {
  const Barrier barrier{SharedAddress(&shared.barrier)};
#pragma unroll
  for (int peer = 0; peer < kCluster; ++peer)
    SendFour(peer, SharedAddress(&shared.received[rank][threadIdx.x]), own, barrier);
  barrier.Wait(0);
  int4 total = {};
#pragma unroll
  for (int peer = 0; peer < kCluster; ++peer) Add(total, shared.received[peer][threadIdx.x]);
  return total;
}

extern "C" __global__ void CLUSTER __launch_bounds__(kThreads, 512 / kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(16) char memory[];
  static_assert(sizeof(Shared) <= kSharedBytes);
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ReleaseNextKernel();
  const Place place;
  if constexpr (kCluster > 1) {
    const Barrier barrier{SharedAddress(&shared.barrier)};
    if (threadIdx.x == 0)
      barrier.Init(1), FenceAsyncProxy(), barrier.ArriveExpecting(sizeof shared.received);
    ArriveInCluster();
  }
  const Dense<Pooled, Hidden, kHidden, kVectors> first(params.layers[1], place.first_hidden,
                                                       place.first_channel);
  char* room = shared.constants;
  const PoolEnding pool(params, params.layers[0], place.first_channel, room);
  const HiddenEnding hidden(params, params.layers[1], place.first_hidden, room += pool.kBytes);
#if GATES
  const Dense<Hidden, Gate, 16 * kVectors, kHidden / 16> second(params.layers[2],
                                                                place.first_channel, 0);
  const GateEnding gate(params, params.layers[2], place.first_channel, room += hidden.kBytes);
#endif
  if (pool.IsOwn()) shared.sums[threadIdx.x] = {};
  ShareTables<PoolEpilogue<4>, HiddenEpilogue<4>, GateEpilogue<4>, Epilogue<4>>(params);
  Column column(place);
  if constexpr (kCluster > 1) AwaitCluster();
  if (threadIdx.x == 0) PrefetchUpcoming(params);
  AwaitPreviousKernel();

  column.Sum(params, shared.partials);
  __syncthreads();
  AddPartials(shared.partials, &shared.sums->x);
  __syncthreads();
  if (pool.IsOwn()) {
    int4 sum = shared.sums[threadIdx.x];
    if constexpr (kPixelParts > 1) sum = AddOverCluster(sum, shared, place.rank);
    const int zero = Input::kPixels * Input::Element(params.layers[0].fill);
    auto mean = [&](int sum) { return MeanOfIntegers(sum - zero, Input::kPixels); };
    const float means[4] = {mean(sum.x), mean(sum.y), mean(sum.z), mean(sum.w)};
    pool.Finish(means, params, place.image).Store(shared.pooled + threadIdx.x);
  }
  __syncthreads();
  first.Multiply(shared.pooled, &shared.hidden_sums->x);
  __syncthreads();
  if (hidden.IsOwn()) {
    int4 sum = shared.hidden_sums[threadIdx.x];
    if constexpr (kChannelParts > 1) sum = AddOverCluster(sum, shared, place.rank);
    const int sums[4] = {sum.x, sum.y, sum.z, sum.w};
    const auto four = hidden.Finish(sums, params, place.image);
    if constexpr (GATES) {
      four.Store(shared.hidden + threadIdx.x);
    } else if (place.rank == 0 && hidden.channel < Hidden::kPaddedChannels) {
      Hidden::Store(params.output, place.image, hidden.channel, four);
    }
  }
#if GATES
  __syncthreads();
  second.Multiply(shared.hidden, &shared.sums->x);
  __syncthreads();
  if (gate.IsOwn()) {
    const int4 sum = shared.sums[threadIdx.x];
    const int sums[4] = {sum.x, sum.y, sum.z, sum.w};
    gate.Finish(sums, params, place.image).Store(shared.gates + threadIdx.x);
  }
  __syncthreads();
  column.Scale(params, reinterpret_cast<const Gate::Element*>(shared.gates));
#endif
}

}  // namespace ci8
