// Makes Relax's VM safe on any CUDA stream, and under capture. Its own allocators hand a dropped
// tensor to the next caller whatever the stream, and its copies go to the default stream.
//
// The VM looks for a builtin among its module's imports before the global ones, so a program
// replaces those builtins for its own executable alone.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <memory>
#include <string>

#include "cuda/stream_memory.h"

namespace ci8 {

CUstream CurrentStream(int device);

// Makes a stream the current one while it lives.
class StreamInForce {
 public:
  StreamInForce(int device, CUstream stream);
  ~StreamInForce();
  StreamInForce(const StreamInForce&) = delete;
  StreamInForce& operator=(const StreamInForce&) = delete;

 private:
  int device_;
  void* outer_ = nullptr;
};

// For work on that stream.
tvm::ffi::Tensor EmptyOnGpu(const std::shared_ptr<cuda::StreamMemory>& memory,
                            tvm::ffi::ShapeView shape, DLDataType dtype, int device,
                            CUstream stream);

// A builtin of the VM, or one of the functions through which `Model` calls it.
tvm::ffi::Optional<tvm::ffi::Function> FindStreamFunction(
    const std::string& name, const std::shared_ptr<cuda::StreamMemory>& memory);

// TVM's kernels ask for scratch memory by a symbol, which a library binds as it loads. After this,
// a thread that has run a program on a GPU gets it from that program's memory.
void ServeKernelWorkspaces();

}  // namespace ci8
