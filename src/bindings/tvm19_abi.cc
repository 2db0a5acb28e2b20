#include "bindings/tvm19_abi.h"

#include <dlfcn.h>
#include <link.h>

#include "support/error.h"

namespace ci8::tvm19 {
namespace {

using Body = std::function<void(const Arguments&)>;
using Callback = int(Value* values, int* codes, int size, void* result, void* body);

constexpr char kProbe[] = "TVMFuncCreateFromCFunc";

// TVM may have been loaded with RTLD_LOCAL, where the linker would not find its symbols.
void* OpenTvm() {
  if (dlsym(RTLD_DEFAULT, kProbe)) return dlopen(nullptr, RTLD_LAZY);
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* list) {
        static_cast<std::vector<std::string>*>(list)->push_back(info->dlpi_name);
        return 0;
      },
      &paths);
  for (const std::string& path : paths) {
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library && dlsym(library, kProbe)) return library;
    if (library) dlclose(library);
  }
  return nullptr;
}

void* Find(const char* symbol) {
  static void* const library = OpenTvm();
  if (!library) return nullptr;
  void* global = dlsym(RTLD_DEFAULT, symbol);
  return global ? global : dlsym(library, symbol);
}

struct Api {
  template <class Function>
  static Function* Entry(const char* symbol) {
    return reinterpret_cast<Function*>(Find(symbol));
  }

#define CI8_TVM_ENTRY(name, ...) std::add_pointer_t<__VA_ARGS__> name = Entry<__VA_ARGS__>(#name)
  CI8_TVM_ENTRY(TVMAPISetLastError, void(const char*));
  CI8_TVM_ENTRY(TVMAPISetLastPythonError, void(void*));
  CI8_TVM_ENTRY(TVMGetLastError, const char*());
  CI8_TVM_ENTRY(TVMCFuncSetReturn, int(void*, Value*, int*, int));
  CI8_TVM_ENTRY(TVMFuncCall, int(Object*, Value*, int*, int, Value*, int*));
  CI8_TVM_ENTRY(TVMFuncCreateFromCFunc, int(Callback*, void*, void (*)(void*), Object**));
  CI8_TVM_ENTRY(TVMFuncGetGlobal, int(const char*, Object**));
  CI8_TVM_ENTRY(TVMFuncRegisterGlobal, int(const char*, Object*, int));
  CI8_TVM_ENTRY(TVMObjectTypeKey2Index, int(const char*, uint32_t*));
  // Null in a process that has no Python.
  CI8_TVM_ENTRY(Py_IsInitialized, int());
  CI8_TVM_ENTRY(Py_DecRef, void(void*));
  CI8_TVM_ENTRY(PyErr_CheckSignals, int());
  CI8_TVM_ENTRY(PyErr_Fetch, void(void**, void**, void**));
  CI8_TVM_ENTRY(PyErr_NormalizeException, void(void**, void**, void**));
  CI8_TVM_ENTRY(PyGILState_Ensure, int());
  CI8_TVM_ENTRY(PyGILState_Release, void(int));
#undef CI8_TVM_ENTRY
};

const Api& Tvm() {
  static const Api api;
  return api;
}

void Check(int status) {
  if (status == 0) return;
  const char* message = Tvm().TVMGetLastError();
  throw std::runtime_error(message ? message : "a call into TVM failed");
}

// Not a runtime_error, which the tuner would take for one candidate's failure.
struct ErrorAlreadySet : std::exception {};

int Fail(const char* python_type, const std::exception& error) {
  Tvm().TVMAPISetLastError(Concat(python_type, ": ", error.what()).c_str());
  return -1;
}

int Invoke(Value* values, int* codes, int size, void* result, void* body) {
  try {
    (*static_cast<Body*>(body))(Arguments(values, codes, size, result));
    return 0;
  } catch (const ErrorAlreadySet&) {
    return -1;
  } catch (const UsageError& error) {
    return Fail("ValueError", error);
  } catch (const std::exception& error) {
    return Fail("TVMError", error);
  }
}

}  // namespace

Module::Module() {
  Check(Tvm().TVMObjectTypeKey2Index("runtime.Module", &type_index));
  deleter = [](Object* self) { delete static_cast<Module*>(self); };
}

Value Arguments::Get(int index, TypeCode code) const {
  if (index >= size_) throw UsageError(Concat("argument ", index, " is missing"));
  if (codes_[index] != code && !(code == kTensor && codes_[index] == kArray)) {
    throw UsageError(
        Concat("argument ", index, code == kTensor ? " is not a tensor" : " is of the wrong type"));
  }
  return values_[index];
}

void Arguments::Return(Value value, TypeCode code) const {
  int type = code;
  Check(Tvm().TVMCFuncSetReturn(result_, &value, &type, 1));
}

const void* FindTvm() { return Find(kProbe); }

void CheckSignals() {
  const Api& api = Tvm();
  if (!api.Py_IsInitialized || !api.Py_IsInitialized()) return;
  const int lock = api.PyGILState_Ensure();
  const bool raised = api.PyErr_CheckSignals() != 0;
  if (raised) {
    void *type, *value, *traceback;
    api.PyErr_Fetch(&type, &value, &traceback);
    api.PyErr_NormalizeException(&type, &value, &traceback);
    api.TVMAPISetLastPythonError(value);
    for (void* object : {type, value, traceback}) api.Py_DecRef(object);
  }
  api.PyGILState_Release(lock);
  if (raised) throw ErrorAlreadySet();
}

std::string Text(const Ref& string) {
  const auto* object = static_cast<const StringObject*>(string.get());
  return {object->data, object->size};
}

Ref MakeFunction(Body body) {
  Object* function = nullptr;
  const auto release = [](void* held) { delete static_cast<Body*>(held); };
  Check(Tvm().TVMFuncCreateFromCFunc(Invoke, new Body(std::move(body)), release, &function));
  return Ref(function);
}

Ref GetGlobal(const std::string& name) {
  Object* function = nullptr;
  Check(Tvm().TVMFuncGetGlobal(name.c_str(), &function));
  return Ref(function);
}

void SetGlobal(const std::string& name, const Ref& function) {
  Check(Tvm().TVMFuncRegisterGlobal(name.c_str(), function.get(), 0));
}

Value CallFunction(const Ref& function) {
  Value result{};
  int code = kNull;
  Check(Tvm().TVMFuncCall(function.get(), nullptr, nullptr, 0, &result, &code));
  return code == kNull ? Value{} : result;
}

}  // namespace ci8::tvm19
