#include "cuda/device.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "support/error.h"

namespace ci8::cuda {
namespace {

CUdevice Handle(int ordinal) {
  CUdevice device;
  if (Driver().cuDeviceGet(&device, ordinal) != CUDA_SUCCESS) {
    throw UsageError(Concat("there is no GPU cuda:", ordinal));
  }
  return device;
}

}  // namespace

Gpu DescribeGpu(int ordinal) {
  const CUdevice device = Handle(ordinal);
  Gpu gpu;
  auto attribute = [&](CUdevice_attribute name) {
    int value;
    CI8_CUDA(cuDeviceGetAttribute, &value, name, device);
    return value;
  };
  char name[256];
  CI8_CUDA(cuDeviceGetName, name, sizeof name, device);
  gpu.name = name;
  gpu.architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                     attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  gpu.feature_level = gpu.architecture;
  gpu.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  gpu.shared_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  gpu.shared_per_multiprocessor =
      attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  gpu.bytes_per_second = 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                         attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  const Card& card = CardOf(std::max(gpu.architecture, AllCards()[0].architecture));
  gpu.int8_operations_per_second =
      2e3 * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * gpu.multiprocessors * card.multiply_adds;
  return gpu;
}

Gpu TypicalGpu(int architecture) {
  const Card& card = CardOf(architecture);
  Gpu gpu{};
  gpu.name = card.example;
  gpu.architecture = gpu.feature_level = architecture;
  gpu.multiprocessors = card.multiprocessors;
  gpu.shared_per_block = 1024 * card.block_kibibytes;
  gpu.shared_per_multiprocessor = 1024 * card.multiprocessor_kibibytes;
  return gpu;
}

Gpu StandIn(Gpu real, int architecture) {
  if (architecture >= real.architecture) return real;
  const Gpu older = TypicalGpu(architecture);
  real.feature_level = architecture;
  real.shared_per_block = std::min(real.shared_per_block, older.shared_per_block);
  real.shared_per_multiprocessor =
      std::min(real.shared_per_multiprocessor, older.shared_per_multiprocessor);
  return real;
}

void RequireSupported(const Gpu& gpu) { CardOf(gpu.architecture); }

const Device& Device::Get(int ordinal) {
  static std::mutex mutex;
  static auto* devices = new std::map<int, Device>;
  std::lock_guard lock(mutex);
  auto found = devices->find(ordinal);
  if (found == devices->end()) found = devices->emplace(ordinal, Device(ordinal)).first;
  return found->second;
}

Device::Device(int ordinal) : ordinal_(ordinal), gpu_(DescribeGpu(ordinal)) {
  RequireSupported(gpu_);
  CI8_CUDA(cuDevicePrimaryCtxRetain, &context_, Handle(ordinal));
}

Device::Scope::Scope(const Device& device) {
  CI8_CUDA(cuCtxPushCurrent, device.context_);
  Driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

Device::Scope::~Scope() {
  CUcontext popped;
  Driver().cuThreadExchangeStreamCaptureMode(&mode_);
  Driver().cuCtxPopCurrent(&popped);
}

}  // namespace ci8::cuda
