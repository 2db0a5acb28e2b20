#include "engine/executor.h"

#include <algorithm>

#include "engine/tensor_maps.h"
#include "reference/reference.h"
#include "support/error.h"

namespace ci8 {
namespace {

// Each batch size has an arena of its own.
constexpr size_t kMostInstances = 8;

// Kernels read weights in whole tiles, and tables in whole words.
int64_t Overread(const Region& region) {
  int64_t longest = 0;
  for (const Layer& layer : region.layers) {
    longest =
        std::max(longest, layer.weights.size / region.tensors[layer.output].padded_channels());
  }
  return kWeightOverreadRows * longest + 3;
}

}  // namespace

Executor::DeviceState::DeviceState(const Region& region, const cuda::Device& device,
                                   const Settings& settings)
    : toolchain(device, settings),
      constants(cuda::Upload(region.constants, region.constants_size, Overread(region))) {}

void Executor::Run(const Call& call) {
  if (call.batch == 0) return;
  const bool on_host = call.device == Call::kHost;
  if (settings_.executor == "reference") {
    return on_host ? RunReference(region_, call.batch, call.arguments)
                   : RunOnReferenceFromGpu(call);
  }
  if (on_host) return RunOnGpuFromHost(call);
  std::vector<CUdeviceptr> arguments;
  for (void* argument : call.arguments)
    arguments.push_back(reinterpret_cast<CUdeviceptr>(argument));
  RunOnGpu(call.device, call.batch, arguments, call.stream);
}

void Executor::RunOnGpu(int ordinal, int batch, const std::vector<CUdeviceptr>& arguments,
                        CUstream stream) {
  const cuda::Device& device = cuda::Device::Get(ordinal);
  const cuda::Device::Scope scope(device);
  CUstreamCaptureStatus status;
  CI8_CUDA(cuStreamIsCapturing, stream, &status);
  const bool capturing = status != CU_STREAM_CAPTURE_STATUS_NONE;
  std::lock_guard lock(mutex_);
  InstanceFor(device, batch, capturing).Run(arguments, stream, capturing);
}

Instance& Executor::InstanceFor(const cuda::Device& device, int batch, bool capturing) {
  if (const auto known = devices_.find(device.ordinal()); known != devices_.end()) {
    std::list<Instance>& instances = known->second.instances;
    const auto found =
        std::find_if(instances.begin(), instances.end(),
                     [&](const Instance& instance) { return instance.batch() == batch; });
    if (found != instances.end()) {
      instances.splice(instances.begin(), instances, found);
      last_device_ = &known->second;
      return *found;
    }
  }
  if (capturing) {
    throw UsageError(
        Concat("the first call at batch ", batch, " tunes and allocates, which cannot ",
               "happen under CUDA graph capture: call the model once before capturing"));
  }
  DeviceState& state =
      devices_.try_emplace(device.ordinal(), region_, device, settings_).first->second;
  auto evict_beyond = [&](size_t kept) {
    size_t place = 0;
    state.instances.remove_if([&](const Instance& instance) {
      return place++ >= kept && !instance.captured_by_caller();
    });
  };
  auto create = [&] {
    state.instances.emplace_front(region_, batch, state.toolchain, state.constants.get(),
                                  settings_);
  };
  evict_beyond(kMostInstances - 1);
  try {
    create();
  } catch (const OutOfMemory&) {
    if (state.instances.empty()) throw;
    evict_beyond(0);
    create();
  }
  last_device_ = &state;
  return state.instances.front();
}

int64_t Executor::ArgumentBytes(size_t index, int batch) const {
  const size_t inputs = region_.inputs.size();
  const Port& port = index < inputs ? region_.inputs[index] : region_.outputs[index - inputs];
  return region_.tensors[port.tensor].bytes(batch);
}

void Executor::RunOnGpuFromHost(const Call& call) {
  const cuda::Device::Scope scope(cuda::Device::Get(0));
  const cuda::Stream stream = cuda::CreateStream();
  std::vector<cuda::Buffer> buffers;
  std::vector<CUdeviceptr> arguments;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const int64_t bytes = ArgumentBytes(i, call.batch);
    buffers.push_back(i < region_.inputs.size() ? cuda::Upload(call.arguments[i], bytes)
                                                : cuda::Allocate(bytes));
    arguments.push_back(buffers.back().get());
  }
  RunOnGpu(0, call.batch, arguments, stream.get());
  for (size_t i = region_.inputs.size(); i < arguments.size(); ++i) {
    CI8_CUDA(cuMemcpyDtoHAsync, call.arguments[i], arguments[i], ArgumentBytes(i, call.batch),
             stream.get());
  }
  CI8_CUDA(cuStreamSynchronize, stream.get());
}

void Executor::RunOnReferenceFromGpu(const Call& call) {
  const cuda::Device::Scope scope(cuda::Device::Get(call.device));
  auto on_device = [&](size_t i) { return reinterpret_cast<CUdeviceptr>(call.arguments[i]); };
  std::vector<std::vector<char>> copies;
  std::vector<void*> arguments;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    arguments.push_back(copies.emplace_back(ArgumentBytes(i, call.batch)).data());
    if (i >= region_.inputs.size()) continue;
    CI8_CUDA(cuMemcpyDtoHAsync, arguments[i], on_device(i), copies[i].size(), call.stream);
  }
  CI8_CUDA(cuStreamSynchronize, call.stream);
  RunReference(region_, call.batch, arguments);
  for (size_t i = region_.inputs.size(); i < arguments.size(); ++i) {
    CI8_CUDA(cuMemcpyHtoDAsync, on_device(i), arguments[i], copies[i].size(), call.stream);
  }
  CI8_CUDA(cuStreamSynchronize, call.stream);
}

std::string Executor::Profile() {
  std::lock_guard lock(mutex_);
  if (!last_device_ || last_device_->instances.empty()) return "null";
  return last_device_->instances.front().Profile();
}

}  // namespace ci8
