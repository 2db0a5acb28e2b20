#include "engine/environment.h"

#include <nlohmann/json.hpp>
#include <set>

#include "cuda/nvrtc.h"
#include "cudnn/backend.h"
#include "support/error.h"
#include "tactics/common/tactic.h"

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
  for (const cuda::Card& card : cuda::AllCards()) {
    environment["cards"].push_back({{"architecture", card.architecture},
                                    {"example", card.example},
                                    {"shared_bytes", 1024 * card.block_kibibytes},
                                    {"has_cudnn", card.has_cudnn},
                                    {"newest_cuda", card.newest_cuda}});
  }
  for (const Tactic* tactic : AllTactics()) environment["tactics"].push_back(tactic->name());
  std::set<int> architectures;
  environment["driver"] = Attempt([&](Json& driver) {
    if (const int version = cuda::DriverVersion())
      driver = {{"version", cuda::VersionName(version)}, {"path", PathOf("libcuda.so.1")}};
    int count;
    CI8_CUDA(cuDeviceGetCount, &count);
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      environment["gpus"].push_back(Attempt([&](Json& described) {
        const cuda::Gpu gpu = cuda::DescribeGpu(ordinal);
        described = {{"name", gpu.name}, {"architecture", gpu.architecture}};
        cuda::RequireSupported(gpu);
        architectures.insert(gpu.architecture);
      }));
    }
  });
  environment["nvrtc"] = Attempt([&](Json& nvrtc) {
    for (const int architecture : architectures) cuda::NvrtcVersion(architecture);  // may throw
    const int oldest = architectures.empty() ? 0 : *architectures.begin();
    nvrtc["version"] = cuda::NvrtcVersion(oldest);
    nvrtc["path"] = cuda::NvrtcPath(oldest);
  });
  environment["cudnn"] = Attempt([](Json& cudnn) {
    const int64_t version = cudnn::Version();
    cudnn["version"] = Concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
    cudnn["path"] = PathOf("libcudnn.so.9");
  });
  return environment.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace ci8
