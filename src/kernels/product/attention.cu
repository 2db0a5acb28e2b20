// Attention in float32, for any types and views. A warp takes one query and up to 128 columns of
// its result. Its lanes score 32 keys at a time, and then each sums four columns of their values.
#include "attention.cuh"

namespace ci8 {

inline float Score(const Queries& queries, const Keys& keys, int query, int key) {
  float sum = 0;
  for (int first = 0; first < Keys::kColumns; first += 4) {
    const auto left = queries.Along<4>(query, first);
    const auto right = keys.Along<4>(key, first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i >= Keys::kColumns) break;
      sum = fmaf(left.Float(i, queries.zero_point), right.Float(i, keys.zero_point), sum);
    }
  }
  return sum * (queries.scale * keys.scale);
}

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();
  constexpr int kParts = CeilDiv(kWidth, 128);
  const int64 warp = GlobalThread() / 32;
  const int lane = threadIdx.x % 32, query = warp / kParts % kQueries;
  const int column = warp % kParts * 128 + 4 * lane;
  const Group group = GroupOf<View0>(warp / kParts / kQueries);
  if (group.image >= params.batch) return;
  const Queries queries(params, group);
  const Keys keys(params, group);
  const Values values(params, group);

  float largest = kLowest, total = 0, sums[4] = {};
  for (int first = 0; first < kKeys; first += 32) {
    float score = MinusInfinity();
    if (const int key = first + lane; key < kKeys) {
      score = SumOfBiases<~0>(Views{}, params, group, query, key,
                              __fmul_rn(Score(queries, keys, query, key), params.scale));
    }
    float most = fmaxf(largest, score);
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2)
      most = fmaxf(most, __shfl_xor_sync(~0u, most, lanes));
    const float factor = expf(largest - most), own = expf(score - most);
    largest = most, total *= factor;
    for (float& sum : sums) sum *= factor;
    for (int i = 0; i < min(32, kKeys - first); ++i) {
      const float weight = __shfl_sync(~0u, own, i);
      const auto four = values.Along<4>(first + i, column);
      total += weight;
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[c] = fmaf(weight, four.Float(c, values.zero_point), sums[c]);
    }
  }
  for (float& sum : sums) sum *= values.scale / total;
  StoreResults(sums, params, group, query, column);
}

}  // namespace ci8
