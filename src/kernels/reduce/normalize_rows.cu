// A norm over the channels of each pixel, or over each group of them. A team keeps knob::rows rows
// in registers, so it reads them once and they share the epilogue's constants. With knob::loops,
// a block takes further turns, and loads the rows of each during the one before.
//
// The host defines Input, Output, Epilogue<V>, kGroups, kCentered, kThreads, and the knobs vector,
// lanes, rows and loops. Several groups are whole packs, with no padding after the last.
#include "rows.cuh"

namespace ci8 {

constexpr int kVector = knob::vector, kLanes = knob::lanes, kRows = knob::rows;
constexpr int kWidth = Input::kChannels / kGroups, kTeams = kThreads / kLanes;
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

using Packs = Pack<Input::Element, kVector>[kRows][Row::kPacks];
using Values = float[kRows][Row::kPacks][kVector];

// What a team takes in one of its block's turns. Its group is the same in each.
struct Share {
  int64 first_row;
  int first_channel, rows;

  static int Turns(const KernelParams& params) {
    const int64 teams = int64(CeilDiv(params.batch * Output::kPixels, kRows)) * kGroups;
    return knob::loops ? (teams + kTeams - 1) / kTeams : gridDim.x;
  }

  Share(const KernelParams& params, int turn) : rows(params.batch * Output::kPixels) {
    const unsigned block = params.backwards ? Turns(params) - 1 - turn : turn;
    const int64 team = int64(block) * kTeams + threadIdx.x / kLanes;
    first_row = team / kGroups * kRows, first_channel = team % kGroups * kWidth;
  }

  int RowOf(int r) const { return min(first_row + r, int64(rows - 1)); }
  int ChannelOf(int p) const { return first_channel + Row::SafeStart(p); }

  void Load(Packs& packs, const KernelParams& params) const {
    EachElement([&](int r, int p, int i) {
      if (i == 0) packs[r][p] = Input::Load<kVector>(params.input, RowOf(r), ChannelOf(p));
    });
  }
};

inline void Normalize(Values& values, const KernelParams& params) {
  if constexpr (kCentered) {
    float sums[kRows] = {};
    EachElement([&](int r, int p, int i) { sums[r] += values[r][p][i]; });
    CombineInTeam<kLanes>(sums, [](float a, float b) { return a + b; });
    EachElement([&](int r, int p, int i) {
      if (Row::Counts(p, i)) values[r][p][i] -= __fmul_rn(sums[r], 1.f / kWidth);
    });
  }
  float squares[kRows] = {};
  EachElement([&](int r, int p, int i) { squares[r] += values[r][p][i] * values[r][p][i]; });
  CombineInTeam<kLanes>(squares, [](float a, float b) { return a + b; });
  const float scale = params.scale, to_variance = scale * scale * (1.f / kWidth);
  EachElement([&](int r, int p, int i) {
    const float factor = scale * rsqrtf(fmaf(squares[r], to_variance, params.epsilon));
    if (Row::Counts(p, i)) values[r][p][i] *= factor;
  });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const Share first(params, blockIdx.x);
  Steps::Constants constants[Row::kPacks];
#pragma unroll
  for (int p = 0; kHoldsConstants && p < Row::kPacks; ++p) {
    constants[p].Load(params, first.ChannelOf(p));
  }
  ShareTables<Steps>(params);
  AwaitPreviousKernel();

  Packs packs;
  first.Load(packs, params);
#pragma unroll 1
  for (unsigned turn = blockIdx.x;; turn += gridDim.x) {
    const Share share(params, turn);
    Values values;
    EachElement([&](int r, int p, int i) {
      values[r][p][i] = Row::Counts(p, i) ? packs[r][p].Float(i, params.zero_point) : 0;
    });
    const bool goes_on = knob::loops && turn + gridDim.x < Share::Turns(params);
    if (goes_on) Share(params, turn + gridDim.x).Load(packs, params);
    Normalize(values, params);
#pragma unroll
    for (int p = 0; p < Row::kPacks; ++p) {
      if (!kHoldsConstants) constants[p].Load(params, share.ChannelOf(p));
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        Finish<Steps, Output>(values[r][p], params, constants[p], share.RowOf(r),
                              share.ChannelOf(p), Row::Owns(p) && share.first_row + r < share.rows);
      }
    }
    if (!goes_on) return;
    // With a mean, the barrier of each sum keeps the other's partial sums until they are read.
    if (kLanes > 32 && !kCentered) __syncthreads();
  }
}

}  // namespace ci8
