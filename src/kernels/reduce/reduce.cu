// Reduces the last axis of a view. kSplit threads share an item, which is kAcross neighbouring
// results. A load fetches kAlong elements for one result, or one for each of the item's.
// A long axis is cut into kSlices, whose partial results a second kernel (kResumes) reads from the
// workspace. All merges have a fixed order.
//
// The host defines Output, Epilogue<V>, View0, kSums, kSquares, kNegates, kFindsIndex, kThreads,
// kSplit, kSplitIsFastest, kAlong, kAcross, kSlots, kLength, kSlices and kResumes. A row of the
// output has kSlots results: its channels, padded so that no item and no quad straddles two rows.
#include "rows.cuh"

namespace ci8 {

constexpr int kItems = kThreads / kSplit, kTile = kItems * kAcross, kLoaded = kAlong * kAcross;
constexpr int kKnownLoads = CeilDiv(KnownOr(kLength, kLargeSize), kAlong);
constexpr int kBatch = Min(CeilDiv(CeilDiv(kKnownLoads, kSlices), kSplit), 8);
// How many of an item's threads one warp holds, and how many warps hold them.
constexpr int kInWarp = kSplitIsFastest ? Min(kSplit, 32) : CeilDiv(32, kItems);
constexpr int kWarpsOfItem = kSplit / kInWarp;

// float64 holds every int32, and their sums.
constexpr bool kOfIntegers = kSame<View0::Element, int32>;
constexpr int kBeyond = 0x7FFFFFFF;
using Number = Either<kOfIntegers, double, float>::Type;

// A minimum is the maximum of the negated values.
struct alignas(8) Partial {
  Number value;
  int index;

  static Partial Empty() { return {kSums ? 0 : __uint_as_float(0xFF800000), 0x7FFFFFFF}; }

  // A NaN beats every number, and the first of equals wins.
  void Merge(const Partial& other) {
    if constexpr (kSums) {
      value += other.value;
    } else {
      const bool is_nan = value != value, other_is_nan = other.value != other.value;
      const bool ties = other.value == value || (is_nan && other_is_nan);
      const bool wins = other.value > value || other_is_nan;
      if (kFindsIndex && ties ? other.index < index : wins) *this = other;
    }
  }

  Partial OfLane(int distance) const {
    return {__shfl_xor_sync(~0u, value, distance),
            kFindsIndex ? __shfl_xor_sync(~0u, index, distance) : 0};
  }
};

// Gives the terms of an item from the view. Sums are scaled at the end, so bytes add exactly.
struct ViewReader {
  static constexpr int kPacked = kLoaded < 4 ? 4 : kLoaded;
  using Loaded = Pack<View0::Element, kPacked>;
  Place start;

  ViewReader(const KernelParams& params, int64 slot) {
    const unsigned row = slot / kSlots;
    const int channel = min(int(slot % kSlots), Output::kChannels - kAcross);
    start = View0::Start(row / Output::kPixels) +
            View0::Offset<0>(params, row % Output::kPixels * Output::kChannels + channel);
  }

  Loaded Load(const KernelParams& params, int index) const {
    const Place at = start + View0::Offset<1>(params, index);
    if constexpr (kLoaded > 1) {
      return View0::Source::Load<kPacked>(View0::Of(params).data, at.pixel, at.channel);
    } else {
      Loaded pack{};
      pack.Read(0, View0::Address(params, at));
      return pack;
    }
  }

  static Partial Term(const KernelParams& params, const Loaded& pack, int i, int index) {
    if constexpr (kOfIntegers) {
      const int stored = pack.template Get<int>(i);
      const bool stays = kSums && (stored >= kBeyond || stored <= -kBeyond);
      const float factor = stays ? __uint_as_float(0x7F800000) : kNegates ? -1 : 1;
      return {Number(stored) * factor, index};
    }
    const float value = pack.Float(i, View0::Of(params).zero_point);
    if constexpr (kSums) return {kSquares ? value * value : value};
    return {value * (kNegates ? -View0::Of(params).scale : View0::Of(params).scale), index};
  }
};

struct WorkspaceReader {
  using Loaded = Partial;
  const Partial* slices;

  WorkspaceReader(const KernelParams& params, int64 slot)
      : slices(static_cast<const Partial*>(params.workspace) + slot * kLength) {}
  Loaded Load(const KernelParams&, int index) const { return slices[index]; }
  static Partial Term(const KernelParams&, const Loaded& partial, int, int) { return partial; }
};

using Reader = Either<kResumes, WorkspaceReader, ViewReader>::Type;

// Loads come in batches, from clamped places, so that no branch keeps them from overlapping.
inline void Accumulate(Partial (&totals)[kAcross], const KernelParams& params, const Reader& reader,
                       int slice, int part) {
  const int loads = CeilDiv(kLength, kAlong), slice_loads = CeilDiv(loads, kSlices);
  constexpr bool kEven = KnownOr(kLength, 1) % (int64(kSlices) * kSplit * kBatch * kAlong) == 0;
  const unsigned first = slice * slice_loads, end = min(first + slice_loads, unsigned(loads));
#pragma unroll 1
  for (int visit = 0; visit < CeilDiv(slice_loads, kSplit); visit += kBatch) {
    auto load = [&](int b) { return first + (visit + b) * kSplit + part; };
    Reader::Loaded packs[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      packs[b] = reader.Load(params, (kEven ? load(b) : min(load(b), loads - 1u)) * kAlong);
    }
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      Partial batch = Partial::Empty();
#pragma unroll
      for (int i = 0; i < kBatch * kAlong; ++i) {
        const int b = i / kAlong, along = i % kAlong;
        const unsigned index = load(b) * kAlong + along;
        if (kEven || (load(b) < end && (kLength % kAlong == 0 || index < kLength))) {
          batch.Merge(Reader::Term(params, packs[b], across + along, index));
        }
      }
      totals[across].Merge(batch);
    }
  }
}

inline auto ResultOf(const Partial& total, const KernelParams& params) {
  const float scale = View0::Of(params).scale;
  if constexpr (kFindsIndex) {
    return total.index;
  } else if constexpr (kOfIntegers) {
    if (!kSums) return int(kNegates ? -total.value : total.value);
    return total.value <= -kBeyond ? -kBeyond : total.value < kBeyond ? int(total.value) : kBeyond;
  } else if constexpr (kSums) {
    return total.value * scale * (kSquares ? scale : 1);
  } else {
    return kNegates ? -total.value : total.value;
  }
}

template <class Value>
void StoreQuad(const Value (&values)[4], const KernelParams& params, int row, int channel) {
  using Steps = Epilogue<4>;
  Steps::Constants constants;
  Steps::Operands operands;
  constants.Load(params, channel);
  operands.Load(params, row, channel);
  Output::Store(params.output, row, channel,
                ApplyToPack<Steps, Output::Element>(Pack<Value, 4>::From(values), params, constants,
                                                    operands));
}

// A thread takes a quad of channels. The one with a row's last quad fills its padding too.
template <class Total>
void StoreResults(Total total, const KernelParams& params, int64 first_slot, int64 slots) {
  using Value = Either<kFindsIndex || kOfIntegers, int, float>::Type;
  constexpr int kUnit = Min(kSlots, 4);
  for (int at = threadIdx.x * kUnit; at < kTile && first_slot + at < slots;
       at += kThreads * kUnit) {
    const int row = (first_slot + at) / kSlots, channel = (first_slot + at) % kSlots;
    Value values[4] = {};
#pragma unroll
    for (int i = 0; i < kUnit; ++i) {
      if (channel + i < Output::kChannels) values[i] = ResultOf(total(at + i), params);
    }
    StoreQuad(values, params, row, channel);
    if (Output::kStorage != kArena || channel + kUnit < kSlots) continue;
    const Value zeros[4] = {};
#pragma unroll
    for (int padding = CeilDiv(kSlots, 4) * 4; padding < Output::kPaddedChannels; padding += 4) {
      StoreQuad(zeros, params, row, padding);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const unsigned block = BlockInOrder(params.backwards), slice = block % kSlices;
  const int item = kSplitIsFastest ? threadIdx.x / kSplit : threadIdx.x % kItems;
  const int part = kSplitIsFastest ? threadIdx.x % kSplit : threadIdx.x / kItems;
  const int64 first_slot = int64(block / kSlices) * kTile;
  const int64 slots = int64(params.batch) * Output::kPixels * kSlots;
  const Reader reader(params, min(first_slot + item * kAcross, slots - kAcross));
  Partial totals[kAcross];
#pragma unroll
  for (Partial& total : totals) total = Partial::Empty();
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();

  Accumulate(totals, params, reader, slice, part);
  __shared__ Partial by_warp[kWarpsOfItem][kTile];
#pragma unroll
  for (int i = 0; i < kAcross; ++i) {
#pragma unroll
    for (int parts = 1; parts < kInWarp; parts *= 2) {
      totals[i].Merge(totals[i].OfLane(kSplitIsFastest ? parts : parts * kItems));
    }
    if (part % kInWarp == 0) by_warp[part / kInWarp][item * kAcross + i] = totals[i];
  }
  __syncthreads();

  auto total = [&](int at) {
    Partial merged = by_warp[0][at];
#pragma unroll
    for (int warp = 1; warp < kWarpsOfItem; ++warp) merged.Merge(by_warp[warp][at]);
    return merged;
  };
  if constexpr (kSlices == 1) {
    StoreResults(total, params, first_slot, slots);
  } else {
    for (int at = threadIdx.x; at < kTile && first_slot + at < slots; at += kThreads) {
      static_cast<Partial*>(params.workspace)[(first_slot + at) * kSlices + slice] = total(at);
    }
  }
}

}  // namespace ci8
