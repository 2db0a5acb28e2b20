// What the attention kernels share.
//
// The host defines Output, Epilogue<V> and the views.
#pragma once

#include "matrices.cuh"

namespace ci8 {

using Queries = Matrix<View0>;
using Keys = Matrix<View1>;
using Values = Matrix<View2>;

constexpr auto kQueries = Queries::kRows;
constexpr auto kKeys = Keys::kRows;
constexpr int kWidth = Values::kColumns;

// A running maximum starts here and not at minus infinity, which less itself would be NaN.
constexpr float kLowest = -3.402823466e38f;

inline float MinusInfinity() { return __uint_as_float(0xFF800000); }

// Of the biases whose bit is set.
template <int kMask, class Query, class Key, class Value, class... Biases>
float SumOfBiases(ViewList<Query, Key, Value, Biases...>, const KernelParams& params,
                  const Group& group, int query, int key, float sum = -0.f) {
  int bit = 0;
  ((sum += kMask >> bit++ & 1 ? Matrix<Biases>(params, group).Value(query, key) : -0.f), ...);
  return sum;
}

template <class T, Storage S, int H, int W, int C, int Pitch, int Tail, bool Batched>
constexpr int PaddingOf(Tensor<T, S, H, W, C, Pitch, Tail, Batched>) {
  return S == kArena ? -C & 15 : Tail;
}

// Readers of a tensor may multiply its padding by zero, so that must not be left a NaN.
inline void ClearPadding(const KernelParams& params, int row) {
  auto* first = static_cast<Output::Element*>(params.output) + Output::Index(row, 0);
  for (int i = 0; i < PaddingOf(Output{}); ++i) first[Output::kChannels + i] = {};
}

// Sends the results of V columns, from a multiple of V, through the epilogue to their places.
template <int V>
void StoreResults(const float (&results)[V], const KernelParams& params, const Group& group,
                  int query, int column) {
  const Matrix<ResultView> places(params, group);
  if constexpr (ResultView::Axis<2>::kRun >= V) {
    if (column >= kWidth) return;
    const Place at = places.At(query, column);
    ApplyAndStore<Epilogue<V>, Output>(results, params, at.pixel, at.channel);
    if (at.channel == 0) ClearPadding(params, at.pixel);
  } else {
    // An epilogue takes four channels at least, of which one is kept.
#pragma unroll 1
    for (int i = 0; i < min(V, kWidth - column); ++i) {
      const Place at = places.At(query, column + i);
      float result = results[0];
#pragma unroll
      for (int j = 1; j < V; ++j) result = i == j ? results[j] : result;
      Epilogue<4>::Constants constants;
      Epilogue<4>::Operands operands;
      constants.Load(params, at.channel & ~3);
      operands.Load(params, at.pixel, at.channel & ~3);
      const auto four = ApplyToPack<Epilogue<4>, Output::Element>(
          Pack<float32, 4>::Filled(__float_as_uint(result)), params, constants, operands);
      auto* place =
          static_cast<Output::Element*>(params.output) + Output::Index(at.pixel, at.channel);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (at.channel % 4 == j) four.Write(j, place);
      }
      if (at.channel == 0) ClearPadding(params, at.pixel);
    }
  }
}

}  // namespace ci8
