// What the kernels that list indices share. A block takes one line, which is a pixel of the output.
//
// The host defines Output, Epilogue<V>, View0 as [lines, length], kThreads, and kInWorkspace, which
// says that a line's lists do not fit in shared memory.
#pragma once

namespace ci8 {

constexpr int kLength = View0::Axis<1>::kSize, kWarps = kThreads / 32;

inline int ImageOfBlock() { return blockIdx.x / Output::kPixels; }

template <class Seen>
auto StoredAt(const KernelParams& params, const Place& place) {
  Pack<typename Seen::Element, 4> pack{};
  pack.Read(0, Seen::Address(params, place));
  return pack;
}

template <class Seen>
float ValueAt(const KernelParams& params, const Place& place) {
  const ViewParams& view = Seen::Of(params);
  return __fmul_rn(StoredAt<Seen>(params, place).Float(0, view.zero_point), view.scale);
}

inline Place PlaceInLine(const KernelParams& params, int index) {
  return View0::Start(ImageOfBlock()) + View0::Offset<0>(params, blockIdx.x % Output::kPixels) +
         View0::Offset<1>(params, index);
}

// A list of the block's own, with an item for each channel of the output. In the workspace it lies
// after lists whose items have `bytes_before` in all.
template <class Item>
Item* ListOfBlock(const KernelParams& params, int bytes_before = 0) {
  __shared__ Item items[kInWorkspace ? 1 : Output::kChannels];
  if constexpr (!kInWorkspace) return items;
  char* lists =
      static_cast<char*>(params.workspace) + int64(gridDim.x) * Output::kChannels * bytes_before;
  return reinterpret_cast<Item*>(lists) + int64(blockIdx.x) * Output::kChannels;
}

inline int SumUpToLane(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += other;
  }
  return value;
}

// Of a number that each warp has: the sum over the warps before this one, and that over all.
inline int2 SumOverWarps(int of_warp) {
  __shared__ int by_warp[kWarps];
  const int lane = threadIdx.x % 32;
  __syncthreads();
  if (lane == 0) by_warp[threadIdx.x / 32] = of_warp;
  __syncthreads();
  const int sum = SumUpToLane(lane < kWarps ? by_warp[lane] : 0);
  return {__shfl_sync(~0u, sum, threadIdx.x / 32) - of_warp, __shfl_sync(~0u, sum, 31)};
}

// The first `count` indices, and then zeros. If kEndsWithCount, the last channel has the count.
template <bool kEndsWithCount>
void StoreIndices(const KernelParams& params, const int* indices, int count) {
  using Steps = Epilogue<4>;
  __syncthreads();
  for (int channel = 4 * threadIdx.x; channel < Output::kPaddedChannels; channel += 4 * kThreads) {
    int values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_count = kEndsWithCount && channel + i == Output::kChannels - 1;
      values[i] = channel + i < count ? indices[channel + i] : is_count ? count : 0;
    }
    Steps::Constants constants;
    Steps::Operands operands;
    constants.Load(params, channel);
    operands.Load(params, blockIdx.x, channel);
    Output::Store(params.output, blockIdx.x, channel,
                  ApplyToPack<Steps, Output::Element>(Pack<int, 4>::From(values), params, constants,
                                                      operands));
  }
}

}  // namespace ci8
