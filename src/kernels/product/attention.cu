// Attention in float32, for any types and views. A warp takes kRows queries and up to 128 columns
// of their results. Its lanes score 32 keys at a time, and then each sums four columns of values.
//
// The host defines what attention.cuh needs, and kRows.
#include "attention.cuh"

namespace ci8 {

// Of the stored elements, less their zero points.
inline void Multiply(float (&sums)[kRows], const Queries& queries, const Keys& keys, int query,
                     int key) {
  for (int first = 0; first < Keys::kColumns; first += 4) {
    const auto right = keys.Along<4>(key, first);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto left = queries.Along<4>(min(query + r, kQueries - 1), first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (Keys::kColumns % 4 && first + i >= Keys::kColumns) break;
        sums[r] = fmaf(left.Float(i, queries.zero_point), right.Float(i, keys.zero_point), sums[r]);
      }
    }
  }
}

// One query's softmax so far.
struct Running {
  float largest = kLowest, total = 0, sums[4] = {};

  // Takes each lane's score, and gives its weight.
  float Weigh(float score) {
    float most = fmaxf(largest, score);
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      most = fmaxf(most, __shfl_xor_sync(~0u, most, lanes));
    }
    const float factor = expf(largest - most);
    largest = most, total *= factor;
    for (float& sum : sums) sum *= factor;
    return expf(score - most);
  }
};

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();
  constexpr int kParts = CeilDiv(kWidth, 128);
  const int tiles = CeilDiv(kQueries, kRows);
  const int64 warp = GlobalThread() / 32;
  const int lane = threadIdx.x % 32, query = warp / kParts % tiles * kRows;
  const int column = warp % kParts * 128 + 4 * lane;
  const Group group = GroupOf<View0>(warp / kParts / tiles);
  if (group.image >= params.batch) return;
  const Queries queries(params, group);
  const Keys keys(params, group);
  const Values values(params, group);

  Running rows[kRows];
  for (int first = 0; first < kKeys; first += 32) {
    const int key = min(first + lane, kKeys - 1);
    float products[kRows] = {}, weights[kRows];
    Multiply(products, queries, keys, query, key);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float scaled = __fmul_rn(products[r] * (queries.scale * keys.scale), params.scale);
      const float score =
          SumOfBiases<~0>(Views{}, params, group, min(query + r, kQueries - 1), key, scaled);
      weights[r] = rows[r].Weigh(first + lane < kKeys ? score : MinusInfinity());
    }
    for (int i = 0; i < min(32, kKeys - first); ++i) {
      const auto four = values.Along<4>(first + i, column);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float weight = __shfl_sync(~0u, weights[r], i);
        rows[r].total += weight;
#pragma unroll
        for (int c = 0; c < 4; ++c) rows[r].sums[c] += weight * four.Float(c, values.zero_point);
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    for (float& sum : rows[r].sums) sum *= values.scale / rows[r].total;
    if (query + r < kQueries) StoreResults(rows[r].sums, params, group, query + r, column);
  }
}

}  // namespace ci8
