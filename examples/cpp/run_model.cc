// Runs an exported library with TVM's runtime alone: no Python, and no compiler.
//
//   run_model LIBRARY cuda|cpu INPUT OUTPUT SIZE...
//
// INPUT and OUTPUT are files of raw float32. The sizes are the input's shape.
#include <dlfcn.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

namespace ffi = tvm::ffi;
using ffi::Tensor;

constexpr DLDevice kCpu{kDLCPU, 0};
constexpr DLDataType kFloat32{kDLFloat, 32, 1};
constexpr int kPooledAllocator = 2;

// TVM's wheel lacks some of its runtime's headers, so its functions are called by name.
ffi::Function Runtime(const std::string& name) {
  return ffi::Function::GetGlobalRequired("runtime." + name);
}

DLDevice OpenDevice(const std::string& name) {
  if (name == "cpu") {
    setenv("TVM_CUDNN_INT8_EXECUTOR", "reference", 1);
    return kCpu;
  }
  if (name != "cuda") throw std::runtime_error("the device is cuda or cpu, not " + name);
  // Opened here and not linked, so that the program also starts where there is no driver.
  for (const char* library : {"libcudart.so.13", "libtvm_runtime_cuda.so"}) {
    if (!dlopen(library, RTLD_NOW | RTLD_GLOBAL)) throw std::runtime_error(dlerror());
  }
  return {kDLCUDA, 0};
}

ffi::Module StartVirtualMachine(const ffi::Module& library, DLDevice device) {
  auto machine = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  // The machine keeps shapes on the CPU, which therefore comes last.
  machine->GetFunction("vm_initialization")
      .value()(int{device.device_type}, device.device_id, kPooledAllocator, int{kDLCPU}, 0,
               kPooledAllocator);
  return machine;
}

Tensor ReadTensor(const std::string& path, const std::vector<int64_t>& shape, DLDevice device) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  auto tensor = Runtime("TVMTensorAllocWithScope")(ffi::Shape(shape), kFloat32, device, nullptr)
                    .cast<Tensor>();
  if (bytes.size() != ffi::GetDataSize(tensor)) {
    throw std::runtime_error(path + " does not hold float32 values of that shape");
  }
  Runtime("TVMTensorCopyFromBytes")(tensor, static_cast<void*>(bytes.data()), bytes.size());
  return tensor;
}

void WriteTensor(const std::string& path, const Tensor& tensor) {
  std::string bytes(ffi::GetDataSize(tensor), '\0');
  Runtime("TVMTensorCopyToBytes")(tensor, static_cast<void*>(bytes.data()), bytes.size());
  // A full disk must not cost an older file. A pipe or a link is written through.
  namespace fs = std::filesystem;
  const bool replaces = fs::is_regular_file(fs::symlink_status(path));
  const std::string partial = replaces ? path + ".partial" + std::to_string(getpid()) : path;
  if (!(std::ofstream(partial, std::ios::binary) << bytes << std::flush)) {
    if (replaces) fs::remove(partial);
    throw std::runtime_error("cannot write " + path);
  }
  if (replaces) fs::rename(partial, path);
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 6) {
    std::cerr << "usage: run_model LIBRARY cuda|cpu INPUT OUTPUT SIZE...\n";
    return 2;
  }
  std::vector<int64_t> shape;
  for (int i = 5; i < count; ++i) shape.push_back(std::stoll(arguments[i]));

  const DLDevice device = OpenDevice(arguments[2]);
  const auto library = ffi::Module::LoadFromFile(std::filesystem::absolute(arguments[1]).string());
  const ffi::Module machine = StartVirtualMachine(library, device);
  const ffi::Function model = machine->GetFunction("main").value();

  const auto output = model(ReadTensor(arguments[3], shape, device)).cast<Tensor>();
  WriteTensor(arguments[4], output);
  std::cout << "Wrote " << output.numel() << " values to " << arguments[4] << ".\n";
} catch (const ffi::Error& error) {
  std::cerr << "error: " << error.message() << "\n";
  return 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}
