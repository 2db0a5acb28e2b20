// A norm over the channels of each pixel, or over each group of them. A team keeps knob::rows rows
// in registers, so it reads them once and they share the epilogue's constants.
//
// The host defines Input, Output, Epilogue<V>, kGroups, kCentered, kThreads, and the knobs vector,
// lanes and rows. Several groups are whole packs, with no padding after the last.
#include "rows.cuh"

namespace ci8 {

constexpr int kVector = knob::vector, kLanes = knob::lanes, kRows = knob::rows;
constexpr int kWidth = Input::kChannels / kGroups;
using Row = Deal<kWidth, Output::kPaddedChannels / kGroups, kVector, kLanes>;
using Steps = Epilogue<kVector>;
// Constants that are few enough are fetched while the kernel before still runs.
constexpr bool kHoldsConstants = Row::kPacks * sizeof(Steps::Constants) <= 256;

template <class Visit>
void EachElement(Visit visit) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
#pragma unroll
    for (int p = 0; p < Row::kPacks; ++p) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) visit(r, p, i);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const int64 team =
      int64(BlockInOrder(params.backwards)) * (kThreads / kLanes) + threadIdx.x / kLanes;
  const int64 first_row = team / kGroups * kRows;
  const int first_channel = team % kGroups * kWidth, rows = params.batch * Output::kPixels;
  auto row = [&](int r) { return int(min(first_row + r, int64(rows - 1))); };
  auto channel = [&](int p) { return first_channel + Row::SafeStart(p); };

  Steps::Constants constants[Row::kPacks];
#pragma unroll
  for (int p = 0; kHoldsConstants && p < Row::kPacks; ++p) constants[p].Load(params, channel(p));
  ShareTables<Steps>(params);
  AwaitPreviousKernel();

  Pack<Input::Element, kVector> packs[kRows][Row::kPacks];
  EachElement([&](int r, int p, int i) {
    if (i == 0) packs[r][p] = Input::Load<kVector>(params.input, row(r), channel(p));
  });
  float values[kRows][Row::kPacks][kVector], sums[kRows] = {}, squares[kRows] = {};
  EachElement([&](int r, int p, int i) {
    values[r][p][i] = Row::Counts(p, i) ? packs[r][p].Float(i, params.zero_point) : 0;
    sums[r] += values[r][p][i];
  });
  if constexpr (kCentered) {
    CombineInTeam<kLanes>(sums, [](float a, float b) { return a + b; });
    EachElement([&](int r, int p, int i) {
      if (Row::Counts(p, i)) values[r][p][i] -= __fmul_rn(sums[r], 1.f / kWidth);
    });
  }
  EachElement([&](int r, int p, int i) { squares[r] += values[r][p][i] * values[r][p][i]; });
  CombineInTeam<kLanes>(squares, [](float a, float b) { return a + b; });
  const float scale = params.scale, to_variance = scale * scale * (1.f / kWidth);
  EachElement([&](int r, int p, int i) {
    const float factor = scale * rsqrtf(fmaf(squares[r], to_variance, params.epsilon));
    if (Row::Counts(p, i)) values[r][p][i] *= factor;
  });

#pragma unroll
  for (int p = 0; p < Row::kPacks; ++p) {
    if (!kHoldsConstants) constants[p].Load(params, channel(p));
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Finish<Steps, Output>(values[r][p], params, constants[p], row(r), channel(p),
                            Row::Owns(p) && first_row + r < rows);
    }
  }
}

}  // namespace ci8
