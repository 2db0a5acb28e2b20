// The part that tactics for the kernels of staging.cuh have in common. Each runs one convolution,
// and with it a pointwise layer that feeds only that.
#pragma once

#include "tactics/common/kernel_tactic.h"

namespace ci8 {

// With the knobs, and what conv.cuh needs for a convolution amid a task's other layers. The steps
// before it are Prologue, which reads Source, and all the later ones are Epilogue.
KernelSpec SpecifyStaged(const char* file, const Task& task, const Knobs& knobs);

// A depthwise convolution of bytes that conv_depthwise_mma.cu can run, and does faster than dp4a.
bool IsLargeByteDepthwise(const Region& region, const Layer& conv);

class StagedTactic : public KernelTactic {
 public:
  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const final;

 protected:
  virtual bool UsesMma() const { return true; }
  virtual bool Suits(const Region& region, const Layer& conv, bool has_prologue) const = 0;

  // Leaves room for the tables of the steps.
  static bool Fits(int64_t shared_bytes, const cuda::Gpu& gpu);

  // The bytes of one element of the convolution's input.
  static int ElementBytes(const Task& task);

  // The input pixels that a tile of outputs sees.
  static int64_t PatchPixels(const Task& task, int rows, int columns);

  // How many such tiles cover the batch.
  static int64_t ImageTiles(const Task& task, int rows, int columns);
};

}  // namespace ci8
