// The indices of each line's elements that are not 0, and their count.
#include "lines.cuh"

namespace ci8 {

constexpr int kEach = Min(CeilDiv(kLength, kThreads), 12), kRoom = Output::kChannels - 1;

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();

  const int lane = threadIdx.x % 32;
  int* indices = ListOfBlock<int>(params);
  int count = 0;
  for (int tile = 0; tile < kLength; tile += kThreads * kEach) {
    const int first = tile + threadIdx.x / 32 * 32 * kEach + lane;
    float values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = ValueAt<View0>(params, PlaceInLine(params, min(first + 32 * i, kLength - 1)));
    }
    unsigned found[kEach];
    int in_warp = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      found[i] = __ballot_sync(~0u, first + 32 * i < kLength && values[i] != 0);
      in_warp += __popc(found[i]);
    }
    const int2 sums = SumOverWarps(in_warp);
    int place = count + sums.x;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int own = place + __popc(found[i] & (1u << lane) - 1);
      if ((found[i] >> lane & 1) && own < kRoom) indices[own] = first + 32 * i;
      place += __popc(found[i]);
    }
    count += sums.y;
  }
  StoreIndices<true>(params, indices, min(count, kRoom));
}

}  // namespace ci8
