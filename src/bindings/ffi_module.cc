// The runtime as a tvm-ffi module.
#include <tvm/ffi/cast.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include "bindings/ffi_errors.h"
#include "bindings/ffi_shortcut.h"
#include "bindings/ffi_streams.h"
#include "bindings/loaded_program.h"

namespace ci8 {
namespace {

namespace ffi = tvm::ffi;

// The options in force where the program is compiled or loaded.
Settings CurrentSettings() {
  const auto overrides = ffi::Function::GetGlobal(kSettingsFunction);
  Settings settings = Settings::Read(overrides ? (*overrides)().cast<std::string>() : "{}");
  AddWheelFoldersNear(reinterpret_cast<void*>(&TVMFFIEnvGetStream), 2);
  settings.check_interrupt = [] {
    if (TVMFFIEnvCheckSignals() != 0) throw ffi::EnvErrorAlreadySet();
  };
  return settings;
}

template <class T, class As = T>
std::vector<As> CastAll(ffi::PackedArgs arguments) {
  std::vector<As> all;
  for (int i = 0; i < arguments.size(); ++i) all.push_back(arguments[i].cast<T>());
  return all;
}

class ProgramModule final : public ffi::ModuleObj {
 public:
  explicit ProgramModule(std::string bytes) : program_(std::move(bytes), CurrentSettings()) {}

  const char* kind() const override { return program_.kind().c_str(); }
  int GetPropertyMask() const override {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }
  ffi::Bytes SaveToBytes() const override { return ffi::Bytes(program_.bytes()); }

  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) override {
    const auto self = ffi::GetObjectPtr<ProgramModule>(this);
    if (auto function = FindFunctionOfSizes(name)) return function;
    if (const auto region = program_.FindRegion(name)) {
      return Traceable(
          ffi::Function::FromPacked([self, region](ffi::PackedArgs arguments, ffi::Any*) {
            const auto tensors = CastAll<DLTensor*, const DLTensor*>(arguments);
            Translated([&] { self->Run(*region, tensors); });
          }));
    }
    if (const auto query = program_.FindQuery(name)) {
      return ffi::Function::FromPacked([self, query](ffi::PackedArgs arguments, ffi::Any* result) {
        *result = Translated([&] { return LoadedProgram::Ask(*query, CastAll<int>(arguments)); });
      });
    }
    if (name == "cudnn_int8.trace") return TraceFunction(memory_);
    return FindStreamFunction(name, memory_);
  }

 private:
  template <class Work>
  void FreeingIdleMemory(const Work& work) {
    try {
      work();
    } catch (const OutOfMemory&) {
      if (!memory_->FreeIdle()) throw;
      work();
    }
  }

  void Run(size_t region, const std::vector<const DLTensor*>& tensors) {
    FreeingIdleMemory([&] { program_.Run(region, tensors, CurrentStream); });
  }

  // These take the open sizes as one shape, which for a region comes among its tensors.
  ffi::Optional<ffi::Function> FindFunctionOfSizes(const std::string& name) {
    const auto self = ffi::GetObjectPtr<ProgramModule>(this);
    if (const OpenSizes* open = program_.FindSizeCheck(name)) {
      return ffi::Function::FromTyped([self, open](ffi::Shape sizes) {
        Translated([&] { open->Check({sizes.begin(), sizes.end()}); });
      });
    }
    const auto region = program_.FindRegion(name);
    if (!region || !program_.TakesSizes(*region)) return std::nullopt;
    return Traceable(
        ffi::Function::FromPacked([self, region](ffi::PackedArgs arguments, ffi::Any*) {
          Sizes sizes;
          std::vector<const DLTensor*> tensors;
          for (int i = 0; i < arguments.size(); ++i) {
            if (const auto shape = arguments[i].as<ffi::Shape>()) {
              sizes.assign(shape->begin(), shape->end());
            } else {
              tensors.push_back(arguments[i].cast<DLTensor*>());
            }
          }
          Translated([&] {
            self->FreeingIdleMemory(
                [&] { self->program_.RunAtSizes(*region, sizes, tensors, CurrentStream); });
          });
        }));
  }

  LoadedProgram program_;
  const std::shared_ptr<cuda::StreamMemory> memory_ = std::make_shared<cuda::StreamMemory>();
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
    ServeKernelWorkspaces();
    KeepThisLibraryLoaded();
  }
}

}  // namespace
}  // namespace ci8
