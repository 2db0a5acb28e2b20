// The runtime as a tvm-ffi module. This file is linked into every exported library, so copies
// from several releases may meet in one process.
#include <dlfcn.h>
#include <tvm/ffi/cast.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <deque>
#include <filesystem>

#include "bindings/arguments.h"
#include "bindings/kind.h"
#include "engine/dry_run.h"
#include "support/error.h"

namespace ci8 {
namespace {

namespace ffi = tvm::ffi;

template <class Body>
auto Translated(Body body) {
  try {
    return body();
  } catch (const UsageError& error) {
    throw ffi::Error("ValueError", error.what(), "");
  } catch (const OutOfMemory& error) {
    throw ffi::Error("MemoryError", error.what(), "");
  }
}

// With NVIDIA's wheels beside tvm-ffi's, a library runs even where our package is not installed.
void AddWheelFolders() {
  Dl_info info;
  if (!dladdr(reinterpret_cast<void*>(&TVMFFIEnvGetStream), &info)) return;
  const auto site = std::filesystem::path(info.dli_fname).parent_path() / "../..";
  AddLibraryFolders(
      {site / "nvidia/cudnn/lib", site / Concat("nvidia/cu", CUDA_VERSION / 1000, "/lib")});
}

// The options in force where the program is compiled or loaded, if the Python package is there.
Settings CurrentSettings(const Program& program) {
  const auto overrides = ffi::Function::GetGlobal("tvm_cudnn_int8.settings");
  Settings settings = Settings::Read(overrides ? (*overrides)().cast<std::string>() : "{}");
  AddWheelFolders();
  if (settings.executor.empty()) settings.executor = program.executor();
  settings.check_interrupt = [] {
    if (TVMFFIEnvCheckSignals() != 0) throw ffi::EnvErrorAlreadySet();
  };
  return settings;
}

class ProgramModule final : public ffi::ModuleObj {
 public:
  explicit ProgramModule(std::string bytes) : program_(std::move(bytes)) {
    const Settings settings = CurrentSettings(program_);
    executor_name_ = settings.executor;
    for (const Region& region : program_.regions()) executors_.emplace_back(region, settings);
  }

  const char* kind() const override { return kind_.c_str(); }
  int GetPropertyMask() const override {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }
  ffi::Bytes SaveToBytes() const override { return ffi::Bytes(program_.bytes()); }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) override {
    const auto self = ffi::GetObjectPtr<ProgramModule>(this);
    for (size_t index = 0; index < executors_.size(); ++index) {
      if (name != program_.regions()[index].name) continue;
      return ffi::Function::FromPacked([self, index](ffi::PackedArgs arguments, ffi::Any*) {
        Translated([&] { self->Run(index, arguments); });
      });
    }
    if (name == "cudnn_int8.metadata") {
      return ffi::Function::FromTyped([self] { return self->program_.metadata(); });
    }
    if (name == "cudnn_int8.executor") {
      return ffi::Function::FromTyped([self] { return '"' + self->executor_name_ + '"'; });
    }
    if (name == "cudnn_int8.profile") {
      return ffi::Function::FromTyped([self] { return self->Profile(); });
    }
    if (name == "cudnn_int8.describe") {
      return ffi::Function::FromTyped(
          [self](int batch) { return DescribeProgram(self->program_, batch); });
    }
    if (name == "cudnn_int8.compile_kernels") {
      return ffi::Function::FromTyped([self](int batch, int architecture, int most) {
        return CompileKernels(self->program_, batch, architecture, most);
      });
    }
    return std::nullopt;
  }

 private:
  void Run(size_t region, ffi::PackedArgs arguments) {
    std::vector<const DLTensor*> tensors;
    for (int i = 0; i < arguments.size(); ++i) tensors.push_back(arguments[i].cast<DLTensor*>());
    Call call = CheckArguments(program_.regions()[region], tensors);
    // Fetched on every call: it changes under capture.
    if (call.device != Call::kHost) {
      call.stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, call.device));
    }
    executors_[region].Run(call);
  }

  std::string Profile() {
    std::string list;
    for (Executor& executor : executors_) list += (list.empty() ? "" : ",") + executor.Profile();
    return "[" + list + "]";
  }

  Program program_;
  std::string kind_ = KindOf(program_);
  std::string executor_name_;
  std::deque<Executor> executors_;
};

ffi::Module LoadProgram(ffi::Bytes bytes) {
  return Translated([&] {
    return ffi::Module(ffi::make_object<ProgramModule>(std::string(bytes.data(), bytes.size())));
  });
}

TVM_FFI_STATIC_INIT_BLOCK() {
  for (uint32_t version = 1; version <= kFormatVersion; ++version) {
    const std::string loader = "ffi.Module.load_from_bytes." + KindOf(version);
    if (ffi::Function::GetGlobal(loader)) continue;
    ffi::Function::SetGlobal(loader, ffi::Function::FromTyped(LoadProgram));
    KeepThisLibraryLoaded();
  }
}

}  // namespace
}  // namespace ci8
