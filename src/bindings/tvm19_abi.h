// The part of TVM 0.19's binary interface that we use. It is declared here, so that one build
// serves every user's own build of TVM. Relay ended with that release, so it no longer changes.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace ci8::tvm19 {

enum TypeCode : int {
  kInteger = 0,
  kPointer = 3,
  kNull = 4,
  kTensor = 7,
  kModule = 9,
  kString = 11,
  kBytes = 12,
  kArray = 13,  // points at its DLTensor
};

union Value {
  int64_t integer;
  void* pointer;
  const char* string;
};

struct Bytes {
  const char* data;
  size_t size;
};

// What every counted object starts with.
struct Object {
  uint32_t type_index = 0;
  std::atomic<int32_t> references{0};
  void (*deleter)(Object*) = nullptr;
};

struct StringObject : Object {
  const char* data;
  uint64_t size;
};

// Owns one reference, as TVM's PackedFunc, String and Module do.
class Ref {
 public:
  explicit Ref(Object* owned = nullptr) : object_(owned) {}
  Ref(const Ref& other) : object_(other.object_) {
    if (object_) ++object_->references;
  }
  Ref& operator=(const Ref&) = delete;
  ~Ref() {
    if (object_ && --object_->references == 0) object_->deleter(object_);
  }

  explicit operator bool() const { return object_ != nullptr; }
  Object* get() const { return object_; }

 private:
  Object* object_;
};

// dmlc::Stream.
class Stream {
 public:
  virtual size_t Read(void* data, size_t size) = 0;
  virtual void Write(const void* data, size_t size) = 0;

 protected:
  ~Stream() = default;
};

// runtime::ModuleNode, which the C API has no way to derive from. The order of the virtual
// functions and of the members is TVM's.
class Module : public Object {
 public:
  Module();
  virtual ~Module() = default;
  virtual const char* type_key() const = 0;
  virtual Ref GetFunction(const Ref& name, const Ref& self) = 0;
  virtual void SaveToFile(const Ref&, const Ref&) { throw Lacks("file of its own"); }
  virtual void SaveToBinary(Stream* stream) = 0;
  virtual Ref GetSource(const Ref&) { throw Lacks("source"); }
  virtual Ref GetFormat() { throw Lacks("source"); }
  virtual int GetPropertyMask() const { return kSerializable | kRunnable; }
  virtual bool ImplementsFunction(const Ref& name, bool query_imports) = 0;

 private:
  static constexpr int kSerializable = 1, kRunnable = 2;

  std::runtime_error Lacks(const std::string& what) const {
    return std::runtime_error(std::string("a module of kind ") + type_key() + " has no " + what);
  }

  std::vector<Ref> imports_;
  std::unordered_map<std::string, std::shared_ptr<Ref>> import_cache_;
  std::mutex mutex_;
};

// One call of a function of ours.
class Arguments {
 public:
  Arguments(const Value* values, const int* codes, int size, void* result)
      : values_(values), codes_(codes), size_(size), result_(result) {}

  int size() const { return size_; }
  // Throws UsageError unless the argument is of that type. An array passes for a tensor.
  Value Get(int index, TypeCode code) const;
  void Return(Value value, TypeCode code) const;

 private:
  const Value* values_;
  const int* codes_;
  int size_;
  void* result_;
};

// An address inside TVM's library, or null if the process has none.
const void* FindTvm();

// Inside a function of ours, runs Python's signal handlers. If one raises, as that of Ctrl-C does,
// this throws, and the caller gets the handler's exception.
void CheckSignals();

std::string Text(const Ref& string);
// What `body` throws reaches the caller as one of TVM's errors.
Ref MakeFunction(std::function<void(const Arguments&)> body);
Ref GetGlobal(const std::string& name);
void SetGlobal(const std::string& name, const Ref& function);
// With no arguments. A string stays valid until this thread's next call.
Value CallFunction(const Ref& function);

}  // namespace ci8::tvm19
