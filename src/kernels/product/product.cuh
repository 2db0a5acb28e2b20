// What the kernels for a product of two tensors share.
//
// The host defines Output, Epilogue<V> and the views.
#pragma once

#include "matrices.cuh"

namespace ci8 {

using Left = Matrix<View0>;
using Right = Matrix<View1>;

constexpr auto kDepth = Left::kColumns;
constexpr bool kIntegers = !kIsFloat<Left::Element>;
using Sum = Either<kIntegers, int, float>::Type;

template <int V>
void StoreSums(Sum (&sums)[V], const KernelParams& params, const Group& group, int row,
               int column) {
  if (row >= Left::kRows || column >= Output::kPaddedChannels) return;
  const int pixel = group.image * Output::kPixels + group.index * Left::kRows + row;
#pragma unroll
  for (int i = 0; i < V; ++i) {
    if (Right::kRows % 16 && column + i >= Right::kRows) sums[i] = 0;
  }
  typename Epilogue<V>::Constants constants;
  typename Epilogue<V>::Operands operands;
  constants.Load(params, column);
  operands.Load(params, pixel, column);
  Output::Store(params.output, pixel, column,
                Epilogue<V>::template Apply<Output::Element>(sums, params, constants, operands));
}

}  // namespace ci8
