// The runtime as a module of TVM 0.19, whose functions are packed functions.
#include "bindings/loaded_program.h"
#include "bindings/tvm19_abi.h"
#include "support/error.h"

namespace ci8::tvm19 {
namespace {

// The options in force where the program is compiled or loaded.
Settings CurrentSettings() {
  const Ref overrides = GetGlobal(kSettingsFunction);
  Settings settings = Settings::Read(overrides ? CallFunction(overrides).string : "{}");
  AddWheelFoldersNear(FindTvm(), 1);
  settings.check_interrupt = CheckSignals;
  return settings;
}

// TVM keeps one stream for each thread, whatever the device.
CUstream StreamOf(int) {
  const Ref getter = GetGlobal("runtime.get_cuda_stream");
  return getter ? static_cast<CUstream>(CallFunction(getter).pointer) : nullptr;
}

class ProgramModule final : public Module {
 public:
  explicit ProgramModule(std::string bytes) : program_(std::move(bytes), CurrentSettings()) {}

  const char* type_key() const override { return program_.kind().c_str(); }

  void SaveToBinary(Stream* stream) override {
    const std::string bytes = program_.bytes();
    const uint64_t size = bytes.size();
    stream->Write(&size, sizeof size);
    stream->Write(bytes.data(), size);
  }

  bool ImplementsFunction(const Ref& name, bool) override {
    return program_.FindRegion(Text(name)) || program_.FindQuery(Text(name));
  }

  // Each function holds `self`, and so keeps the module alive.
  Ref GetFunction(const Ref& name, const Ref& self) override {
    if (const auto region = program_.FindRegion(Text(name))) {
      return MakeFunction([this, self, region](const Arguments& arguments) {
        std::vector<const DLTensor*> tensors;
        for (int i = 0; i < arguments.size(); ++i) {
          tensors.push_back(static_cast<const DLTensor*>(arguments.Get(i, kTensor).pointer));
        }
        program_.Run(*region, tensors, StreamOf);
      });
    }
    if (const auto query = program_.FindQuery(Text(name))) {
      return MakeFunction([self, query](const Arguments& arguments) {
        std::vector<int> numbers;
        for (int i = 0; i < arguments.size(); ++i) {
          numbers.push_back(arguments.Get(i, kInteger).integer);
        }
        const std::string answer = LoadedProgram::Ask(*query, numbers);
        Value value;
        value.string = answer.c_str();
        arguments.Return(value, kString);
      });
    }
    return Ref();
  }

 private:
  LoadedProgram program_;
};

void ReturnModule(const Arguments& arguments, std::string bytes) {
  Object* module = new ProgramModule(std::move(bytes));
  module->references = 1;
  const Ref owner(module);
  Value value;
  value.pointer = module;
  arguments.Return(value, kModule);
}

void LoadFromBytes(const Arguments& arguments) {
  const auto* bytes = static_cast<const Bytes*>(arguments.Get(0, kBytes).pointer);
  ReturnModule(arguments, {bytes->data, bytes->size});
}

void LoadFromStream(const Arguments& arguments) {
  auto* stream = static_cast<Stream*>(arguments.Get(0, kPointer).pointer);
  const auto read = [stream](void* data, size_t size) {
    if (stream->Read(data, size) != size) throw UsageError("the library's program is cut short");
  };
  uint64_t size = 0;
  read(&size, sizeof size);
  std::string bytes(size, '\0');
  read(bytes.data(), size);
  ReturnModule(arguments, std::move(bytes));
}

void RegisterIfAbsent(const std::string& name, void (*body)(const Arguments&)) {
  if (GetGlobal(name)) return;
  SetGlobal(name, MakeFunction(body));
  KeepThisLibraryLoaded();
}

[[maybe_unused]] const bool kRegistered = [] {
  if (!FindTvm()) return false;
  for (uint32_t version = 1; version <= kFormatVersion; ++version) {
    RegisterIfAbsent("runtime.module.loadbinary_" + KindOf(version), LoadFromStream);
    RegisterIfAbsent("runtime.module.load_from_bytes." + KindOf(version), LoadFromBytes);
  }
  return true;
}();

}  // namespace
}  // namespace ci8::tvm19
