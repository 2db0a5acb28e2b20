// Non-maximum suppression, for one class of one image in each block. Candidates come by falling
// score, 32 at a time. All warps compare them with the boxes kept so far and with one another, and
// the first warp then settles which stay. It stops once the output is full.
//
// The host also defines View1 as [boxes, 4], Views, kCentered, and the bits of two floats,
// kMostOverlap and kLeastScore. The latter is a NaN if there is no such limit.
#include "ranking.cuh"

namespace ci8 {

constexpr int kRoom = Output::kChannels - 1;

struct alignas(16) Box {
  float low[2], high[2];

  float Area() const { return __fmul_rn(high[0] - low[0], high[1] - low[1]); }

  // Each operation rounds alone, as the reference's do.
  bool Overlaps(const Box& other) const {
    const float height = fminf(high[0], other.high[0]) - fmaxf(low[0], other.low[0]);
    const float width = fminf(high[1], other.high[1]) - fmaxf(low[1], other.low[1]);
    if (!(height > 0 && width > 0)) return false;
    const float shared = __fmul_rn(height, width);
    return __fdiv_rn(shared, Area() + other.Area() - shared) > __int_as_float(kMostOverlap);
  }
};

inline Box LoadBox(const KernelParams& params, int index) {
  const Place start = View1::Start(ImageOfBlock()) + View1::Offset<0>(params, index);
  Box box;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const float a = ValueAt<View1>(params, start + View1::Offset<1>(params, axis));
    const float b = ValueAt<View1>(params, start + View1::Offset<1>(params, axis + 2));
    box.low[axis] = kCentered ? a - __fmul_rn(b, 0.5f) : a < b ? a : b;
    box.high[axis] = kCentered ? a + __fmul_rn(b, 0.5f) : a < b ? b : a;
  }
  return box;
}

inline int CountBoxes(ViewList<View0, View1>, const KernelParams&) { return kLength; }

template <class Count>
int CountBoxes(ViewList<View0, View1, Count>, const KernelParams& params) {
  const Place place = Count::Start(ImageOfBlock()) + Count::template Offset<0>(params, 0);
  return min(*Count::Address(params, place), kLength);
}

// A lane stays if it is alive and none of its rivals, which are earlier lanes, stays.
inline unsigned Settle(unsigned alive, unsigned rivals) {
  for (unsigned staying = alive;;) {
    const unsigned next = alive & __ballot_sync(~0u, !(rivals & staying));
    if (next == staying) return staying;
    staying = next;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  __shared__ Box candidates[kThreads];
  __shared__ unsigned beaten, rivals[32];
  __shared__ int kept_so_far;
  if (threadIdx.x == 0) beaten = 0;
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();

  auto key_at = [&](int index) {
    const float score = ValueAt<View0>(params, PlaceInLine(params, index));
    const bool counts = score == score && !(score <= __int_as_float(kLeastScore));
    return counts ? KeyOf(RankOf(score), index) : 0;
  };
  Ranking<decltype(key_at)> ranking(key_at, CountBoxes(Views{}, params));
  Box* boxes = ListOfBlock<Box>(params);
  int* indices = ListOfBlock<int>(params, sizeof(Box));
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const unsigned earlier_lanes = (1u << lane) - 1;
  int kept = 0;
  while (kept < kRoom && !ranking.IsDone()) {
    const int count = ranking.Next(kThreads / 2, kThreads);
    if (threadIdx.x < count) {
      candidates[threadIdx.x] = LoadBox(params, IndexOf(ranking.Batch()[threadIdx.x]));
    }
    __syncthreads();
    for (int first = 0; first < count && kept < kRoom; first += 32) {
      const Box own = candidates[min(first + lane, count - 1)];
      bool is_beaten = first + lane >= count;
#pragma unroll 2
      for (int other = warp; other < kept; other += kWarps) is_beaten |= own.Overlaps(boxes[other]);
      const unsigned losers = __ballot_sync(~0u, is_beaten);
      if (lane == 0 && losers) atomicOr(&beaten, losers);
#pragma unroll 1
      for (int other = warp; other < 32; other += kWarps) {
        const Box rival = candidates[min(first + other, count - 1)];
        const unsigned overlapping = __ballot_sync(~0u, lane < other && own.Overlaps(rival));
        if (lane == 0) rivals[other] = overlapping;
      }
      __syncthreads();
      if (warp == 0) {
        const unsigned staying = Settle(~beaten, rivals[lane]);
        const int place = kept + __popc(staying & earlier_lanes);
        if ((staying >> lane & 1) && place < kRoom) {
          boxes[place] = own, indices[place] = IndexOf(ranking.Batch()[first + lane]);
        }
        __syncwarp();
        if (lane == 0) beaten = 0, kept_so_far = min(kept + __popc(staying), kRoom);
      }
      __syncthreads();
      kept = kept_so_far;
    }
  }
  StoreIndices<true>(params, indices, kept);
}

}  // namespace ci8
