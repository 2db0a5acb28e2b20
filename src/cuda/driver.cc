#include "cuda/driver.h"

#include <algorithm>

#include "support/error.h"

namespace ci8::cuda {
namespace {

constexpr char kWayOut[] = ". To run on the CPU instead, ask for device=\"cpu\" (--device cpu)";

std::string Describe(const DriverApi& api, CUresult result) {
  const char* text = nullptr;
  api.cuGetErrorString(result, &text);
  return text ? text : Concat("error ", result);
}

DriverApi Load() {
  const auto opened = SharedLibrary::Open("libcuda.so.1");
  if (!opened) throw std::runtime_error(Concat("no NVIDIA driver is installed", kWayOut));
  const SharedLibrary& library = *opened;
  DriverApi api;
  int version = 0;
  CI8_BIND_ENTRY(cuDriverGetVersion)
  api.cuDriverGetVersion(&version);
  if (version / 1000 < CUDA_VERSION / 1000) {
    throw std::runtime_error(Concat("the NVIDIA driver supports CUDA ", version / 1000, ".",
                                    version % 1000 / 10, ", and CUDA ", CUDA_VERSION / 1000,
                                    " is needed: upgrade the driver"));
  }
  CI8_DRIVER_ENTRIES(CI8_BIND_ENTRY)
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    throw std::runtime_error(Concat("no GPU is usable: ", Describe(api, result), kWayOut));
  }
  return api;
}

}  // namespace

const DriverApi& Driver() {
  static const DriverApi api = Load();
  return api;
}

void Check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    throw OutOfMemory("the GPU is out of memory: use a smaller batch");
  }
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) {
    throw UsageError(
        "the default stream cannot be used while a blocking stream is being captured: run the "
        "model on a stream of its own");
  }
  throw std::runtime_error(Concat(call, " failed: ", Describe(Driver(), result)));
}

Buffer Allocate(int64_t bytes) {
  CUdeviceptr address;
  CI8_CUDA(cuMemAlloc, &address, std::max<int64_t>(bytes, 1));
  return Buffer(address);
}

Buffer Upload(const void* data, int64_t bytes, int64_t spare) {
  Buffer buffer = Allocate(bytes + spare);
  const Stream stream = CreateStream();
  if (bytes) CI8_CUDA(cuMemcpyHtoDAsync, buffer.get(), data, bytes, stream.get());
  if (spare) CI8_CUDA(cuMemsetD8Async, buffer.get() + bytes, 0, spare, stream.get());
  CI8_CUDA(cuStreamSynchronize, stream.get());
  return buffer;
}

Stream CreateStream() {
  CUstream stream;
  CI8_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return Stream(stream);
}

Event CreateEvent(unsigned flags) {
  CUevent event;
  CI8_CUDA(cuEventCreate, &event, flags);
  return Event(event);
}

}  // namespace ci8::cuda
