#include "cudnn/backend.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "cuda/nvrtc.h"
#include "support/error.h"
#include "support/kept_locale.h"

// clang-format off
#define CI8_CUDNN_ENTRIES(X)                                                             \
  X(cudnnGetVersion) X(cudnnGetErrorString) X(cudnnGetLastErrorString) X(cudnnCreate)    \
  X(cudnnSetStream) X(cudnnBackendCreateDescriptor) X(cudnnBackendDestroyDescriptor)     \
  X(cudnnBackendSetAttribute) X(cudnnBackendGetAttribute) X(cudnnBackendFinalize)        \
  X(cudnnBackendExecute) X(cudnnGetCudartVersion)
// clang-format on

#define CI8_CUDNN(function, ...) Check(Cudnn().function(__VA_ARGS__), #function)

namespace ci8::cudnn {
namespace {

constexpr size_t kOldestVersion = 91400;

struct CudnnApi {
  CI8_CUDNN_ENTRIES(CI8_DECLARE_ENTRY)
};

const SharedLibrary& Library() {
  static const auto* library = [] {
    auto opened = SharedLibrary::Open("libcudnn.so.9");
    if (!opened) {
      throw std::runtime_error(Concat("cuDNN 9 was not found: pip install 'tvm-cudnn-int8[cu",
                                      cuda::DriverVersion() / 1000 == 12 ? 12 : 13,
                                      "]', or put it on LD_LIBRARY_PATH"));
    }
    opened->LoadSiblings("libcudnn_graph");
    return new SharedLibrary(*opened);
  }();
  return *library;
}

const CudnnApi& Cudnn() {
  static const CudnnApi loaded = [] {
    const SharedLibrary& library = Library();
    CudnnApi api;
    CI8_CUDNN_ENTRIES(CI8_BIND_ENTRY)
    if (api.cudnnGetVersion() < kOldestVersion) {
      throw std::runtime_error(Concat(library.path(), " is cuDNN 9.",
                                      api.cudnnGetVersion() / 100 % 100,
                                      ", and 9.14 or later is needed"));
    }
    const int major = api.cudnnGetCudartVersion() / 1000, driver = cuda::DriverVersion();
    if (driver && major > driver / 1000) {
      throw std::runtime_error(Concat(library.path(), " is for CUDA ", major,
                                      ", and the driver supports ", cuda::VersionName(driver)));
    }
    return api;
  }();
  return loaded;
}

// cuDNN opens these by bare name when it first needs them. That could find the parts of another
// installation, and misses CUDA's wheels.
void LoadEngines() {
  const int major = Cudnn().cudnnGetCudartVersion() / 1000;
  cuda::PreloadNvrtc(major);
  SharedLibrary::Open(Concat("libcublasLt.so.", major));
  for (const char* part : {"libcudnn_ops", "libcudnn_engines_", "libcudnn_heuristic"}) {
    Library().LoadSiblings(part);
  }
}

void Check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[512] = "";
  Cudnn().cudnnGetLastErrorString(detail, sizeof detail);
  const std::string message = Concat(call, ": ", Cudnn().cudnnGetErrorString(status), " ", detail);
  // Where a CUDA call inside cuDNN finds no memory, only the detail says so.
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ||
      std::strstr(detail, "out of memory") || std::strstr(detail, "CUDA_ERROR_OUT_OF_MEMORY") ||
      std::strstr(detail, "cudaErrorMemoryAllocation")) {
    cuda::Check(CUDA_ERROR_OUT_OF_MEMORY, call);
  }
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) throw Unsupported(message);
  throw std::runtime_error(message);
}

std::mutex pool_mutex;
std::vector<cudnnHandle_t>& IdleHandles(int ordinal) {
  static auto* pools = new std::map<int, std::vector<cudnnHandle_t>>;
  return (*pools)[ordinal];
}

}  // namespace

int64_t Version() { return Cudnn().cudnnGetVersion(); }

Handle::Handle(const cuda::Device& device) : ordinal_(device.ordinal()) {
  {
    std::lock_guard lock(pool_mutex);
    if (auto& idle = IdleHandles(ordinal_); !idle.empty()) {
      handle_ = idle.back();
      idle.pop_back();
      return;
    }
  }
  // cuDNN wants its first handle made before other threads make theirs.
  static std::mutex first_mutex;
  static bool made_first = false;
  std::unique_lock first(first_mutex);
  made_first ? first.unlock() : LoadEngines();
  CI8_CUDNN(cudnnCreate, &handle_);
  if (first) made_first = true;
}

Handle::~Handle() {
  std::lock_guard lock(pool_mutex);
  IdleHandles(ordinal_).push_back(handle_);
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t raw;
  CI8_CUDNN(cudnnBackendCreateDescriptor, type, &raw);
  raw_.reset(raw, Cudnn().cudnnBackendDestroyDescriptor);
}

Descriptor& Descriptor::SetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                 const void* values, int64_t count) {
  CI8_CUDNN(cudnnBackendSetAttribute, raw_.get(), name, type, count, values);
  return *this;
}

Descriptor& Descriptor::SetIntegers(cudnnBackendAttributeName_t name,
                                    const std::vector<int64_t>& values) {
  return SetArray(name, CUDNN_TYPE_INT64, values.data(), values.size());
}

Descriptor& Descriptor::SetChildren(cudnnBackendAttributeName_t name,
                                    const std::vector<Descriptor>& values) {
  std::vector<void*> raws;
  for (const Descriptor& value : values) raws.push_back(value.raw_.get());
  children_.insert(children_.end(), values.begin(), values.end());
  return SetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, raws.data(), raws.size());
}

Descriptor& Descriptor::Finalize() {
  const KeptLocale locale;  // some engines compile with NVRTC
  CI8_CUDNN(cudnnBackendFinalize, raw_.get());
  return *this;
}

int64_t Descriptor::GetArray(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                             void* values, int64_t capacity) const {
  int64_t count = 0;
  CI8_CUDNN(cudnnBackendGetAttribute, raw_.get(), name, type, capacity, &count, values);
  return count;
}

std::string Descriptor::GetText(cudnnBackendAttributeName_t name) const {
  std::string text(GetArray(name, CUDNN_TYPE_CHAR, nullptr, 0), '\0');
  GetArray(name, CUDNN_TYPE_CHAR, text.data(), text.size());
  return text;
}

std::vector<Descriptor> Descriptor::GetChildren(cudnnBackendAttributeName_t name,
                                                cudnnBackendDescriptorType_t type,
                                                int64_t most) const {
  std::vector<Descriptor> values;
  std::vector<void*> raws;
  for (int64_t i = 0; i < most; ++i) raws.push_back(values.emplace_back(type).raw_.get());
  const int64_t count = GetArray(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, raws.data(), most);
  values.erase(values.begin() + std::min(count, most), values.end());
  return values;
}

void Descriptor::Execute(const Handle& handle, const Descriptor& arguments, CUstream stream) const {
  CI8_CUDNN(cudnnSetStream, handle.get(), stream);
  const cudnnStatus_t status =
      Cudnn().cudnnBackendExecute(handle.get(), raw_.get(), arguments.raw_.get());
  // The handle goes back to the pool, and may outlive the stream.
  Cudnn().cudnnSetStream(handle.get(), nullptr);
  Check(status, "cudnnBackendExecute");
}

}  // namespace ci8::cudnn
