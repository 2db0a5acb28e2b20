#include "engine/executor.h"

#include <algorithm>

#include "reference/reference.h"
#include "support/error.h"
#include "tactics/common/tensor_maps.h"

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
  if (RunIfTuned(ordinal, batch, arguments, stream, capturing)) return;
  if (capturing) {
    throw UsageError(
        Concat("the first call at batch ", batch, " tunes and allocates, which cannot ",
               "happen under CUDA graph capture: call the model once before capturing"));
  }
  std::lock_guard tuning(tuning_mutex_);
  // The thread that this one waited for may have tuned the same size.
  if (!RunIfTuned(ordinal, batch, arguments, stream, false))
    TuneAndRun(device, batch, arguments, stream);
}

bool Executor::RunIfTuned(int ordinal, int batch, const std::vector<CUdeviceptr>& arguments,
                          CUstream stream, bool capturing) {
  std::lock_guard lock(mutex_);
  const auto known = devices_.find(ordinal);
  if (known == devices_.end()) return false;
  std::list<Instance>& instances = known->second.instances;
  const auto found =
      std::find_if(instances.begin(), instances.end(),
                   [&](const Instance& instance) { return instance.batch() == batch; });
  if (found == instances.end()) return false;
  instances.splice(instances.begin(), instances, found);
  last_device_ = &known->second;
  found->Run(arguments, stream, capturing);
  return true;
}

// Other threads see the instance only once its first run has built its graph.
void Executor::TuneAndRun(const cuda::Device& device, int batch,
                          const std::vector<CUdeviceptr>& arguments, CUstream stream) {
  DeviceState& state = StateOf(device);
  auto attempt = [&] {
    std::list<Instance> made;
    made.emplace_front(region_, batch, state.toolchain, state.constants.get(), settings_)
        .Run(arguments, stream, false);
    std::lock_guard lock(mutex_);
    state.instances.splice(state.instances.begin(), made);
    last_device_ = &state;
  };
  EvictBeyond(state, kMostInstances - 1);
  try {
    attempt();
  } catch (const OutOfMemory&) {
    if (!EvictBeyond(state, 0)) throw;
    attempt();
  }
}

// Only the holder of tuning_mutex_ adds to devices_, so it may read that without mutex_.
Executor::DeviceState& Executor::StateOf(const cuda::Device& device) {
  if (const auto known = devices_.find(device.ordinal()); known != devices_.end())
    return known->second;
  std::map<int, DeviceState> made;
  made.try_emplace(device.ordinal(), region_, device, settings_);
  std::lock_guard lock(mutex_);
  return devices_.insert(made.extract(made.begin())).position->second;
}

// Returns whether any went.
bool Executor::EvictBeyond(DeviceState& state, size_t kept) {
  std::list<Instance> evicted;  // they wait for their last runs after the lock is released
  std::lock_guard lock(mutex_);
  size_t place = 0;
  for (auto next = state.instances.begin(); next != state.instances.end();) {
    const auto instance = next++;
    if (place++ >= kept && !instance->captured_by_caller())
      evicted.splice(evicted.end(), state.instances, instance);
  }
  return !evicted.empty();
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
  const Drain drain(stream.get());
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
