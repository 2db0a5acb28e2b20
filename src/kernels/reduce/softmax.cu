// Softmax over channels. A team of threads shares a row, and keeps it in registers if it fits.
//
// The host defines Input, Output, Epilogue<V>, kThreads, and the knobs vector and lanes.
#include "rows.cuh"

namespace ci8 {

constexpr int kVector = knob::vector, kLanes = knob::lanes;
constexpr int kKnownChannels = KnownOr(Input::kChannels, kLargeSize);
constexpr bool kIsOpenRow = kKnownChannels == kLargeSize;
using Row = Deal<kKnownChannels, KnownOr(Output::kPaddedChannels, kLargeSize), kVector, kLanes>;
constexpr bool kFits = Row::kPacks * kVector <= 32;
constexpr int kKept = kFits ? Row::kPacks : 1;
using Values = float[kVector];

inline bool Owns(int p) {
  return kIsOpenRow ? Row::Start(p) < Output::kPaddedChannels : Row::Owns(p);
}
inline bool Counts(int p, int i) {
  return kIsOpenRow ? Row::Start(p) + i < Input::kChannels : Row::Counts(p, i);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const int64 team =
      int64(BlockInOrder(params.backwards)) * (kThreads / kLanes) + threadIdx.x / kLanes;
  const bool active = team < int64(params.batch) * Output::kPixels;
  const int row = active ? team : 0;
  const float lowest = __uint_as_float(0xFF800000);
  float largest[1] = {lowest}, total[1] = {0};
  Values kept[kKept];
  auto each_pack = [&](auto visit) {
#pragma unroll(kKept)
    for (int p = 0; p < CeilDiv(Output::kPaddedChannels, Row::kRound); ++p)
      visit(p, kept[p % kKept]);
  };
  auto load = [&](int p, Values& values) {
    const auto pack = Input::Load<kVector>(params.input, row, Owns(p) ? Row::Start(p) : 0);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = Counts(p, i) ? pack.Float(i) : lowest;
  };
  auto raise = [&](int p, Values& values) {
    if (!kFits) load(p, values);
#pragma unroll
    for (float& value : values) value = __expf((value - largest[0]) * params.scale);
  };
  ShareTables<Epilogue<kVector>>(params);
  AwaitPreviousKernel();

  each_pack([&](int p, Values& values) {
    load(p, values);
#pragma unroll
    for (float value : values) largest[0] = fmaxf(largest[0], value);
  });
  CombineInTeam<kLanes>(largest, [](float a, float b) { return fmaxf(a, b); });
  each_pack([&](int p, Values& values) {
    raise(p, values);
#pragma unroll
    for (float value : values) total[0] += value;
  });
  CombineInTeam<kLanes>(total, [](float a, float b) { return a + b; });
  const float reciprocal = __frcp_rn(total[0]);
  each_pack([&](int p, Values& values) {
    if (!kFits) raise(p, values);
#pragma unroll
    for (float& value : values) value *= reciprocal;
    if (active && Owns(p)) {
      ApplyAndStore<Epilogue<kVector>, Output>(values, params, row, Row::Start(p));
    }
  });
}

}  // namespace ci8
