// Convolution with one channel a group, and large filters of floats or a quantize before it. A
// block stages its input and its filters in shared memory, which leaves a thread's registers to a
// larger tile. The block has knob::down x knob::across such tiles, of knob::channels channels.
//
// The host defines what depthwise.cuh and staging.cuh need, and the knobs.
#include "depthwise.cuh"
#include "staging.cuh"

namespace ci8 {

constexpr int kBlockVectors = knob::channels / 4;
constexpr int kThreads = knob::down * knob::across * kBlockVectors;
constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, knob::channels);
constexpr int kPatchHeight = PatchSize<WindowY>(knob::down * kRows);
constexpr int kPatchWidth = PatchSize<WindowX>(knob::across * kColumns);
constexpr int kFilterPitch = kFilterChunks | 1;  // odd, to spread the filters over the banks
constexpr int kPackChannels = Min(16 / sizeof(Source::Element), kChunkDepth);

extern "C" __global__ void __launch_bounds__(kThreads, CeilDiv(384, kThreads))
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ uint4 filters[];
  auto* patch = reinterpret_cast<Input::Element*>(filters + kBlockVectors * kFilterPitch);
  ReleaseNextKernel();
  const unsigned block = params.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const ImageTile<knob::down * kRows, knob::across * kColumns> tile(block / kChannelTiles);
  const int first_channel = block % kChannelTiles * knob::channels;
  const int vector = threadIdx.x % kBlockVectors, member = threadIdx.x / kBlockVectors;
  const int channel = min(first_channel + 4 * vector, Output::kPaddedChannels - 4);
  uint4* filter = filters + vector * kFilterPitch;
#pragma unroll
  for (int first = 0; first < kFilterChunks; first += knob::down * knob::across) {
    const int chunk = first + member;
    if (chunk < kFilterChunks) filter[chunk] = *FilterChunk(params, channel / 4, chunk);
  }
  const TileFinisher finisher(params, channel);
  ShareTables<Prologue<4>, Epilogue<4>>(params);
  AwaitPreviousKernel();
  StagePatch<kPatchHeight, kPatchWidth, knob::channels / kPackChannels, kPackChannels, kThreads>(
      params, tile, first_channel, [&](int pixel, int pack, const auto& values) {
        values.Store(patch + pixel * knob::channels + pack * kPackChannels);
      });
  __syncthreads();

  const int y = member / knob::across * kRows, x = member % knob::across * kColumns;
  if (tile.y + y >= Output::kHeight || tile.x + x >= Output::kWidth ||
      channel != first_channel + 4 * vector) {
    return;
  }
  const auto* corner =
      patch + (y * WindowY::kStride * kPatchWidth + x * WindowX::kStride) * knob::channels +
      4 * vector;
  Sums sums;
  finisher.Start(sums);
  SumTile(sums, reinterpret_cast<const FilterRow*>(filter), [&](int down) {
    const auto* line = corner + down * kPatchWidth * knob::channels;
    return [line](int across) { return Pixel::Load(line + across * knob::channels); };
  });
  StoreTile(sums, params, finisher, tile.image, tile.y + y, tile.x + x, channel);
}

}  // namespace ci8
