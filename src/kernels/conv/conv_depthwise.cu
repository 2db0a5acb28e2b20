// Convolution with one channel a group. A thread keeps its filters in registers, and reads its
// tile's inputs straight from memory.
//
// The host defines what depthwise.cuh needs.
#include "depthwise.cuh"

namespace ci8 {

inline int TilesDown() { return CeilDiv(Output::kHeight, kRows); }
inline int TilesAcross() { return CeilDiv(Output::kWidth, kColumns); }

// Whether some tile reaches outside the input at this offset.
template <class Window, int kTile>
bool MayBeOutside(int offset, int input, int tiles) {
  return offset < Window::kPadBefore || Window::Start((tiles - 1) * kTile) + offset >= input;
}

extern "C" __global__ void __launch_bounds__(128)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const unsigned block = params.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int64 thread = int64(block) * blockDim.x + threadIdx.x;
  const unsigned tile = thread / kVectors;
  const int channel = thread % kVectors * 4, image = tile / (TilesDown() * TilesAcross());
  const int y = tile / TilesAcross() % TilesDown() * kRows, x = tile % TilesAcross() * kColumns;
  FilterRow filter[WindowY::kSize];
#pragma unroll
  for (int i = 0; i < kFilterChunks; ++i) {
    filter[i / kRowChunks][i % kRowChunks] = *FilterChunk(params, channel / 4, i);
  }
  const TileFinisher finisher(params, channel);
  const int top = WindowY::Start(y), left = WindowX::Start(x);
  const Input::Element* corner =
      static_cast<const Input::Element*>(params.input) + channel +
      ((int64(image) * Input::kHeight + top) * Input::kWidth + left) * Input::kPitch;
  ShareTables<Epilogue<4>>(params);
  if (threadIdx.x == 0) PrefetchUpcoming(params);
  AwaitPreviousKernel();
  if (image >= params.batch) return;

  Sums sums;
  finisher.Start(sums);
  SumTile(sums, filter, [&](int down) {
    const bool row_inside = !MayBeOutside<WindowY, kRows>(down, Input::kHeight, TilesDown()) ||
                            unsigned(top + down) < Input::kHeight;
    return [&, down, row_inside](int across) {
      const bool inside =
          row_inside && (!MayBeOutside<WindowX, kColumns>(across, Input::kWidth, TilesAcross()) ||
                         unsigned(left + across) < Input::kWidth);
      const auto* source = corner + (int64(down) * Input::kWidth + across) * Input::kPitch;
      return inside ? Pixel::Load(source) : Pixel::Filled(PaddingWord(params));
    };
  });
  StoreTile(sums, params, finisher, image, y, x, channel);
}

}  // namespace ci8
