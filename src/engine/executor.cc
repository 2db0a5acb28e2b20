#include "engine/executor.h"

#include "reference/reference.h"

namespace ci8 {

void Executor::Run(const Call& call) {
  if (call.batch == 0) return;
  const bool on_host = call.device == Call::kHost;
  if (workshop_.settings().executor == "reference") {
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
  Instances& instances = InstancesOn(device);
  instances.Run(batch, arguments, stream);
  last_device_ = &instances;
}

Instances& Executor::InstancesOn(const cuda::Device& device) {
  std::lock_guard lock(mutex_);
  return devices_.try_emplace(device.ordinal(), region_, device, workshop_, any_size_)
      .first->second;
}

void Executor::WaitForTuning() {
  std::vector<Instances*> all;
  {
    std::lock_guard lock(mutex_);
    for (auto& [ordinal, instances] : devices_) all.push_back(&instances);
  }
  for (Instances* instances : all) {
    const cuda::Device::Scope scope(instances->device());
    instances->WaitForTuning();
  }
}

int64_t Executor::ArgumentBytes(size_t index, int batch) const {
  const size_t inputs = region_.inputs.size();
  const Port& port = index < inputs ? region_.inputs[index] : region_.outputs[index - inputs];
  return region_.tensors[port.tensor].bytes(batch);
}

void Executor::RunOnGpuFromHost(const Call& call) {
  const cuda::Device& device = cuda::Device::Get(0);
  const cuda::Device::Scope scope(device);
  cuda::HostCopies& copies = workshop_.copies();
  const auto borrowed = copies.BorrowStream(device);
  const CUstream stream = borrowed->get();
  std::vector<std::shared_ptr<cuda::StreamMemory::Block>> blocks;
  std::vector<CUdeviceptr> arguments;
  const Drain drain(stream);
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const int64_t bytes = ArgumentBytes(i, call.batch);
    arguments.push_back(blocks.emplace_back(workshop_.memory().Take(bytes, 0, stream))->address);
    if (i < region_.inputs.size())
      copies.Upload(arguments[i], call.arguments[i], bytes, device, stream);
  }
  RunOnGpu(0, call.batch, arguments, stream);
  for (size_t i = region_.inputs.size(); i < arguments.size(); ++i)
    copies.Download(call.arguments[i], arguments[i], ArgumentBytes(i, call.batch), device, stream);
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
  Instances* const last = last_device_;
  return last ? last->Profile() : "null";
}

}  // namespace ci8
