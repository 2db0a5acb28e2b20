// A module that makes `export_library` link the runtime's object file into the library. TVM's own
// "static_library" does that too, but also forces a link before every in-process run.
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <filesystem>

#include "engine/environment.h"

namespace ci8 {
namespace {

namespace ffi = tvm::ffi;

class Carrier final : public ffi::ModuleObj {
 public:
  explicit Carrier(std::string object_file) : object_file_(std::move(object_file)) {}

  const char* kind() const override { return "cudnn_int8_runtime"; }
  int GetPropertyMask() const override { return ffi::Module::kCompilationExportable; }
  ffi::Optional<ffi::Function> GetFunction(const ffi::String&) override { return std::nullopt; }

  void WriteToFile(const ffi::String& path, const ffi::String&) const override {
    std::filesystem::copy_file(object_file_, std::string(path),
                               std::filesystem::copy_options::overwrite_existing);
  }

 private:
  std::string object_file_;
};

ffi::Module CreateCarrier(std::string object_file) {
  return ffi::Module(ffi::make_object<Carrier>(std::move(object_file)));
}

std::string Environment(std::string settings) {
  return DescribeEnvironment(Settings::Read(settings));
}

}  // namespace
}  // namespace ci8

TVM_FFI_DLL_EXPORT_TYPED_FUNC(create_carrier, ci8::CreateCarrier)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe_environment, ci8::Environment)
