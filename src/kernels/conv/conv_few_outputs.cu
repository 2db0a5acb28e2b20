// Convolution to at most four channels at stride 1, such as the layer that makes an image. The
// eight columns of a matrix instruction are those channels of two output rows, one above the other.
// A warp takes knob::rows x 16 outputs, so a row of input that it has loaded serves several pairs.
//
// A block has knob::down x knob::across warps. It stages two chunks of each pixel at a time.
//
// The host defines what staging.cuh needs, and the knobs.
#include "staging.cuh"

namespace ci8 {

constexpr int kRows = knob::rows, kPairs = kRows / 2, kThreads = 32 * knob::down * knob::across;
constexpr int kPatchHeight = PatchSize<WindowY>(knob::down * kRows);
constexpr int kPatchWidth = PatchSize<WindowX>(knob::across * 16);
// A pixel's second chunk lies half the banks away from its first.
constexpr int kPlaneChunks = CeilDiv(kPatchHeight * kPatchWidth, 8) * 8 + 4;
// A pair of output rows sees this many input rows, rounded up to load their weights in twos.
constexpr int kLines = WindowY::kSize / 2 * 2 + 2;

struct Staged {
  uint4 patch[2][kPlaneChunks];
  // By column, chunk, row and channel. A row of zeros comes first, and at least one last.
  uint4 weights[WindowX::kSize][2][kLines + 1][4];
};

inline void StageWeights(Staged& staged, const KernelParams& params, int first_channel) {
  constexpr int kCount = sizeof staged.weights / sizeof(uint4), kPasses = CeilDiv(kCount, kThreads);
  uint4 loaded[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const unsigned i = pass * kThreads + threadIdx.x, y = i / 4 % (kLines + 1) - 1;
    const unsigned plane = i / 4 / (kLines + 1), channel = first_channel + plane % 2 * kChunkDepth;
    const Weight* source =
        WeightsOf(params, i % 4) + ((y * WindowX::kSize + plane / 2) * kTapDepth + channel);
    const bool exists = i < kCount && y < WindowY::kSize && channel < kTapDepth;
    loaded[pass] = exists ? *reinterpret_cast<const uint4*>(source) : uint4{};
  }
  __syncwarp();  // or the compiler sinks each load to its use
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const unsigned i = pass * kThreads + threadIdx.x;
    if (i < kCount) reinterpret_cast<uint4*>(staged.weights)[i] = loaded[pass];
  }
}

// `corner` is the first pixel of the patch that the warp sees.
inline void Multiply(Sum (&sums)[kPairs][4], const Staged& staged, int corner) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int x = 0; x < WindowX::kSize; ++x) {
    // An input row meets the lower output row one tap earlier than the upper.
    const uint4* weights = &staged.weights[x][lane / 8 % 2][1 + lane / 16 - lane % 8 / 4][lane % 4];
    unsigned b[kLines / 2][4];
#pragma unroll
    for (int i = 0; i < kLines / 2; ++i) LoadMatrices(b[i], weights + 8 * i);
#pragma unroll
    for (int y = 0; y < PatchSize<WindowY>(kRows); ++y) {
      unsigned a[4];
      LoadMatrices(a, &staged.patch[lane / 16][corner + y * kPatchWidth + x + lane % 16]);
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const int line = y - 2 * pair;
        if (line < 0 || line > WindowY::kSize) continue;
        Mma(sums[pair], a, b[line / 2][line % 2 * 2], b[line / 2][line % 2 * 2 + 1]);
      }
    }
  }
}

// A lane has two channels of two pixels, and trades with its neighbour for four channels of one.
inline void Store(const Sum (&sums)[kPairs][4], const KernelParams& params, int image, int top,
                  int left) {
  constexpr int kChannels = Output::kStorage == kArena ? Output::kPaddedChannels : 4;
  const int lane = threadIdx.x % 32, odd = lane % 2, x = left + lane / 4 + 8 * odd;
  Finisher<kChannels> finisher(params, 0);
#pragma unroll
  for (int pair = 0; pair < kPairs; ++pair) {
    Sum own[kChannels] = {};
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const Sum first = sums[pair][c], second = sums[pair][c + 2];
      const Sum traded = __shfl_xor_sync(~0u, odd ? first : second, 1);
      own[c] = odd ? traded : first;
      own[c + 2] = odd ? second : traded;
    }
    const int y = top + 2 * pair + lane % 4 / 2;
    if (y >= Output::kHeight || x >= Output::kWidth) continue;
    const int row = image * Output::kPixels + y * Output::kWidth + x;
    typename Finisher<kChannels>::Operands operands;
    operands.Load(params, row, 0);
    finisher.Store(own, params, operands, row, 0);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, CeilDiv(384, kThreads))
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ Staged shared[];
  Staged& staged = shared[0];
  ReleaseNextKernel();
  const unsigned block = params.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const ImageTile<knob::down * kRows, knob::across * 16> tile(block);
  const int warp = threadIdx.x / 32, y = warp / knob::across * kRows, x = warp % knob::across * 16;
  ShareTables<Prologue<4>, Epilogue<4>>(params);
  AwaitPreviousKernel();

  Sum sums[kPairs][4] = {};
#pragma unroll 1
  for (int channel = 0; channel < Input::kChannels; channel += 2 * kChunkDepth) {
    if (channel > 0) __syncthreads();
    StageWeights(staged, params, channel);
    StagePatch<kPatchHeight, kPatchWidth, 2, kChunkDepth, kThreads>(
        params, tile, channel, [&](int pixel, int chunk, const auto& values) {
          values.Store(&staged.patch[chunk][pixel]);
        });
    __syncthreads();
    Multiply(sums, staged, y * kPatchWidth + x);
  }
  Store(sums, params, tile.image, tile.y + y, tile.x + x);
}

}  // namespace ci8
