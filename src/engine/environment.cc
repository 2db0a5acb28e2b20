#include "engine/environment.h"

#include <nlohmann/json.hpp>

#include "cuda/nvrtc.h"
#include "cudnn/backend.h"
#include "support/error.h"

namespace ci8 {
namespace {

using Json = nlohmann::json;

template <class Describe>
Json Attempt(Describe describe) {
  Json part = Json::object();
  try {
    describe(part);
  } catch (const std::exception& error) {
    part["error"] = error.what();
  }
  return part;
}

// For a library that is loaded by now.
std::string PathOf(const std::string& name) { return SharedLibrary::Open(name).value().path(); }

}  // namespace

std::string DescribeEnvironment(const Settings& settings) {
  Json environment{{"gpus", Json::array()}, {"cache", settings.cache_folder}};
  environment["driver"] = Attempt([&](Json& driver) {
    int version, count;
    CI8_CUDA(cuDriverGetVersion, &version);
    driver = {{"version", Concat(version / 1000, ".", version % 1000 / 10)},
              {"path", PathOf("libcuda.so.1")}};
    CI8_CUDA(cuDeviceGetCount, &count);
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      environment["gpus"].push_back(Attempt([&](Json& described) {
        const cuda::Gpu gpu = cuda::DescribeGpu(ordinal);
        described = {{"name", gpu.name}, {"architecture", gpu.architecture}};
        cuda::RequireSupported(gpu);
      }));
    }
  });
  environment["nvrtc"] = Attempt([](Json& nvrtc) {
    nvrtc["version"] = cuda::NvrtcVersion();
    nvrtc["path"] = PathOf(Concat("libnvrtc.so.", CUDA_VERSION / 1000));
  });
  environment["cudnn"] = Attempt([](Json& cudnn) {
    const int64_t version = cudnn::Version();
    cudnn["version"] = Concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
    cudnn["path"] = PathOf("libcudnn.so.9");
  });
  return environment.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace ci8
