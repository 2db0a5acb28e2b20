// Linear interpolation to more rows. A thread moves down knob::rows of one column, and keeps the
// two input rows that it lies between, already blended across, for as long as they serve.
//
// The host defines Input, Output, Epilogue<V> and the knobs.
namespace ci8 {

constexpr int kVector = knob::vector, kVectors = Output::kPaddedChannels / kVector;

inline float Blend(float a, float b, float fraction) { return fmaf(b - a, fraction, a); }

struct Line {
  float values[kVector];
};

struct Column {
  int image, x, channel;
  float across;

  Line Load(const KernelParams& params, int y) const {
    const int row = image * Input::kPixels + min(y, Input::kHeight - 1) * Input::kWidth;
    const auto left = Input::Load<kVector>(params.input, row + x, channel);
    const auto right =
        Input::Load<kVector>(params.input, row + min(x + 1, Input::kWidth - 1), channel);
    Line line;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      line.values[i] =
          Blend(left.Float(i, params.zero_point), right.Float(i, params.zero_point), across);
    }
    return line;
  }
};

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  // Neighbouring threads should write neighbouring bytes.
  constexpr bool kPlanar = Output::kStorage == kNchw;
  const int per_strip = Output::kWidth * kVectors, strips = CeilDiv(Output::kHeight, knob::rows);
  const int strip = GlobalThread() / per_strip, place = GlobalThread() % per_strip;
  const int x = kPlanar ? place % Output::kWidth : place / kVectors;
  const int channel = (kPlanar ? place / Output::kWidth : place % kVectors) * kVector;
  const Column column{strip / strips, params.indices[1][x], channel, params.fractions[1][x]};
  using Steps = Epilogue<kVector>;
  Steps::Constants constants;
  constants.Load(params, channel);
  ShareTables<Steps>(params);
  AwaitPreviousKernel();
  if (column.image >= params.batch) return;

  const int first = strip % strips * knob::rows;
  Line above, below;
  int held = -2;  // the input row of `above`
#pragma unroll 1
  for (int y = first; y < min(first + knob::rows, Output::kHeight); ++y) {
    const int source = __ldg(params.indices[0] + y);
    const float down = __ldg(params.fractions[0] + y);
    const int row = column.image * Output::kPixels + y * Output::kWidth + x;
    Steps::Operands operands;
    operands.Load(params, row, channel);
    if (source != held) {
      above = source == held + 1 ? below : column.Load(params, source);
      below = column.Load(params, source + 1);
      held = source;
    }
    float values[kVector];
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = Blend(above.values[i], below.values[i], down);
    Output::Store(params.output, row, channel,
                  Steps::Apply<Output::Element>(values, params, constants, operands));
  }
}

}  // namespace ci8
