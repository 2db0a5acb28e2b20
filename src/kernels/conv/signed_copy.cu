// Prepares an input that cuDNN cannot read as it is: shifts uint8 to int8, and writes the padding
// out, since cuDNN pads with zeros only. One thread moves 16 bytes.
//
// The host defines Input, Output, WindowY and WindowX.
namespace ci8 {

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  constexpr int kVectors = Output::kPitch / 16;
  const int64 row = GlobalThread() / kVectors;
  const int channel = GlobalThread() % kVectors * 16;
  AwaitPreviousKernel();
  if (row >= int64(params.batch) * Output::kPixels) return;

  const int y = row % Output::kPixels / Output::kWidth - WindowY::kPadBefore;
  const int x = row % Output::kWidth - WindowX::kPadBefore;
  const bool inside = unsigned(y) < Input::kHeight && unsigned(x) < Input::kWidth;
  const int from = row / Output::kPixels * Input::kPixels + (inside ? y * Input::kWidth + x : 0);
  const auto source = Input::Load<16>(params.input, from, channel);
  Pack<int8, 16> result;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned word = inside ? source.word[i] : params.fill;
    result.word[i] = kSame<Input::Element, uint8> ? word ^ 0x80808080 : word;
  }
  Output::Store(params.output, row, channel, result);
}

}  // namespace ci8
