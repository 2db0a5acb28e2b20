// A product of two tensors, for any types and views. A thread sums a square of four rows and four
// columns.
#include "product.cuh"

namespace ci8 {

// Four steps of depth of four rows, as [row][depth], read along whichever axis lies in one piece.
template <class View>
void LoadSquare(Sum (&square)[4][4], const Matrix<View>& matrix, int row, int depth) {
  constexpr bool kByColumn = Matrix<View>::kByColumn;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto four = kByColumn ? matrix.template Along<4, 1>(min(depth + i, kDepth - 1), row)
                                : matrix.template Along<4>(min(row + i, matrix.kRows - 1), depth);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      (kByColumn ? square[j][i] : square[i][j]) =
          four.template Get<Sum>(j) - (kIntegers ? matrix.zero_point : 0);
    }
  }
}

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();
  const int across = Output::kPaddedChannels / 4, down = CeilDiv(Left::kRows, 4);
  const int column = GlobalThread() % across * 4, row = GlobalThread() / across % down * 4;
  const Group group = GroupOf<View0>(GlobalThread() / across / down);
  if (group.image >= params.batch) return;
  const Left left(params, group);
  const Right right(params, group);

  Sum sums[4][4] = {};
  for (int depth = 0; depth < kDepth; depth += 4) {
    Sum rows[4][4], columns[4][4];
    LoadSquare(rows, left, row, depth);
    LoadSquare(columns, right, column, depth);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (depth + k >= kDepth) break;
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += rows[i / 4][k] * columns[i % 4][k];
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) StoreSums(sums[i], params, group, row + i, column);
}

}  // namespace ci8
