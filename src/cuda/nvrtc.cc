#include "cuda/nvrtc.h"

#include <cuda.h>
#include <nvrtc.h>

#include <memory>

#include "support/error.h"
#include "support/shared_library.h"

// clang-format off
#define CI8_NVRTC_ENTRIES(X)                                                          \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) \
  X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog)              \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN)
// clang-format on

namespace ci8::cuda {
namespace {

struct NvrtcApi {
  CI8_NVRTC_ENTRIES(CI8_DECLARE_ENTRY)
};

NvrtcApi Load() {
  const std::string name = Concat("libnvrtc.so.", CUDA_VERSION / 1000);
  const auto opened = SharedLibrary::Open(name);
  if (!opened) {
    throw std::runtime_error(Concat(name, " was not found: pip install nvidia-cuda-nvrtc, or put ",
                                    "CUDA's libraries on LD_LIBRARY_PATH"));
  }
  const SharedLibrary& library = *opened;
  // The wheel's NVRTC does not look beside itself for this.
  library.LoadSiblings("libnvrtc-builtins.so");
  NvrtcApi api;
  CI8_NVRTC_ENTRIES(CI8_BIND_ENTRY)
  return api;
}

const NvrtcApi& Nvrtc() {
  static const NvrtcApi api = Load();
  return api;
}

void Check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) throw std::runtime_error(Nvrtc().nvrtcGetErrorString(result));
}

std::string LogOf(nvrtcProgram program) {
  size_t size;
  Check(Nvrtc().nvrtcGetProgramLogSize(program, &size));
  std::string log(size, '\0');
  Check(Nvrtc().nvrtcGetProgramLog(program, log.data()));
  return log.c_str();
}

}  // namespace

std::string NvrtcVersion() {
  int major, minor;
  Check(Nvrtc().nvrtcVersion(&major, &minor));
  return Concat(major, ".", minor);
}

std::vector<std::string> NvrtcOptions(int architecture) {
  // wgmma exists only in Hopper's architecture-specific target.
  const std::string target = Concat("-arch=sm_", architecture, architecture == 90 ? "a" : "");
  std::vector<std::string> options{target, "-std=c++17", "-default-device", "-minimal", "-w"};
#if CUDA_VERSION >= 12090
  options.push_back("-no-cache");  // the caller has its own
#endif
  return options;
}

std::string CompileCubin(const std::string& source, const std::vector<SourceFile>& includes,
                         int architecture) {
  std::vector<const char*> names, texts;
  for (const SourceFile& file : includes) names.push_back(file.name), texts.push_back(file.text);
  nvrtcProgram program;
  Check(Nvrtc().nvrtcCreateProgram(&program, source.c_str(), "layer.cu", names.size(), texts.data(),
                                   names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(NvrtcApi::nvrtcDestroyProgram)> owner(
      &program, Nvrtc().nvrtcDestroyProgram);

  const std::vector<std::string> given = NvrtcOptions(architecture);
  std::vector<const char*> options;
  for (const std::string& option : given) options.push_back(option.c_str());
  if (Nvrtc().nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
    throw std::runtime_error("NVRTC could not compile a kernel: " + LogOf(program));
  }
  size_t size;
  Check(Nvrtc().nvrtcGetCUBINSize(program, &size));
  std::string cubin(size, '\0');
  Check(Nvrtc().nvrtcGetCUBIN(program, cubin.data()));
  return cubin;
}

}  // namespace ci8::cuda
