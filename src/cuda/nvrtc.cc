#include "cuda/nvrtc.h"

#include <nvrtc.h>
#include <signal.h>
#include <sys/resource.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <mutex>

#include "support/error.h"
#include "support/kept_locale.h"
#include "support/library_copy.h"

// clang-format off
#define CI8_NVRTC_ENTRIES(X)                                                          \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) \
  X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog)              \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX)
// clang-format on

namespace ci8::cuda {
namespace {

struct Nvrtc {
  CI8_NVRTC_ENTRIES(CI8_DECLARE_ENTRY)
  int version;  // 12080 for 12.8
  std::string path;

  void Check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) throw std::runtime_error(nvrtcGetErrorString(result));
  }
};

const Nvrtc* Bind(const std::optional<SharedLibrary>& opened) {
  if (!opened) return nullptr;
  const SharedLibrary& library = *opened;
  Nvrtc api;
  CI8_NVRTC_ENTRIES(CI8_BIND_ENTRY)
  int major, minor;
  api.Check(api.nvrtcVersion(&major, &minor));
  api.version = 1000 * major + 10 * minor;
  api.path = library.path();
  return new Nvrtc(api);
}

// A miss is not remembered: more folders may be added later.
const Nvrtc* OfMajor(int major) {
  static std::mutex mutex;
  static const Nvrtc* loaded[2];
  std::lock_guard lock(mutex);
  const Nvrtc*& slot = loaded[major - 12];
  if (slot) return slot;
  const auto opened = SharedLibrary::Open(Concat("libnvrtc.so.", major));
  // The wheel's NVRTC does not look beside itself for this.
  if (opened) opened->LoadSiblings("libnvrtc-builtins.so");
  return slot = Bind(opened);
}

// The versions that can serve: from `oldest` to the last of `newest_major`.
struct Range {
  int oldest = 12000, newest_major = 13;

  explicit Range(int architecture) {
    if (DriverVersion()) newest_major = std::clamp(DriverVersion() / 1000, 12, newest_major);
    if (!architecture) return;
    const Card& card = CardOf(architecture);
    oldest = card.oldest_nvrtc;
    if (card.newest_cuda) newest_major = std::min(newest_major, card.newest_cuda);
  }

  const Nvrtc* Find() const {
    for (int major = newest_major; major >= 12; --major) {
      const Nvrtc* nvrtc = OfMajor(major);
      if (nvrtc && nvrtc->version >= oldest) return nvrtc;
    }
    return nullptr;
  }
};

const Nvrtc& NvrtcFor(int architecture) {
  const Range range(architecture);
  if (const Nvrtc* nvrtc = range.Find()) return *nvrtc;
  if (const Nvrtc* old = OfMajor(12)) {
    throw std::runtime_error(Concat("sm_", architecture, " needs NVRTC ", VersionName(range.oldest),
                                    " or later, and ", old->path, " is ", VersionName(old->version),
                                    ": pip install --upgrade nvidia-cuda-nvrtc-cu12"));
  }
  std::string why;
  if (range.newest_major == 12) {
    why = architecture && CardOf(architecture).newest_cuda
              ? Concat("CUDA 13 dropped sm_", architecture, ", and ")
              : Concat("the driver supports CUDA ", VersionName(DriverVersion()), ", and ");
  }
  throw std::runtime_error(
      Concat(why, "no NVRTC from ", VersionName(range.oldest), " to ", range.newest_major,
             ".x was found: pip install 'tvm-cudnn-int8[cu", range.newest_major,
             "]', or put CUDA's libraries on LD_LIBRARY_PATH"));
}

// Up to 13.0, NVRTC takes these signals over while it first compiles. Two copies that did so at
// once would restore each other's handlers, and the next SIGTERM or Ctrl-C would crash the process.
void CompileForTheFirstTime(const Nvrtc& nvrtc, const std::vector<const char*>& options) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  std::map<int, struct sigaction> actions{{SIGINT, {}}, {SIGTERM, {}}, {SIGXFSZ, {}}};
  for (auto& [number, action] : actions) sigaction(number, nullptr, &action);
  nvrtcProgram empty;
  nvrtc.Check(nvrtc.nvrtcCreateProgram(&empty, "", "empty.cu", 0, nullptr, nullptr));
  nvrtc.nvrtcCompileProgram(empty, options.size(), options.data());
  nvrtc.nvrtcDestroyProgram(&empty);
  for (const auto& [number, action] : actions) sigaction(number, &action, nullptr);
}

// NVRTC holds one lock while it parses, which is a fifth of its time, so one copy of it keeps only
// a few threads busy. Further threads get further copies.
std::shared_ptr<const Nvrtc> LeastBusyCopy(const Nvrtc& original,
                                           const std::vector<const char*>& options) {
  constexpr int kThreadsForCopy = 4;
  constexpr size_t kMostCopies = 4;
  struct Copy {
    int users = 0;
    std::once_flag loading;
    const Nvrtc* nvrtc = nullptr;
  };
  static std::mutex mutex;
  static auto* all = new std::map<const Nvrtc*, std::deque<Copy>>;
  // Each copy lifts the limit on the stack as it parses, and may put back what another had set.
  static int all_users = 0;
  static rlimit stack;
  std::unique_lock lock(mutex);
  if (all_users++ == 0) getrlimit(RLIMIT_STACK, &stack);
  std::deque<Copy>& copies = (*all)[&original];
  auto least = std::min_element(copies.begin(), copies.end(),
                                [](const Copy& a, const Copy& b) { return a.users < b.users; });
  const bool adds =
      copies.empty() || (least->users >= kThreadsForCopy && copies.size() < kMostCopies);
  Copy& copy = adds ? copies.emplace_back() : *least;
  const bool is_first = &copy == &copies.front();
  ++copy.users;
  lock.unlock();
  std::call_once(copy.loading, [&] {
    if (!is_first) copy.nvrtc = Bind(LoadAnotherCopy(original.path));
    // The file may have been upgraded since the original was loaded.
    if (!copy.nvrtc || copy.nvrtc->version != original.version) copy.nvrtc = &original;
    CompileForTheFirstTime(*copy.nvrtc, options);
  });
  return {copy.nvrtc, [&copy](const Nvrtc*) {
            std::lock_guard lock(mutex);
            --copy.users;
            if (--all_users == 0) setrlimit(RLIMIT_STACK, &stack);
          }};
}

struct Compiled {
  std::string code, log;
};

Compiled Compile(const std::string& source, const std::vector<SourceFile>& includes, Target target,
                 const std::vector<std::string>& given) {
  std::vector<const char*> names, texts, options;
  for (const SourceFile& file : includes) names.push_back(file.name), texts.push_back(file.text);
  for (const std::string& option : given) options.push_back(option.c_str());
  const KeptLocale locale;
  const auto copy = LeastBusyCopy(NvrtcFor(target.architecture), options);
  const Nvrtc& nvrtc = *copy;
  nvrtcProgram program;
  nvrtc.Check(nvrtc.nvrtcCreateProgram(&program, source.c_str(), "layer.cu", names.size(),
                                       texts.data(), names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(Nvrtc::nvrtcDestroyProgram)> owner(
      &program, nvrtc.nvrtcDestroyProgram);
  auto read = [&](auto get_size, auto get) {
    size_t size;
    nvrtc.Check(get_size(program, &size));
    std::string bytes(size, '\0');
    nvrtc.Check(get(program, bytes.data()));
    return bytes;
  };

  const nvrtcResult result = nvrtc.nvrtcCompileProgram(program, options.size(), options.data());
  const std::string log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).c_str();
  if (result != NVRTC_SUCCESS) throw std::runtime_error("NVRTC could not compile a kernel: " + log);
  return {target.ptx ? read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
                     : read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
          log};
}

// The largest number that stands before `unit` in the log of ptxas.
int MostOf(const std::string& log, const char* unit) {
  int most = 0;
  for (size_t at = log.find(unit); at != log.npos; at = log.find(unit, at + 1)) {
    most = std::max(most, std::atoi(&log[log.rfind(' ', at - 1)]));
  }
  return most;
}

}  // namespace

Target TargetOf(const Gpu& gpu) {
  const Nvrtc* older = gpu.stands_in() ? Range(gpu.feature_level).Find() : nullptr;
  if (older && older->version <= DriverVersion()) return {gpu.feature_level, true};
  return gpu.architecture;
}

std::string NvrtcVersion(int architecture) { return VersionName(NvrtcFor(architecture).version); }

std::string NvrtcPath(int architecture) { return NvrtcFor(architecture).path; }

void PreloadNvrtc(int major) {
  if (major == 12 || major == 13) OfMajor(major);
}

std::vector<std::string> NvrtcOptions(Target target) {
  const int version = NvrtcFor(target.architecture).version;
  // wgmma exists only in Hopper's architecture-specific target.
  std::vector<std::string> options{
      target.ptx ? Concat("-arch=compute_", target.architecture)
                 : Concat("-arch=sm_", target.architecture, target.architecture == 90 ? "a" : ""),
      "-std=c++17", "-default-device"};
  if (version >= 12040) options.push_back("-minimal");
  options.push_back("-w");
  if (version >= 12090) options.push_back("-no-cache");  // the caller has its own
  return options;
}

std::string CompileCubin(const std::string& source, const std::vector<SourceFile>& includes,
                         Target target) {
  return Compile(source, includes, target, NvrtcOptions(target)).code;
}

Resources CompileForResources(const std::string& source, const std::vector<SourceFile>& includes,
                              int architecture) {
  std::vector<std::string> options = NvrtcOptions(architecture);
  options.push_back("--ptxas-options=-v");
  const std::string log = Compile(source, includes, architecture, options).log;
  return {MostOf(log, " registers"), MostOf(log, " bytes spill stores"),
          MostOf(log, " bytes smem")};
}

}  // namespace ci8::cuda
