// Max and average pooling. kSplit threads share an item: the window of kVector channels of a row.
// They are lanes of one warp, or else spread over a block.
//
// The host defines Input, Output, WindowY, WindowX, Epilogue<V>, kVector, kSplit, kThreads,
// kAverage and kCountPadding.
#include "mean.cuh"

namespace ci8 {

template <class Window>
int Counted(int start, int size) {
  return kCountPadding ? min(Window::kSize, size + Window::kPadAfter - start)
                       : min(start + Window::kSize, size) - max(start, 0);
}

inline float Pooled(float a, float b) { return kAverage ? a + b : fmaxf(a, b); }

constexpr int kTeam = kSplit <= 32 ? 32 : kThreads, kItems = kTeam / kSplit;
constexpr bool kBytes = sizeof(Input::Element) == 1;

inline int Taps() { return WindowY::kSize * WindowX::kSize; }

inline void Clear(float (&values)[kVector]) {
#pragma unroll
  for (float& value : values) value = kAverage ? 0 : __uint_as_float(0xFF800000);
}

// Loads come in batches, from clamped places, so that no branch keeps them from overlapping. A
// clamped place is in the window too, so only a sum has to leave it out.
struct Batch {
  static constexpr int kTaps = KnownOr(WindowY::kSize, 32) * KnownOr(WindowX::kSize, 32);
  static constexpr int kSize = Min(CeilDiv(kTaps, kSplit), 9);
  Pack<Input::Element, kVector> packs[kSize];
  bool inside[kSize];

  void CombineInto(float (&values)[kVector], int zero_point) const {
    if constexpr (!kBytes) {
#pragma unroll
      for (int b = 0; b < kSize; ++b) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          if (inside[b]) values[i] = Pooled(values[i], packs[b].Float(i));
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        values[i] = Pooled(values[i], kAverage ? Sum(i, zero_point) : Largest(i / 4).Float(i % 4));
      }
    }
  }

 private:
  float Sum(int i, int zero_point) const {
    int bits = kRounderBits, count = 0;
#pragma unroll
    for (int b = 0; b < kSize; ++b) {
      bits = Dot4<Input::Element>(packs[b].word[i / 4], inside[b] << i % 4 * 8, bits);
      count += inside[b];
    }
    return __int_as_float(bits) - __int_as_float(kRounderBits + count * zero_point);
  }

  // Hopper compares pairs of 16 bits, but not bytes.
  Pack<Input::Element, 4> Largest(int word) const {
    auto larger = [](unsigned a, unsigned b) {
      return kSame<Input::Element, int8> ? __vmaxs2(a, b) : __vmaxu2(a, b);
    };
    unsigned odd = packs[0].word[word], even = odd << 8;
#pragma unroll
    for (int b = 1; b < kSize; ++b) {
      odd = larger(odd, packs[b].word[word]), even = larger(even, packs[b].word[word] << 8);
    }
    return {{__byte_perm(even, odd, 0x7351)}};
  }
};

inline float Divide(float sum, float count) {
  return kBytes ? MeanOfIntegers(sum, count) : sum / count;
}

inline void CombineInWarp(float (&values)[kVector]) {
#pragma unroll
  for (float& value : values) {
#pragma unroll
    for (int lanes = kItems; lanes < 32; lanes *= 2) {
      value = Pooled(value, __shfl_xor_sync(~0u, value, lanes));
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
      for (int i = 0; i < kVector; ++i) values[i] = Pooled(values[i], partials[i][partial]);
    }
    CombineInWarp(values);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  ReleaseNextKernel();
  constexpr int kVectors = Output::kPaddedChannels / kVector;
  const int64 item = GlobalThread() / kTeam * kItems + threadIdx.x % kItems;
  const int part = threadIdx.x % kTeam / kItems, rows = params.batch * Output::kPixels;
  const bool active = item / kVectors < rows;
  const int row = active ? item / kVectors : 0, channel = item % kVectors * kVector;
  const int top = WindowY::Start(row % Output::kPixels / Output::kWidth);
  const int left = WindowX::Start(row % Output::kWidth);
  const int image_start = row / Output::kPixels * Input::kPixels;

  float values[kVector];
  Clear(values);
  ShareTables<Epilogue<4>>(params);
  if (threadIdx.x == 0) PrefetchUpcoming(params);
  AwaitPreviousKernel();

  for (int first = part; first < Taps(); first += Batch::kSize * kSplit) {
    Batch batch;
#pragma unroll
    for (int b = 0; b < Batch::kSize; ++b) {
      const unsigned tap = min(first + b * kSplit, Taps() - 1);
      const int y = top + tap / WindowX::kSize, x = left + tap % WindowX::kSize;
      const int near_y = min(max(y, 0), Input::kHeight - 1);
      const int near_x = min(max(x, 0), Input::kWidth - 1);
      batch.inside[b] = tap == first + b * kSplit && y == near_y && x == near_x;
      batch.packs[b] = Input::Load<kVector>(params.input,
                                            image_start + near_y * Input::kWidth + near_x, channel);
    }
    batch.CombineInto(values, params.zero_point);
  }

  const float divisor =
      Counted<WindowY>(top, Input::kHeight) * Counted<WindowX>(left, Input::kWidth);
  CombineInTeam(values);
#pragma unroll
  for (int i = 0; kAverage && i < kVector; ++i) values[i] = Divide(values[i], divisor);
  if (active && part == 0) ApplyAndStore<Epilogue<kVector>, Output>(values, params, row, channel);
}

}  // namespace ci8
