// The indices of each line's best elements, in order. The host also defines kLargest.
#include "ranking.cuh"

namespace ci8 {

constexpr int kWanted = Output::kChannels;

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();

  auto key_at = [&](int index) {
    const Place place = PlaceInLine(params, index);
    const unsigned rank = kSame<View0::Element, int32>
                              ? StoredAt<View0>(params, place).word[0] ^ 1u << 31
                              : RankOf(ValueAt<View0>(params, place));
    return KeyOf(kLargest ? rank : ~rank, index);
  };
  Ranking<decltype(key_at)> ranking(key_at, kLength);
  int* indices = ListOfBlock<int>(params);
  // With room to spare, one histogram mostly finds the end of a batch.
  constexpr int kMost = kLength <= 256 ? kThreads : Min(kThreads, 1 << BitsFor(kWanted + 48));
  for (int done = 0; done < kWanted;) {
    const int count = ranking.Next(min(kWanted - done, kMost * 7 / 8), kMost);
    if (threadIdx.x < min(count, kWanted - done)) {
      indices[done + threadIdx.x] = IndexOf(ranking.Batch()[threadIdx.x]);
    }
    done += count;
  }
  StoreIndices<false>(params, indices, kWanted);
}

}  // namespace ci8
