// The arguments of every kernel. Both the host compiler and NVRTC read this file.
#pragma once

namespace ci8 {

// Enough for the epilogues of all the layers that one kernel may run.
constexpr int kMaxKernelSteps = 24;

constexpr int kMaxTableBytes = 256;
constexpr int kMaxRegisters = 6;

// What the steps of epilogue.cuh read; each says how.
struct StepParams {
  const void* first_array;
  const void* second_array;
  float first, second;  // an integer step's hold the bits of integers
};

// What view.cuh reads. The last is that of a layer's result.
constexpr int kMaxKernelViews = 9;

struct ViewParams {
  const void* data;
  const int* tables;
  float zero_point, scale;
};

// What a kernel that runs several layers needs of each.
constexpr int kMaxKernelLayers = 4;

struct LayerParams {
  const void* input;
  void* output;
  const signed char* weights;  // as they are saved
  const int* corrections;
  unsigned fill;  // the input's zero point, repeated to four bytes
};

// conv_chain.cu keeps what follows its barrier in shared memory on a line of the banks.
constexpr int kChainBarrierBytes = 128;

// What sizes.cuh reads.
constexpr int kMaxKernelSizes = 64;

// Some constants that the next kernel will read, in whole chunks of 16 bytes.
struct Upcoming {
  const char* data;
  int chunks;
};

struct KernelParams {
  const void* input;
  void* output;
  void* workspace;
  const signed char* weights;
  const int* corrections;
  // A gather's or an interpolation's, for rows and then columns.
  const int* indices[2];
  const float* fractions[2];
  int batch;
  int zero_point;
  unsigned fill;  // what lies outside the input, repeated to four bytes
  float scale;    // as in Layer
  // Work from the last pixel to the first, to start on what the layer before left in L2.
  int backwards;
  float epsilon;                          // a norm's
  StepParams steps[kMaxKernelSteps + 1];  // the last is for ZeroPadding, which reads nothing
  ViewParams views[kMaxKernelViews];
  Upcoming upcoming[2];
  LayerParams layers[kMaxKernelLayers];
  // These stay last, so that a launch copies none to a kernel whose sizes are all constants.
#if !defined(__CUDACC_RTC__) || defined(HAS_OPEN_SIZES)
  int sizes[kMaxKernelSizes];
#endif
};

struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// conv_wgmma.cu copies and finishes a tile's channels in slabs, of which a thread has a quarter.
// That is one store of 16 bytes: two would each write half of a sector, at half the rate.
constexpr int SlabChannels(int tile_channels, int element_bytes) {
  return tile_channels < 64 / element_bytes ? tile_channels : 64 / element_bytes;
}

// Rows of bytes in shared memory are an odd number of 16-byte chunks apart, so that ldmatrix meets
// no bank conflict.
constexpr int OddPitch(int channels) { return (channels / 16 | 1) * 16; }

// A second argument, for kernels that copy through the tensor memory accelerator.
struct TensorMaps {
  TensorMap input, weights, operand;
};

}  // namespace ci8
