// An epilogue alone, or after an op that moves or blends pixels. One thread handles kVector
// channels of kRows rows, which share the epilogue's constants.
//
// The host defines Input, Output, Epilogue<V>, kVector, kRows, kSourcePlanar, kResultPlanar,
// kPhaseRows, kPhaseColumns, and COMPUTE as one of the functions below.
namespace ci8 {

using Loaded = Pack<Input::Element, kVector>;

inline Loaded Copy(const KernelParams& params, int row, int channel) {
  return Input::Load<kVector>(params.input, row, channel);
}

inline Loaded Reshape(const KernelParams& params, int row, int channel) {
  const int image = row / Output::kPixels, pixel = row % Output::kPixels;
  Loaded pack{};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (channel + i >= Output::kChannels) break;
    const int place = kResultPlanar ? (channel + i) * Output::kPixels + pixel
                                    : pixel * Output::kChannels + channel + i;
    const int from = kSourcePlanar ? place % Input::kPixels : place / Input::kChannels;
    const int plane = kSourcePlanar ? place / Input::kPixels : place % Input::kChannels;
    pack.Read(i, static_cast<const Input::Element*>(params.input) +
                     Input::Index(image * Input::kPixels + from, plane));
  }
  return pack;
}

// Where a row of the output looks on the input.
struct Origin {
  int image_start, output_y, output_x, y, x;

  Origin(const KernelParams& params, unsigned row)
      : image_start(row / Output::kPixels * Input::kPixels),
        output_y(row % Output::kPixels / Output::kWidth),
        output_x(row % Output::kWidth),
        y(params.indices[0][output_y]),
        x(params.indices[1][output_x]) {}

  Loaded Load(const KernelParams& params, int row, int column, int channel) const {
    const int pixel = min(row, Input::kHeight - 1) * Input::kWidth + min(column, Input::kWidth - 1);
    return Input::Load<kVector>(params.input, image_start + pixel, channel);
  }
};

inline Loaded Gather(const KernelParams& params, int row, int channel) {
  const Origin origin(params, row);
  if (origin.y < 0 || origin.x < 0) return Loaded::Filled(params.fill);
  const unsigned y = origin.y, x = origin.x;
  const int phase = y % kPhaseRows * kPhaseColumns + x % kPhaseColumns;
  return origin.Load(params, y / kPhaseRows, x / kPhaseColumns,
                     phase * Output::kPaddedChannels + channel);
}

inline Pack<float32, kVector> Interpolate(const KernelParams& params, int row, int channel) {
  const Origin origin(params, row);
  const float down = params.fractions[0][origin.output_y];
  const float across = params.fractions[1][origin.output_x];
  Loaded corners[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    corners[i] = origin.Load(params, origin.y + i / 2, origin.x + i % 2, channel);
  auto blend = [](float a, float b, float fraction) { return fmaf(b - a, fraction, a); };
  float values[kVector];
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    auto at = [&](int corner) { return corners[corner].Float(i, params.zero_point); };
    values[i] = blend(blend(at(0), at(1), across), blend(at(2), at(3), across), down);
  }
  return Pack<float32, kVector>::From(values);
}

inline Pack<float32, kVector> BatchMax(const KernelParams& params, int row, int channel) {
  float values[kVector];
#pragma unroll
  for (float& value : values) value = __uint_as_float(0x7FFFFFFF);  // NaN, which fmaxf ignores
#pragma unroll 8
  for (int image = 0; image < params.batch; ++image) {
    const Loaded pack = Copy(params, image * Input::kPixels + row % Input::kPixels, channel);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = fmaxf(values[i], pack.Float(i));
  }
  return Pack<float32, kVector>::From(values);
}

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const int vectors = Output::kPaddedChannels / kVector;
  // Neighbouring threads should touch neighbouring bytes of a planar tensor.
  const int run = Input::kStorage == kNchw || Output::kStorage == kNchw ? Output::kPixels : 1;
  const int64 thread = GlobalThread();
  const int64 first = (thread / run / vectors * run + thread % run) * kRows;
  const int channel = thread / run % vectors * kVector, rows = params.batch * Output::kPixels;
  using Steps = Epilogue<kVector>;
  Steps::Constants constants;
  constants.Load(params, channel);
  ShareTables<Steps>(params);
  AwaitPreviousKernel();
  if (first >= rows) return;

  decltype(COMPUTE(params, 0, 0)) packs[kRows];
  Steps::Operands operands[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const int row = first + min(r, rows - 1 - int(first));
    packs[r] = COMPUTE(params, row, channel);
    operands[r].Load(params, row, channel);
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const auto result =
        ApplyToPack<Steps, Output::Element>(packs[r], params, constants, operands[r]);
    if (r < rows - int(first)) Output::Store(params.output, first + r, channel, result);
  }
}

}  // namespace ci8
