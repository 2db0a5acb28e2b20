// A product of two tensors of bytes or float16 on tensor cores. Four warps share a tile of 64 rows
// and 64 columns, and the next 64 bytes of depth are on their way while they multiply.
//
// The host defines what product.cuh needs, kHasLeftZeroPoint and kHasRightZeroPoint.
#include "fragments.cuh"
#include "product.cuh"

namespace ci8 {

using Operand = Either<kIntegers, int8, float16>::Type;
constexpr int kTile = 64, kThreads = 128, kUnit = 16 / sizeof(Operand), kTileDepth = 4 * kUnit;
using Piece = Pack<Operand, kUnit>;
using Tile = Operand[kTile][kTileDepth];

// A block's copy of one side of the tile. It reads along whichever axis lies in one piece.
template <class View>
struct TileCopy {
  using Element = typename View::Element;
  static constexpr bool kByColumn = Matrix<View>::kByColumn;
  static constexpr int kUnits = 4 * kTile / kThreads;
  Matrix<View> matrix;
  int first_row;
  Converter<Element, Operand> convert{matrix.zero_point};
  Pack<Element, kUnit> units[kUnits];

  static int Row(unsigned unit) { return kByColumn ? unit / kTileDepth * kUnit : unit / 4; }
  static int Depth(unsigned unit) { return kByColumn ? unit % kTileDepth : unit % 4 * kUnit; }

  void Load(int first_depth) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const unsigned unit = threadIdx.x + i * kThreads;
      const int row = first_row + Row(unit), depth = first_depth + Depth(unit);
      if constexpr (kByColumn) {
        units[i] = depth < kDepth ? matrix.template Along<kUnit, 1>(depth, row)
                                  : units[i].Filled(convert.Padding());
      } else {
        units[i] =
            matrix.template Along<kUnit>(min(row, matrix.kRows - 1), depth, convert.Padding());
      }
    }
  }

  void Store(Tile& tile) const {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const unsigned unit = threadIdx.x + i * kThreads;
      const Piece piece = convert(units[i]);
      if constexpr (kByColumn) {
#pragma unroll
        for (int j = 0; j < kUnit; ++j) piece.Write(j, &tile[Row(unit) + j][Depth(unit)]);
      } else {
        piece.Store(&tile[Row(unit)][Depth(unit)]);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  __shared__ __align__(128) Tile tiles[2][2];
  ReleaseNextKernel();
  const int across = CeilDiv(Right::kRows, kTile), down = CeilDiv(Left::kRows, kTile);
  const unsigned block = params.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const Group group = GroupOf<View0>(block / across / down);
  TileCopy<View0> left{{params, group}, int(block / across % down * kTile)};
  TileCopy<View1> right{{params, group}, int(block % across * kTile)};
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int warp_row = threadIdx.x / 64 * 32, warp_column = threadIdx.x / 32 % 2 * 32;
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();

  // A zero point takes the other side's sums, which are its products with ones.
  const Piece ones = Piece::Filled(kOnes<Operand>);
  Sum sums[2][4][4] = {}, row_sums[2][4] = {}, column_sums[4][4] = {};
  left.Load(0), right.Load(0);
#pragma unroll 1
  for (int step = 0; step < CeilDiv(kDepth, kTileDepth); ++step) {
    Tile &rows = tiles[step % 2][0], &columns = tiles[step % 2][1];
    left.Store(rows), right.Store(columns);
    __syncthreads();
    if (const int next = (step + 1) * kTileDepth; next < kDepth) left.Load(next), right.Load(next);
    Piece a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = Piece::Load(&rows[warp_row + 8 * i + g][t * kUnit]);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      // In this order, a lane's eight columns are consecutive.
      const Piece b = Piece::Load(&columns[warp_column + g / 2 * 8 + 2 * n + g % 2][t * kUnit]);
      if (kHasLeftZeroPoint) MultiplyPieces(column_sums[n], ones, ones, b);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        MultiplyPieces(sums[m][n], a[2 * m], a[2 * m + 1], b);
        if (kHasRightZeroPoint && n == 0) MultiplyPieces(row_sums[m], a[2 * m], a[2 * m + 1], ones);
      }
    }
  }

  // Unsigned, since the terms may overflow where their sum does not.
  const unsigned left_zero = left.convert.ZeroPointLeft();
  const unsigned right_zero = right.convert.ZeroPointLeft();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Sum own[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      own[c] = sums[i / 2][c / 2][i % 2 * 2 + c % 2];
      if constexpr (kHasLeftZeroPoint) {
        own[c] -= left_zero * (column_sums[c / 2][c % 2] - right_zero * kDepth);
      }
      if constexpr (kHasRightZeroPoint) own[c] -= right_zero * row_sums[i / 2][i % 2 * 2];
    }
    StoreSums(own, params, group, left.first_row + warp_row + 8 * i + g,
              right.first_row + warp_column + 8 * t);
  }
}

}  // namespace ci8
