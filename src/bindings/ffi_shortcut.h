// A model that is one region and nothing else needs no VM, which takes most of a call's host time.
// One call through the VM shows whether it is, and how the region's tensors match the model's.
#pragma once

#include <tvm/ffi/function.h>

#include <memory>

#include "cuda/stream_memory.h"

namespace ci8 {

// Wraps a region's function, so that a trace sees its calls.
tvm::ffi::Function Traceable(tvm::ffi::Function region);

// trace(found, main, inputs...) returns main(inputs...). If all that this did was to run one region
// on them, it first calls found(shortcut). The model must have no kernels of TVM's.
//
// shortcut(stream, inputs...) returns new results, and shortcut(stream, inputs..., outputs...)
// returns true. Both return nothing, having done nothing, unless the tensors are dense, lie apart,
// and have the traced call's shapes, types and device.
tvm::ffi::Function TraceFunction(const std::shared_ptr<cuda::StreamMemory>& memory);

}  // namespace ci8
