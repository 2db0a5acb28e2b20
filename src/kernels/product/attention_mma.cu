// Attention on tensor cores, with an online softmax. A block holds the keys and values of one group
// in shared memory, and each warp takes 16 or 32 queries through them. Scores stay in registers.
// With the knob wgmma, four warps multiply together, and so read each key and value only once.
// With knob::splits, that many warps share the same queries, and each takes one step of the keys.
//
// The host defines what attention.cuh needs, the knobs, and:
//   kKeyBiases, kScoreBiases  a bit for each bias that is read once a key, or once a score
//   kHasBiasTable             whether the others are summed in params.corrections (score_biases.h)
//   kBiased                   whether the scores are scaled before their maximum is taken
//   kHasQueryZeroPoint
#include "attention_tiles.cuh"
#include "base_two.h"
#include "warpgroup.cuh"

namespace ci8 {

constexpr int kStep = knob::step, kRowBlocks = knob::rows / 16, kPasses = knob::passes;
constexpr int kSplits = knob::splits, kRowWarps = knob::warps / kSplits;
constexpr int kPassRows = kRowWarps * knob::rows;
constexpr int kKnownKeys = KnownOr(kKeys, kLargeSize);
static_assert(kKnownKeys <= kHeld || (kPasses == 1 && kHeld % kStep == 0));
static_assert(kSplits == 1 || (kSplits == CeilDiv(kKnownKeys, kStep) && kKnownKeys <= kHeld &&
                               kPasses * kRowBlocks == 1 && !kWgmma));

// Softmax ignores what is added to a whole row. So of the zero points only the query's matters, and
// small integer sums may start from the bits of kRounder, which makes them floats at no cost.
constexpr int kStart = kBiased ? 0 : kRounderBits;

// Exponents are taken from an earlier maximum until a score exceeds that by this much.
constexpr float kHeadroom = 8;

inline float Exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// The lane's part of a warp's queries: rows g and g + 8 of each block of 16.
struct Rows {
  int first;
  Pack<Queries::Element, kPieceSize> stored[kRowBlocks][2][kSegments];

  int Query(int block, int half) const {
    return first + 16 * block + 8 * half + threadIdx.x % 32 / 4;
  }

  void Load(const Queries& queries, int first_query) {
    first = first_query;
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks * kSegments; ++i) {
      const int block = i / kSegments / 2, half = i / kSegments % 2, segment = i % kSegments;
      stored[block][half][segment] = queries.Along<kPieceSize>(
          min(Query(block, half), kQueries - 1), (4 * segment + threadIdx.x % 4) * kPieceSize, 0);
    }
  }
};

// The running softmax of a warp's queries.
struct Attender {
  const KernelParams& params;
  const Group& group;
  const Tiles& tiles;
  const Rows& rows;
  float scale;  // from sums to exponents of 2
  const float4* table;
  Piece queries[kRowBlocks][2][kSegments];
  float offsets[kRowBlocks][2];
  float totals[kRowBlocks][4] = {}, sums[kRowBlocks][kPaddedWidth / 8][4] = {};

  void Begin(const Converter<Queries::Element, Operand>& convert) {
    // The compiler cannot tell that this is zero. So it puts the words in the order that mma wants
    // here, where it would otherwise leave them as they were loaded and copy them at each use.
    const unsigned zero = params.batch >> 31;
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      offsets[i / 2][i % 2] = kLowest;
#pragma unroll
      for (int s = 0; s < kSegments; ++s) {
        queries[i / 2][i % 2][s] = convert(rows.stored[i / 2][i % 2][s]);
        for (unsigned& word : queries[i / 2][i % 2][s].word) word ^= zero;
      }
    }
  }

  // The scores of eight keys, from the `held`-th in shared memory on.
  void Multiply(float (&scores)[kRowBlocks][4], int held) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    int2 starts = {kIntegers ? kStart : 0, kIntegers ? kStart : 0};
    if (kHasQueryZeroPoint) starts = *reinterpret_cast<const int2*>(&tiles.starts[held + 2 * t]);
    const char* own_key = tiles.keys + Tiles::KeyOffset(held + g, t * sizeof(Piece));
    Piece keys[kSegments];
#pragma unroll
    for (int s = 0; s < kSegments; ++s) {
      keys[s] = Piece::Load(own_key + Tiles::KeyOffset(0, s * kSegmentBytes));
    }
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      Score own[4] = {Score(starts.x), Score(starts.y), Score(starts.x), Score(starts.y)};
#pragma unroll
      for (int s = 0; s < kSegments; ++s) {
        MultiplyPieces(own, queries[m][0][s], queries[m][1][s], keys[s]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[m][i] = kIntegers && !kBiased ? __int_as_float(own[i]) : float(own[i]);
      }
    }
  }

  template <int kCount>
  void MultiplyByWarpgroup(float* scores, int held) const {
    RunProducts<kCount / 2>(scores, [&] {
#pragma unroll
      for (int byte = 0; byte < kDepthBytes; byte += 32) {
        const int s = byte / kSegmentBytes, i = byte % kSegmentBytes / 16;
        const Piece &upper = queries[0][0][s], &lower = queries[0][1][s];
        const unsigned a[4] = {upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]};
        const unsigned keys = SharedAddress(tiles.keys + Tiles::KeyOffset(held, byte));
        StartProduct<kCount>(scores, a, Squares<128, kStripBytes, false>{keys}, byte > 0);
      }
    });
  }

  // Adds the values of 16 keys for each set of weights.
  template <int kSets>
  void AddValues(unsigned (&weights)[kSets][kRowBlocks][4], int held) {
    if constexpr (kWgmma) {
#pragma unroll
      for (int i = 0; i < 4 * kSets; ++i) asm volatile("" : "+r"(weights[i / 4][0][i % 4]));
      RunProducts<kPaddedWidth / 2>(sums[0][0], [&] {
#pragma unroll
        for (int n = 0; n < kSets; ++n) {
          const unsigned values =
              SharedAddress(tiles.values + Tiles::ValueOffset(held + 16 * n, 0));
          StartProduct<kPaddedWidth>(sums[0][0], weights[n][0],
                                     Squares<kStripBytes, 128, true>{values}, true);
        }
      });
      return;
    }
#pragma unroll
    for (int i = 0; i < kSets * kPaddedWidth / 16; ++i) {
      const int n = i / (kPaddedWidth / 16), column = i % (kPaddedWidth / 16) * 16;
      unsigned values[4];
      LoadValues(values, tiles, held + 16 * n, column);
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) {
        MultiplyAdd(sums[m][column / 8], weights[n][m], values[0], values[1]);
        MultiplyAdd(sums[m][column / 8 + 1], weights[n][m], values[2], values[3]);
      }
    }
  }

  void AddBiases(float (&scores)[4], int m, int key, int held) const {
    const int t = threadIdx.x % 4;
    float4 tabled = {};
    if (kHasBiasTable) {
      const int block = min(rows.first / 16 + m, (kQueries - 1) / 16);
      tabled = __ldg(table + (block * CeilDiv(kKeys, 8) + key / 8) * 32 + threadIdx.x % 32);
    }
    const float2 shared = *reinterpret_cast<const float2*>(&tiles.biases[held + 2 * t]);
    const float from_table[4] = {tabled.x, tabled.y, tabled.z, tabled.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float bias = -0.f;  // which the compiler need not add
      if (kHasBiasTable) bias += from_table[i];
      if (kKeyBiases) bias += i % 2 ? shared.y : shared.x;
      if (kScoreBiases) {
        bias += InBaseTwo(SumOfBiases<kScoreBiases>(Views{}, params, group,
                                                    min(rows.Query(m, i / 2), kQueries - 1),
                                                    min(key + 2 * t + i % 2, kKeys - 1)));
      }
      scores[i] = fmaf(scores[i], scale, bias);
    }
  }

  float Exponent(float score, float offset) const {
    return kBiased ? score - offset : fmaf(score, scale, -offset);
  }

  void Rebase(const float (&largest)[kRowBlocks][2]) {
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const int m = i / 2, half = i % 2;
      float offset = fmaxf(offsets[m][half], largest[m][half] * (kBiased ? 1 : scale));
      offset = fmaxf(offset, __shfl_xor_sync(~0u, offset, 1));
      offset = fmaxf(offset, __shfl_xor_sync(~0u, offset, 2));
      const float factor = Exp2(offsets[m][half] - offset);
      offsets[m][half] = offset;
      if (kKeys <= kSplits * kStep) continue;  // there are no sums yet
      totals[m][2 * half] *= factor;
#pragma unroll
      for (auto& four : sums[m]) four[2 * half] *= factor, four[2 * half + 1] *= factor;
    }
  }

  // If kRagged, the keys end somewhere among these.
  template <int kCount, bool kRagged = false>
  void Step(int key, int held) {
    constexpr int kEights = CeilDiv(kCount, 8), kSets = CeilDiv(kCount, 16);
    float scores[2 * kSets][kRowBlocks][4], largest[kRowBlocks][2];
    if constexpr (kWgmma) MultiplyByWarpgroup<16 * kSets>(scores[0][0], held);
#pragma unroll
    for (int n = 0; n < kEights; ++n) {
      if constexpr (!kWgmma) Multiply(scores[n], held + 8 * n);
#pragma unroll
      for (int m = 0; m < kRowBlocks * kBiased; ++m) {
        const int first = kRagged ? min(key + 8 * n, (kKeys - 1) & ~7) : key + 8 * n;
        AddBiases(scores[n][m], m, first, held + 8 * n);
      }
#pragma unroll
      for (int i = 0; i < 4 * kRowBlocks; ++i) {
        float& score = scores[n][i / 4][i % 4];
        const unsigned place = 8 * n + threadIdx.x % 4 * 2 + i % 2;
        if (kRagged ? key + place >= kKeys : 8 * n + 8 > kCount && place >= kCount) {
          score = MinusInfinity();
        }
        float& most = largest[i / 4][i % 4 / 2];
        most = n == 0 && i % 2 == 0 ? score : fmaxf(most, score);
      }
    }
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      outgrown |= Exponent(largest[i / 2][i % 2], offsets[i / 2][i % 2]) > kHeadroom;
    }
    if (kKeys <= kSplits * kStep || __any_sync(~0u, outgrown)) Rebase(largest);

    unsigned weights[kSets][kRowBlocks][4] = {};
#pragma unroll
    for (int j = 0; j < kSets * kRowBlocks; ++j) {
      const int n = j / kRowBlocks, m = j % kRowBlocks;
#pragma unroll
      for (int i = 0; i < Min(4, 2 * kEights - 4 * n); ++i) {
        const float *pair = &scores[2 * n + i / 2][m][i % 2 * 2], offset = offsets[m][i % 2];
        weights[n][m][i] =
            Float16Pair(Exp2(Exponent(pair[0], offset)), Exp2(Exponent(pair[1], offset)));
      }
      // The total is of the weights as they were rounded, and needs no shuffle.
      MultiplyAdd(totals[m], weights[n][m], kOnes<float16>, kOnes<float16>);
    }
    AddValues(weights, held);
  }

  // The first split's warps take in what the others have found. They alone return true.
  bool Merge(float4* exchange) {
    constexpr int kEights = kPaddedWidth / 8, kSharers = 32 * kRowWarps;
    const int own = threadIdx.x / kSharers;
    auto slot = [&](int split, int i) -> float4& {
      return exchange[((split - 1) * (kEights + 1) + i) * kSharers + threadIdx.x % kSharers];
    };
    if (own > 0) {
      slot(own, kEights) = {offsets[0][0], offsets[0][1], totals[0][0], totals[0][2]};
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        slot(own, i) = {sums[0][i][0], sums[0][i][1], sums[0][i][2], sums[0][i][3]};
      }
    }
    __syncthreads();
    if (own > 0) return false;
    float upper = offsets[0][0], lower = offsets[0][1];
#pragma unroll
    for (int split = 1; split < kSplits; ++split) {
      upper = fmaxf(upper, slot(split, kEights).x), lower = fmaxf(lower, slot(split, kEights).y);
    }
    const float own_factors[2] = {Exp2(offsets[0][0] - upper), Exp2(offsets[0][1] - lower)};
    totals[0][0] *= own_factors[0], totals[0][2] *= own_factors[1];
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) sums[0][i / 4][i % 4] *= own_factors[i % 4 / 2];
#pragma unroll
    for (int split = 1; split < kSplits; ++split) {
      const float4 state = slot(split, kEights);
      const float factors[2] = {Exp2(state.x - upper), Exp2(state.y - lower)};
      totals[0][0] = fmaf(state.z, factors[0], totals[0][0]);
      totals[0][2] = fmaf(state.w, factors[1], totals[0][2]);
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const float4 four = slot(split, i);
        const float theirs[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[0][i][j] = fmaf(theirs[j], factors[j / 2], sums[0][i][j]);
      }
    }
    return true;
  }

  void Finish(int first_query, float value_scale) const {
#pragma unroll
    for (int i = 0; i < 2 * kRowBlocks; ++i) {
      const int m = i / 2, half = i % 2, query = first_query + 8 * i + threadIdx.x % 32 / 4;
      const float factor = __fdividef(value_scale, totals[m][2 * half]);
#pragma unroll
      for (int first = 0; first < kPaddedWidth; first += 4 * kSpan) {
        float span[kSpan];
#pragma unroll
        for (int c = 0; c < kSpan; ++c) {
          span[c] = sums[m][first / 8 + c / 2][2 * half + c % 2] * factor;
        }
        if (query < kQueries) {
          StoreResults(span, params, group, query, first + threadIdx.x % 4 * kSpan);
        }
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, knob::resident)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(128) char memory[];
  Tiles& tiles = *reinterpret_cast<Tiles*>(memory);
  ReleaseNextKernel();
  const unsigned block = params.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int query_blocks = CeilDiv(kQueries, kPasses * kPassRows);
  const Group group = GroupOf<View0>(block / query_blocks);
  const Queries queries(params, group);
  const Converter<Queries::Element, Operand> convert{queries.zero_point};
  KeyCopy keys{{params, group}};
  ValueCopy values{{params, group}};
  const float scale = params.scale * queries.scale * keys.source.scale * kLog2E;
  const float4* table = nullptr;
  if (kHasBiasTable) {
    table = reinterpret_cast<const float4*>(params.corrections) + params.corrections[group.index];
  }
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();

  auto load = [&](int first_key) { keys.Load(first_key), values.Load(first_key); };
  auto share = [&](int first_key) {
    for (int key = threadIdx.x; kKeyBiases && key < kHeld; key += kThreads) {
      tiles.biases[key] = InBaseTwo(
          SumOfBiases<kKeyBiases>(Views{}, params, group, 0, min(first_key + key, kKeys - 1)));
    }
    Store(keys, tiles), Store(values, tiles);
    if constexpr (kWgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (!kHasQueryZeroPoint) return;
    for (int key = threadIdx.x; key < kHeld; key += kThreads) {
      tiles.starts[key] = kStart - convert.ZeroPointLeft() * SumOfKey(tiles, key);
    }
    __syncthreads();
  };
  Rows rows;
  rows.Load(queries,
            block % query_blocks * kPasses * kPassRows +
                (kSplits > 1 ? threadIdx.x / 32 % kRowWarps : threadIdx.x / 32) * knob::rows);
  load(0), share(0);

  if constexpr (kSplits > 1) {
    constexpr int kWhole = kKnownKeys / kStep * kStep;
    Attender attender{params, group, tiles, rows, scale, table};
    attender.Begin(convert);
    if (const int key = threadIdx.x / 32 / kRowWarps * kStep; key < kWhole) {
      attender.Step<kStep>(key, key);
    } else if constexpr (kWhole < kKnownKeys) {
      attender.Step<kKnownKeys - kWhole>(kWhole, kWhole);
    }
    if (attender.Merge(reinterpret_cast<float4*>(&tiles + 1))) {
      attender.Finish(rows.first, values.source.scale);
    }
    return;
  }

#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    const int first_query = rows.first;
    // With more keys to come, a warp that has no queries still helps to copy them.
    if (kKeys <= kHeld && (kWgmma ? first_query / 64 * 64 : first_query) >= kQueries) return;
    Attender attender{params, group, tiles, rows, scale, table};
    attender.Begin(convert);
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kHeld) {
      const bool is_last = kKeys <= kHeld || first + kHeld >= kKeys;
      if (!is_last) load(first + kHeld);
#pragma unroll 1
      for (int held = 0; held + kStep <= Min(kHeld, kKeys - first); held += kStep) {
        attender.Step<kStep>(first + held, held);
      }
      if (is_last) break;
      __syncthreads();
      share(first + kHeld);
    }
    const int whole = kKeys / kStep * kStep;
    if constexpr (kKnownKeys == kLargeSize) {
      if (whole < kKeys) attender.Step<kStep, true>(whole, whole % kHeld);
    } else if constexpr (kKnownKeys % kStep != 0) {
      attender.Step<kKnownKeys % kStep>(whole, whole % kHeld);
    }
    if (pass + 1 < kPasses) rows.Load(queries, first_query + kPassRows);
    attender.Finish(first_query, values.source.scale);
  }
}

}  // namespace ci8
