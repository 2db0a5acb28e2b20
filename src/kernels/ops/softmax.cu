// Softmax over channels. kSplit threads share a row: lanes of one warp, or a whole block.
//
// The host defines Input, Output, Epilogue<V> and kSplit.
namespace ci8 {

constexpr int kQuads = Output::kPaddedChannels / 4;

template <class Combine>
float OverRow(float value, Combine combine) {
#pragma unroll
  for (int lanes = 1; lanes < Min(kSplit, 32); lanes *= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, lanes));
  }
  if constexpr (kSplit > 32) {
    __shared__ float partials[CeilDiv(kSplit, 32)];  // one array for each Combine
    if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
    __syncthreads();
    value = partials[0];
#pragma unroll
    for (int warp = 1; warp < kSplit / 32; ++warp) value = combine(value, partials[warp]);
  }
  return value;
}

extern "C" __global__ void KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  const bool active = GlobalThread() / kSplit < int64(params.batch) * Output::kPixels;
  const int row = active ? GlobalThread() / kSplit : 0;
  const float lowest = __uint_as_float(0xFF800000);
  auto each_quad = [&](auto visit) {
    for (int quad = threadIdx.x % kSplit; quad < kQuads; quad += kSplit) {
      const auto pack = Input::Load<4>(params.input, row, 4 * quad);
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = 4 * quad + i < Input::kChannels ? pack.Float(i) : lowest;
      visit(values, 4 * quad);
    }
  };
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();

  float largest = lowest, total = 0;
  each_quad([&](float (&values)[4], int) {
    for (float value : values) largest = fmaxf(largest, value);
  });
  largest = OverRow(largest, [](float a, float b) { return fmaxf(a, b); });
  auto power = [&](float value) { return expf((value - largest) * params.scale); };
  each_quad([&](float (&values)[4], int) {
    for (float value : values) total += power(value);
  });
  total = OverRow(total, [](float a, float b) { return a + b; });
  each_quad([&](float (&values)[4], int channel) {
    for (float& value : values) value = power(value) / total;
    if (active) ApplyAndStore<Epilogue<4>, Output>(values, params, row, channel);
  });
}

}  // namespace ci8
