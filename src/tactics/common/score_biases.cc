#include "tactics/common/score_biases.h"

#include <algorithm>
#include <map>

#include "kernels/product/base_two.h"
#include "program/view.h"
#include "support/float16.h"

namespace ci8 {
namespace {

constexpr size_t kFirstBias = 3;
constexpr int64_t kMostTabled = 16 << 20;

float StoredAt(const Region& region, const Tensor& constant, const Place& place) {
  const int64_t index = place.pixel * constant.pitch() + place.channel;
  if (constant.dtype == DType::kFloat32) return region.Data<float>(constant.data)[index];
  if (constant.dtype == DType::kFloat16) return region.Data<Float16>(constant.data)[index];
  if (constant.dtype == DType::kInt32) return region.Data<int32_t>(constant.data)[index];
  if (constant.dtype == DType::kInt8) return region.Data<int8_t>(constant.data)[index];
  return region.Data<uint8_t>(constant.data)[index];
}

// Adds one group's [queries, keys] to `sums`.
void AddBias(std::vector<float>& sums, const Region& region, const View& bias, int64_t group) {
  std::vector<Place> keys;
  for (int64_t key = 0; key < bias.size(2); ++key) keys.push_back(OffsetOf(region, bias, 2, key));
  const Place start = Place{bias.pixel, bias.channel} + OffsetOf(region, bias, 0, group);
  float* sum = sums.data();
  for (int64_t query = 0; query < bias.size(1); ++query) {
    const Place row = start + OffsetOf(region, bias, 1, query);
    for (const Place& key : keys) {
      *sum++ +=
          (StoredAt(region, region.tensors[bias.tensor], row + key) - bias.zero_point) * bias.scale;
    }
  }
}

std::vector<int32_t> InTiles(const std::vector<float>& sums, int64_t queries, int64_t keys) {
  const int64_t across = CeilDiv(keys, 8);
  std::vector<int32_t> tiles(CeilDiv(queries, 16) * across * 128);
  for (int64_t query = 0; query < queries; ++query) {
    for (int64_t key = 0; key < keys; ++key) {
      const int64_t tile = query / 16 * across + key / 8, lane = query % 8 * 4 + key % 8 / 2;
      tiles[tile * 128 + lane * 4 + query % 16 / 8 * 2 + key % 2] =
          BitCast<int32_t>(InBaseTwo(sums[query * keys + key]));
    }
  }
  return tiles;
}

bool IsSameForAllQueries(const View& bias) {
  return std::all_of(bias.axes[1].begin(), bias.axes[1].end(), [](const Mode& mode) {
    return !mode.varies() || (mode.table < 0 && !mode.pixel && !mode.channel && !mode.open.pixel &&
                              !mode.open.channel);
  });
}

}  // namespace

ScoreBiases::ScoreBiases(const Region& region, const Layer& attention) {
  for (size_t i = kFirstBias; i < attention.views.size(); ++i) {
    const View& bias = attention.views[i];
    // A table for open sizes would have to be summed again at each first call.
    const bool fits =
        !bias.is_open(0) && !bias.is_open(1) && !bias.is_open(2) &&
        1.0 * bias.size(0) * RoundUp(bias.size(1), 16) * RoundUp(bias.size(2), 8) <= kMostTabled;
    const bool is_constant = region.tensors[bias.tensor].storage == Storage::kConstant;
    int& bits = IsSameForAllQueries(bias)                        ? by_key
                : is_constant && fits && !bias.looks_up_pixels() ? tabled
                                                                 : by_score;
    bits |= 1 << (i - kFirstBias);
  }
}

std::vector<int32_t> BiasTable(const Region& region, const Layer& attention) {
  const int tabled = ScoreBiases(region, attention).tabled;
  const int64_t groups = attention.result.size(0), queries = attention.result.size(1);
  const int64_t keys = attention.views[1].size(1);
  std::vector<int32_t> table(RoundUp(groups, 32));
  std::map<std::vector<int32_t>, int32_t> starts;
  for (int64_t group = 0; group < groups; ++group) {
    std::vector<float> sums(queries * keys);
    for (size_t i = kFirstBias; i < attention.views.size(); ++i) {
      if (tabled >> (i - kFirstBias) & 1) AddBias(sums, region, attention.views[i], group);
    }
    const auto [entry, is_new] = starts.emplace(InTiles(sums, queries, keys), table.size() / 4);
    if (is_new) table.insert(table.end(), entry->first.begin(), entry->first.end());
    table[group] = entry->second;
  }
  return table;
}

}  // namespace ci8
