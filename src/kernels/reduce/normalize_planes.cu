// A norm over groups of channels in planes of kPlane pixels. A block takes a tile of the channels
// in a slice of a plane. If that holds whole groups, one kernel both measures and applies.
// Otherwise the first leaves the moments of each slice and segment in the workspace, where a
// segment is kSegment channels that share a tile and a group. All merges have a fixed order.
//
// The host defines Input, Output, Epilogue<V>, kPlane, kGroups, kSegment, kCentered, kMeasures,
// kApplies, and the knobs vector, lanes, slices and threads.
#include "rows.cuh"

namespace ci8 {

constexpr int kVector = knob::vector, kLanes = knob::lanes, kSlices = knob::slices;
constexpr int kThreads = knob::threads, kWarps = kThreads / 32, kDown = kThreads / kLanes;
constexpr int kTile = kLanes * kVector, kTiles = CeilDiv(Output::kPaddedChannels, kTile);
constexpr int kGroupSize = Input::kChannels / kGroups, kSegments = Input::kChannels / kSegment;
constexpr int kTileSegments = Min(kTile / kSegment, kSegments);
constexpr int kTileGroups = Min(CeilDiv(kTile, kGroupSize) + (kSegment != kGroupSize), kGroups);
constexpr int kKnownVisits = CeilDiv(CeilDiv(KnownOr(kPlane, kLargeSize), kSlices), kDown);
using Steps = Epilogue<kVector>;

inline int SlicePixels() { return CeilDiv(kPlane, kSlices); }
inline int Visits() { return CeilDiv(SlicePixels(), kDown); }

// Squares are taken about the mean, so a large mean cancels nothing.
struct Moments {
  float count, mean, squares;

  void Merge(const Moments& other) {
    const float total = count + other.count, share = __fdividef(other.count, fmaxf(total, 1));
    const float step = other.mean - mean;
    squares += fmaf(step, step * (count * share), other.squares);
    mean = fmaf(step, share, mean);
    count = total;
  }

  // With those of the lanes that are a multiple of kFirst away, within kEnd. The lowest has it.
  template <int kFirst, int kEnd>
  void MergeLanes() {
#pragma unroll
    for (int lanes = kFirst; lanes < kEnd; lanes *= 2) {
      Merge({__shfl_xor_sync(~0u, count, lanes), __shfl_xor_sync(~0u, mean, lanes),
             __shfl_xor_sync(~0u, squares, lanes)});
    }
  }
};

constexpr int TeamFor(int sets, int parts) {
  int team = 1;
  while (team < 32 && team < parts && 2 * team * sets <= kThreads) team *= 2;
  return team;
}

// The block merges get(set, part) over the parts of each set, and calls put(set, result) once.
template <int kSets, int kParts, class Get, class Put>
void MergeSets(Get get, Put put) {
  constexpr int kTeam = TeamFor(kSets, kParts);
  for (int first = 0; first < kSets; first += kThreads / kTeam) {
    const int set = first + threadIdx.x / kTeam, lane = threadIdx.x % kTeam;
    Moments merged{};
#pragma unroll 8
    for (int start = 0; start < kParts; start += kTeam) {
      const Moments part = get(min(set, kSets - 1), min(start + lane, kParts - 1));
      merged.Merge(start + lane < kParts ? part : Moments{});
    }
    merged.MergeLanes<1, kTeam>();
    if (set < kSets && lane == 0) put(set, merged);
  }
}

// What a thread reads: kVector channels of every kDown'th pixel of its block's slice.
struct Share {
  int plane, slice, tile_start, channel;
  bool has_channels;

  explicit Share(unsigned block)
      : plane(block / kTiles / kSlices),
        slice(block / kTiles % kSlices),
        tile_start(block % kTiles * kTile),
        channel(tile_start + threadIdx.x % kLanes * kVector),
        has_channels(Output::kPaddedChannels % kTile == 0 || channel < Output::kPaddedChannels) {
    if (!has_channels) channel = tile_start;
  }

  int InSlice(int visit) const { return visit * kDown + threadIdx.x / kLanes; }
  int Pixel(int visit) const { return slice * SlicePixels() + InSlice(visit); }
  int Row(int visit) const { return plane * kPlane + min(Pixel(visit), kPlane - 1); }
  template <int kBatch>
  bool Has(int visit) const {
    return kPlane % (kSlices * kDown * kBatch) == 0 ||
           (InSlice(visit) < SlicePixels() && Pixel(visit) < kPlane);
  }

  template <int kBatch>
  void Load(Pack<Input::Element, kVector> (&packs)[kBatch], const void* input, int first) const {
#pragma unroll
    for (int b = 0; b < kBatch; ++b)
      packs[b] = Input::Load<kVector>(input, Row(first + b), channel);
  }
};

inline void MeasureChannels(Moments (&moments)[kVector], const Share& share,
                            const KernelParams& params) {
  constexpr int kBatch = Min(kKnownVisits, 8);
#pragma unroll 1
  for (int first = 0; first < Visits(); first += kBatch) {
    Pack<Input::Element, kVector> packs[kBatch];
    share.Load(packs, params.input, first);
    float count = 0;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) count += share.Has<kBatch>(first + b);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      float sum = 0, squares = 0;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (share.Has<kBatch>(first + b)) sum += packs[b].Float(i, params.zero_point);
      }
      const float mean = sum * __frcp_rn(fmaxf(count, 1));
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const float distance = packs[b].Float(i, params.zero_point) - mean;
        if (share.Has<kBatch>(first + b)) squares = fmaf(distance, distance, squares);
      }
      moments[i].Merge({count, mean, squares});
    }
#pragma unroll
    for (Moments& channel : moments) channel.count = moments[0].count;  // saves registers
  }
}

// Calls put(segment of the tile, its moments over the slice).
template <class Put>
void MeasureSegments(const Share& share, const KernelParams& params, Put put) {
  __shared__ Moments by_warp[kWarps][kTile];
  Moments moments[kVector] = {};
  MeasureChannels(moments, share, params);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    moments[i].MergeLanes<kLanes, 32>();
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (lane < kLanes) by_warp[warp][lane * kVector + i] = moments[i];
  }
  __syncthreads();
  MergeSets<kTileSegments, kWarps * kSegment>(
      [&](int segment, int part) {
        return by_warp[part / kSegment][segment * kSegment + part % kSegment];
      },
      put);
}

// A value becomes (value - mean) * factor.
struct Rule {
  float mean, factor;

  static Rule For(const Moments& moments, const KernelParams& params) {
    const float spread =
        moments.squares / moments.count + (kCentered ? 0 : moments.mean * moments.mean);
    return {kCentered ? moments.mean : 0,
            params.scale * rsqrtf(fmaf(spread, params.scale * params.scale, params.epsilon))};
  }
};

inline void ApplyRules(const Rule* tile_rules, const Share& share, const KernelParams& params,
                       const Steps::Constants& constants) {
  Rule rules[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const int group = (share.channel + i) / kGroupSize - share.tile_start / kGroupSize;
    rules[i] = tile_rules[min(group, kTileGroups - 1)];
  }
  constexpr int kBatch = Min(kKnownVisits, 4);
#pragma unroll 1
  for (int first = (Visits() - 1) / kBatch * kBatch; first >= 0; first -= kBatch) {
    Pack<Input::Element, kVector> packs[kBatch];
    share.Load(packs, params.input, first);
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      float values[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        values[i] = (packs[b].Float(i, params.zero_point) - rules[i].mean) * rules[i].factor;
        if (Input::kChannels % 16 && share.channel + i >= Input::kChannels) values[i] = 0;
      }
      Finish<Steps, Output>(values, params, constants, share.Row(first + b), share.channel,
                            share.has_channels && share.Has<kBatch>(first + b));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  // A second kernel starts where the first ended, on what is still in L2.
  const Share share(BlockInOrder(bool(params.backwards) == bool(kMeasures)));
  float4* saved = static_cast<float4*>(params.workspace) + int64(share.plane) * kSegments * kSlices;
  if constexpr (!kApplies) {
    AwaitPreviousKernel();
    MeasureSegments(share, params, [&](int in_tile, const Moments& moments) {
      const int segment = share.tile_start / kSegment + in_tile;
      if (segment >= kSegments) return;
      saved[segment * kSlices + share.slice] = {moments.count, moments.mean, moments.squares, 0};
    });
  } else {
    __shared__ Rule rules[kTileGroups];
    auto put = [&](int group, const Moments& moments) {
      rules[group] = Rule::For(moments, params);
    };
    Steps::Constants constants;
    constants.Load(params, share.channel);
    ShareTables<Steps>(params);
    AwaitPreviousKernel();
    if constexpr (kMeasures) {
      MeasureSegments(share, params, put);
    } else {
      constexpr int kParts = kGroupSize / kSegment * kSlices;
      auto get = [&](int in_tile, int part) {
        const int group = min(share.tile_start / kGroupSize + in_tile, kGroups - 1);
        const float4 moments = saved[group * kParts + part];
        return Moments{moments.x, moments.y, moments.z};
      };
      MergeSets<kTileGroups, kParts>(get, put);
    }
    __syncthreads();
    ApplyRules(rules, share, params, constants);
  }
}

}  // namespace ci8
