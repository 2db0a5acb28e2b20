// The CUDA driver, opened on first use, and owners for what it hands out.
#pragma once

#include <cuda.h>

#include <utility>

#include "support/shared_library.h"

// clang-format off
#define CI8_DRIVER_ENTRIES(X)                                                                     \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGetCount)                         \
  X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain)           \
  X(cuCtxGetCurrent) X(cuCtxPushCurrent) X(cuCtxPopCurrent)                                       \
  X(cuMemAlloc) X(cuMemFree) X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemsetD8Async)         \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent)                \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuStreamIsCapturing)                            \
  X(cuMemcpyAsync) X(cuStreamGetId) X(cuUserObjectCreate) X(cuGraphRetainUserObject)              \
  X(cuThreadExchangeStreamCaptureMode)                                                            \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventSynchronize)                       \
  X(cuGraphDestroy) X(cuGraphInstantiate) X(cuGraphLaunch) X(cuGraphExecDestroy)                  \
  X(cuGraphExecKernelNodeSetParams)                                                               \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute)              \
  X(cuFuncGetAttribute) X(cuOccupancyMaxActiveBlocksPerMultiprocessor) X(cuLaunchKernelEx)        \
  X(cuGraphCreate) X(cuGraphAddKernelNode)                                                        \
  X(cuEventQuery) X(cuMemHostAlloc) X(cuMemFreeHost)                                              \
  X(cuTensorMapEncodeTiled) X(cuTensorMapEncodeIm2col)
// clang-format on

// Calls the driver and throws unless it succeeds.
#define CI8_CUDA(function, ...) \
  ::ci8::cuda::Check(::ci8::cuda::Driver().function(__VA_ARGS__), #function)

struct CUgraphEdgeData_st;

namespace ci8::cuda {

// The list above must hold only what the driver of CUDA 12.0 has, under the same symbol.
struct DriverApi {
  CI8_DRIVER_ENTRIES(CI8_DECLARE_ENTRY)
  // These two have changed since. Each has CUDA 13's form, whatever the headers and the driver.
  CUresult (*cuStreamGetCaptureInfo)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                     const CUgraphNode**, const CUgraphEdgeData_st**, size_t*);
  CUresult (*cuEventElapsedTime)(float*, CUevent, CUevent);
  // Only if GraphsHaveEdgeData.
  CUresult (*cuGraphAddDependencies)(CUgraph, const CUgraphNode*, const CUgraphNode*,
                                     const CUgraphEdgeData_st*, size_t);
};

// The newest CUDA that the driver runs, as in 12020 for 12.2, or 0 if there is no driver.
int DriverVersion();

// As in "12.2".
std::string VersionName(int version);

// Whether CUDA graphs can hold a kernel that starts before the one ahead of it ends.
inline bool GraphsHaveEdgeData() { return DriverVersion() >= 12030; }

// Throws, with the way out, if there is no usable driver.
const DriverApi& Driver();

void Check(CUresult result, const char* call);

// Frees its handle in the context that made it, whichever thread lets go of it.
template <class T, auto kDestroy>
class Owner {
 public:
  Owner() = default;
  explicit Owner(T handle) : handle_(handle) { Driver().cuCtxGetCurrent(&context_); }
  Owner(Owner&& other) noexcept { *this = std::move(other); }
  Owner& operator=(Owner&& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(context_, other.context_);
    return *this;
  }
  ~Owner() {
    // At exit the driver may be gone already.
    if (!handle_ || Driver().cuCtxPushCurrent(context_) != CUDA_SUCCESS) return;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    Driver().cuThreadExchangeStreamCaptureMode(&mode);
    (Driver().*kDestroy)(handle_);
    Driver().cuThreadExchangeStreamCaptureMode(&mode);
    Driver().cuCtxPopCurrent(&context_);
  }

  T get() const { return handle_; }

 private:
  T handle_{};
  CUcontext context_ = nullptr;
};

using Buffer = Owner<CUdeviceptr, &DriverApi::cuMemFree>;
using Stream = Owner<CUstream, &DriverApi::cuStreamDestroy>;
using Event = Owner<CUevent, &DriverApi::cuEventDestroy>;
using Graph = Owner<CUgraph, &DriverApi::cuGraphDestroy>;
using GraphExec = Owner<CUgraphExec, &DriverApi::cuGraphExecDestroy>;
using Module = Owner<CUmodule, &DriverApi::cuModuleUnload>;

Buffer Allocate(int64_t bytes);
// Returns once the bytes are on the device. `spare` more are allocated after them.
Buffer Upload(const void* data, int64_t bytes, int64_t spare = 0);
Stream CreateStream();
Event CreateEvent(unsigned flags);
bool IsCapturing(CUstream stream);

inline void* Pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace ci8::cuda
