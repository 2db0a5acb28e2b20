// How conv_stack.cu runs one layer. Both the host compiler and NVRTC read this file.
#pragma once

namespace ci8 {

// Each layer has a barrier for its weights and one for its input.
constexpr int kStackBarrierBytes = 128;

// All are ints, and places are bytes into shared memory.
struct StackLayer {
  int depthwise, corrects;
  int slice;  // the channels that one block makes

  // A warp multiplies this many blocks of 16 rows by slabs of 16 channels, over a part of the
  // depth. A step is 32 bytes: of one tap, or if depthwise of two.
  int row_blocks, slabs, parts, steps;

  // The input is fetched, or else it is an earlier layer's result, slice after slice.
  int fetched_rows, source_channels, source_at;
  int places_at;  // for a window: where each row's starts, and which of its taps are inside

  int skip_step, fetches_skip, skip_at;  // the step is -1 if there is no skip

  int shares_result, stores_result, result_at;
  int weights_from, weight_bytes, weights_at, constants_at;
};

}  // namespace ci8
