// Max and average pooling. kSplit threads share an item: the window of kVector channels of a row.
// They are lanes of one warp, or else spread over a block.
//
// The host defines Input, Output, WindowY, WindowX, Epilogue<V>, kVector, kSplit, kThreads,
// kAverage and kCountPadding.
namespace ci8 {

template <class Window, int kSize>
int Counted(int start) {
  return kCountPadding ? min(Window::kSize, kSize + Window::kPadAfter - start)
                       : min(start + Window::kSize, kSize) - max(start, 0);
}

inline float Combine(float a, float b) { return kAverage ? a + b : fmaxf(a, b); }

constexpr int kTeam = kSplit <= 32 ? 32 : kThreads, kItems = kTeam / kSplit;

inline void Clear(float (&values)[kVector]) {
#pragma unroll
  for (float& value : values) value = kAverage ? 0 : __uint_as_float(0xFF800000);
}

inline void CombineInWarp(float (&values)[kVector]) {
#pragma unroll
  for (float& value : values) {
#pragma unroll
    for (int lanes = kItems; lanes < 32; lanes *= 2) {
      value = Combine(value, __shfl_xor_sync(~0u, value, lanes));
    }
  }
}

// Leaves the totals with the team's first warp.
inline void CombineInTeam(float (&values)[kVector]) {
  CombineInWarp(values);
  if constexpr (kTeam > 32) {
    constexpr int kPartials = kTeam / 32 * kItems;
    __shared__ float partials[kVector][kPartials];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (lane < kItems) partials[i][warp * kItems + lane] = values[i];
    }
    __syncthreads();
    if (warp > 0) return;
    Clear(values);
    for (int partial = lane; partial < kPartials; partial += 32) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) values[i] = Combine(values[i], partials[i][partial]);
    }
    CombineInWarp(values);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  constexpr int kVectors = Output::kPaddedChannels / kVector;
  constexpr int kTaps = WindowY::kSize * WindowX::kSize;
  const int64 item = GlobalThread() / kTeam * kItems + threadIdx.x % kItems;
  const int part = threadIdx.x % kTeam / kItems, rows = params.batch * Output::kPixels;
  const bool active = item / kVectors < rows;
  const int row = active ? item / kVectors : 0, channel = item % kVectors * kVector;
  const int top = WindowY::Start(row % Output::kPixels / Output::kWidth);
  const int left = WindowX::Start(row % Output::kWidth);
  const int image_start = row / Output::kPixels * Input::kPixels;

  float values[kVector];
  Clear(values);
  AwaitPreviousKernel();

  // Loads come in batches, from clamped places, so that no branch keeps them from overlapping.
  constexpr int kBatch = Min(CeilDiv(kTaps, kSplit), 9);
  for (int first = part; first < kTaps; first += kBatch * kSplit) {
    Pack<Input::Element, kVector> packs[kBatch];
    bool inside[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int tap = first + b * kSplit;
      const int y = top + tap / WindowX::kSize, x = left + tap % WindowX::kSize;
      inside[b] = tap < kTaps && unsigned(y) < Input::kHeight && unsigned(x) < Input::kWidth;
      packs[b] = Input::Load<kVector>(
          params.input, image_start + (inside[b] ? y * Input::kWidth + x : 0), channel);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (inside[b]) values[i] = Combine(values[i], packs[b].Float(i, params.zero_point));
      }
    }
  }

  const float divisor =
      Counted<WindowY, Input::kHeight>(top) * Counted<WindowX, Input::kWidth>(left);
  CombineInTeam(values);
#pragma unroll
  for (float& value : values) {
    if (kAverage) value /= divisor;
  }
  if (active && part == 0) ApplyAndStore<Epilogue<kVector>, Output>(values, params, row, channel);
}

}  // namespace ci8
