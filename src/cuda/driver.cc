#include "cuda/driver.h"

#include <algorithm>
#include <cstdlib>

#include "support/error.h"

namespace ci8::cuda {
namespace {

constexpr char kLibrary[] = "libcuda.so.1";
constexpr char kWayOut[] = ". To run on the CPU instead, ask for device=\"cpu\" (--device cpu)";

std::string Describe(const DriverApi& api, CUresult result) {
  const char* text = nullptr;
  api.cuGetErrorString(result, &text);
  return text ? text : Concat("error ", result);
}

void BindChangedEntries(DriverApi& api, const SharedLibrary& library) {
  library.Bind(api.cuEventElapsedTime,
               DriverVersion() >= 12080 ? "cuEventElapsedTime_v2" : "cuEventElapsedTime");
  if (GraphsHaveEdgeData()) {
    library.Bind(api.cuGraphAddDependencies, "cuGraphAddDependencies_v2");
    return library.Bind(api.cuStreamGetCaptureInfo, "cuStreamGetCaptureInfo_v3");
  }
  static CUresult (*without_edges)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                   const CUgraphNode**, size_t*);
  library.Bind(without_edges, "cuStreamGetCaptureInfo_v2");
  api.cuStreamGetCaptureInfo = [](auto stream, auto status, auto id, auto graph, auto nodes, auto,
                                  auto count) {
    return without_edges(stream, status, id, graph, nodes, count);
  };
}

DriverApi Load() {
  const auto opened = SharedLibrary::Open(kLibrary);
  if (!opened) throw std::runtime_error(Concat("no NVIDIA driver is installed", kWayOut));
  const SharedLibrary& library = *opened;
  if (DriverVersion() < 12000) {
    throw std::runtime_error(Concat("the NVIDIA driver supports CUDA ",
                                    VersionName(DriverVersion()),
                                    ", and 12.0 or later is needed: upgrade the driver"));
  }
  DriverApi api;
  CI8_DRIVER_ENTRIES(CI8_BIND_ENTRY)
  BindChangedEntries(api, library);
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    throw std::runtime_error(Concat("no GPU is usable: ", Describe(api, result), kWayOut));
  }
  return api;
}

}  // namespace

int DriverVersion() {
  static const int known = [] {
    int version = 0;
    if (const auto library = SharedLibrary::Open(kLibrary)) {
      decltype(::cuDriverGetVersion)* ask;
      library->Bind(ask, "cuDriverGetVersion");
      ask(&version);
    }
    // Tests use it to take the paths of an older driver.
    const char* older = std::getenv("TVM_CUDNN_INT8_TEST_DRIVER_VERSION");
    return older && *older ? std::atoi(older) : version;
  }();
  return known;
}

std::string VersionName(int version) { return Concat(version / 1000, ".", version % 1000 / 10); }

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

bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status;
  CI8_CUDA(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace ci8::cuda
