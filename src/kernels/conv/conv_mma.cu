// The general tensor-core convolution, for compute capability 7.5 and later: tiles of patches and
// weights pass through a ring in shared memory to mma.sync.
//
// The host defines what conv.cuh needs, and the knobs. knob::depth counts bytes.
#include "conv.cuh"
#include "copies.cuh"

namespace ci8 {

constexpr int kTileRows = knob::rows, kTileChannels = knob::channels, kTileDepth = knob::depth;
constexpr int kStages = knob::stages, kThreads = 32 * knob::row_warps * knob::channel_warps;
constexpr int kRowBlocks = kTileRows / knob::row_warps / 16;
constexpr int kColumnBlocks = kTileChannels / knob::channel_warps / 8;
constexpr int kVector = 2 * kColumnBlocks;
constexpr int kChunks = kTileDepth / 16, kRowsPerPass = kThreads / kChunks;
constexpr int kStepDepth = kChunks * kChunkDepth, kSteps = CeilDiv(kDepth, kStepDepth);
constexpr int kStageBytes = (kTileRows + kTileChannels) * kTileDepth;
static_assert(kTileRows % kRowsPerPass == 0 && kTileChannels % kRowsPerPass == 0);

// Spreads the same 16-byte chunk of eight rows over all the banks.
constexpr int Swizzled(int row, int chunk) {
  return row * kTileDepth + (chunk ^ row / (8 / kChunks) % kChunks) * 16;
}

inline void Copy(char* shared, const void* source, bool valid, unsigned filler) {
#if FEATURE_LEVEL >= 80
  if (valid || filler == 0) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
                 "l"(source), "r"(valid ? 16 : 0)
                 : "memory");
    return;
  }
#endif
  *reinterpret_cast<uint4*>(shared) =
      valid ? *static_cast<const uint4*>(source) : uint4{filler, filler, filler, filler};
}

inline void CommitCopies() {
  if constexpr (FEATURE_LEVEL >= 80) CommitChunks();
}

inline void AwaitOldestStage() {
  if constexpr (FEATURE_LEVEL >= 80) AwaitChunks<kStages - 2>();
  __syncthreads();
}

// A thread copies the same chunk of every kRowsPerPass-th row.
struct Loader {
  const KernelParams& params;
  char* ring;
  int first_channel;
  int row = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
  Patch patches[kTileRows / kRowsPerPass];

  Loader(const KernelParams& params, char* ring, int first_row, int first_channel)
      : params(params), ring(ring), first_channel(first_channel) {
#pragma unroll
    for (int i = 0; i < kTileRows / kRowsPerPass; ++i) {
      patches[i] =
          Patch(min(first_row + row + i * kRowsPerPass, params.batch * Output::kPixels - 1),
                first_channel);
    }
  }

  static bool InDepth(int k) { return kDepth % kStepDepth == 0 || k < kDepth; }

  void CopyPatches(int step) const {
    char* stage = ring + step % kStages * kStageBytes;
    const int k = step * kStepDepth + chunk * kChunkDepth;
#pragma unroll
    for (int i = 0; i < kTileRows / kRowsPerPass; ++i) {
      const bool valid = InDepth(k) && patches[i].Inside(k);
      Copy(stage + Swizzled(row + i * kRowsPerPass, chunk),
           valid ? static_cast<const void*>(patches[i].Address(params, k)) : params.input, valid,
           PaddingWord(params));
    }
  }

  void CopyWeights(int step) const {
    char* stage = ring + step % kStages * kStageBytes + kTileRows * kTileDepth;
    const int k = step * kStepDepth + chunk * kChunkDepth;
#pragma unroll
    for (int i = 0; i < kTileChannels / kRowsPerPass; ++i) {
      const int column = row + i * kRowsPerPass;
      const int channel =
          min(first_channel + ChannelOfColumn<kVector>(column), Output::kPaddedChannels - 1);
      Copy(stage + Swizzled(column, chunk), WeightsOf(params, channel) + (InDepth(k) ? k : 0),
           InDepth(k), 0);
    }
  }
};

inline void MultiplyStage(Sum (&sums)[kRowBlocks][kColumnBlocks][4], const char* stage,
                          int warp_row, int warp_column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    unsigned a[kRowBlocks][4];
#pragma unroll
    for (int m = 0; m < kRowBlocks; ++m) {
      LoadMatrices(a[m], stage + Swizzled(warp_row + 16 * m + lane % 16, chunk + lane / 16));
    }
#pragma unroll
    for (int n = 0; n < kColumnBlocks; n += 2) {
      unsigned b[4];
      const int column = warp_column + 8 * n + lane / 16 * 8 + lane % 8;
      LoadMatrices(b, stage + kTileRows * kTileDepth + Swizzled(column, chunk + lane / 8 % 2));
#pragma unroll
      for (int m = 0; m < kRowBlocks; ++m) {
        Mma(sums[m][n], a[m], b[0], b[1]);
        Mma(sums[m][n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// Left to itself, the compiler spills the largest tile to fit three blocks.
extern "C" __global__ void __launch_bounds__(kThreads, kRowBlocks* kColumnBlocks > 16 ? 2 : 0)
    KERNEL_NAME(const __grid_constant__ KernelParams params) {
  extern __shared__ __align__(128) char ring[];
  ReleaseNextKernel();
  constexpr int kChannelTiles = CeilDiv(Output::kPaddedChannels, kTileChannels);
  const int tile = params.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int first_row = tile / kChannelTiles * kTileRows;
  const int first_channel = tile % kChannelTiles * kTileChannels;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, rows = params.batch * Output::kPixels;
  const int warp_row = warp / knob::channel_warps * kRowBlocks * 16;
  const int warp_column = warp % knob::channel_warps * kColumnBlocks * 8;
  const int row = first_row + warp_row + lane / 4;
  const int channel = first_channel + warp_column + lane % 4 * kVector;
  const int safe_channel = min(channel, Output::kPaddedChannels - kVector);

  const Loader loader(params, ring, first_row, first_channel);
#pragma unroll
  for (int step = 0; step < Min(kStages - 1, kSteps); ++step) loader.CopyWeights(step);
  // Small tiles have the registers to hide the wait for the epilogue's constants.
  constexpr bool kEarlyConstants = kRowBlocks * kColumnBlocks <= 8;
  Finisher<kVector> finisher;
  if (kEarlyConstants) finisher = {params, safe_channel};
  ShareTables<Epilogue<4>>(params);
  AwaitPreviousKernel();
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < kSteps) loader.CopyPatches(step);
    CommitCopies();
  }
  Finisher<kVector>::Operands operands[2 * kRowBlocks];
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    operands[i].Load(params, min(row + 8 * i, rows - 1), safe_channel);
  }

  Sum sums[kRowBlocks][kColumnBlocks][4] = {};
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    AwaitOldestStage();
    if (step + kStages - 1 < kSteps) {
      loader.CopyWeights(step + kStages - 1);
      loader.CopyPatches(step + kStages - 1);
    }
    CommitCopies();
    MultiplyStage(sums, ring + step % kStages * kStageBytes, warp_row, warp_column);
  }

  if (!kEarlyConstants) finisher = {params, safe_channel};
#pragma unroll
  for (int i = 0; i < 2 * kRowBlocks; ++i) {
    Sum own[kVector];
#pragma unroll
    for (int c = 0; c < kVector; ++c) own[c] = sums[i / 2][c / 2][i % 2 * 2 + c % 2];
    if (row + 8 * i < rows && channel == safe_channel) {
      finisher.Store(own, params, operands[i], row + 8 * i, channel);
    }
  }
}

}  // namespace ci8
