// The fake cuDNN. It proposes two engines for any graph, and its plans pass the tag on as kernels
// do.
#include <cudnn_graph.h>

#include <cstdlib>
#include <cstring>
#include <sstream>

#include "machine.h"

using namespace fake;

struct cudnnContext {
  int device;
  CUstream stream;
};

namespace {

constexpr int64_t kEngines = 2;
// The second engine needs it. No other allocation has this size, so a test can refuse it alone.
constexpr int64_t kWorkspaceBytes = 1 << 30;

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<int, std::vector<int64_t>> values;  // integers, pointers and descriptors, by attribute
  // A plan's.
  int64_t engine = 0, input_id = 0, output_id = 0;
  void* code = nullptr;
  int device = 0;

  int64_t Value(int name) const { return values.at(name).front(); }
  const Descriptor& Child(int name) const { return *reinterpret_cast<Descriptor*>(Value(name)); }
  std::string Name() const { return "cudnn engine " + std::to_string(engine); }
};

Descriptor& Open(void* raw) { return *static_cast<Descriptor*>(raw); }

cudnnStatus_t Serve(const char* entry, const std::function<void(Machine&)>& body) {
  return Machine::Get().Serve(entry, body) ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}

void ReadEngineConfig(Descriptor& plan) {
  const Descriptor& engine =
      plan.Child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).Child(CUDNN_ATTR_ENGINECFG_ENGINE);
  const auto& ops =
      engine.Child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH).values.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  auto tensor_id = [](int64_t op, int name) {
    return reinterpret_cast<Descriptor*>(op)->Child(name).Value(CUDNN_ATTR_TENSOR_UNIQUE_ID);
  };
  plan.engine = engine.Value(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
  plan.input_id = tensor_id(ops.front(), CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X);
  plan.output_id =
      tensor_id(ops.back(), ops.size() == 1 ? CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y
                                            : CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
}

}  // namespace

size_t cudnnGetCudartVersion() { return CUDA_VERSION; }

size_t cudnnGetVersion() {
  Announce("cudnnGetVersion");
  const char* version = std::getenv("FAKE_CUDNN_VERSION");
  return version ? std::atoi(version) : 91400;
}

const char* cudnnGetErrorString(cudnnStatus_t) { return "fake cuDNN error"; }

void cudnnGetLastErrorString(char* message, size_t) { *message = 0; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (const int error = Announce("cudnnCreate").error) return static_cast<cudnnStatus_t>(error);
  return Serve("cudnnCreate", [&](Machine& machine) {
    *handle = new cudnnContext{machine.CurrentDevice(), nullptr};
  });
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, void** raw) {
  return *raw = new Descriptor{type, {}}, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(void* raw) {
  const std::unique_ptr<Descriptor> descriptor(&Open(raw));
  if (!descriptor->code) return CUDNN_STATUS_SUCCESS;
  // cuDNN unloads a plan's kernel whichever context is current.
  ThisThread().devices.push_back(descriptor->device);
  const auto status = Serve("cudnnBackendDestroyDescriptor",
                            [&](Machine& machine) { machine.Destroy<Module>(descriptor->code); });
  ThisThread().devices.pop_back();
  return status;
}

cudnnStatus_t cudnnBackendSetAttribute(void* raw, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  Descriptor& descriptor = Open(raw);
  if (name == CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION) {
    std::istringstream(std::string(static_cast<const char*>(values), count)) >> descriptor.engine >>
        descriptor.input_id >> descriptor.output_id;
  } else if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
             type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    descriptor.values[name].resize(count);
    std::memcpy(descriptor.values[name].data(), values, count * sizeof(int64_t));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(void* raw, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t capacity,
                                       int64_t* count, void* values) {
  const Descriptor& descriptor = Open(raw);
  auto child = [&](int64_t index) -> Descriptor& {
    return Open(static_cast<void**>(values)[index]);
  };
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = std::min(capacity, kEngines);
    for (int64_t i = 0; i < *count; ++i) child(i).engine = i;
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    child(0).engine = descriptor.engine;
  } else if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX) {
    *static_cast<int64_t*>(values) = descriptor.engine;
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<int64_t*>(values) = descriptor.engine * kWorkspaceBytes;
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION) {
    std::ostringstream text;
    text << descriptor.engine << ' ' << descriptor.input_id << ' ' << descriptor.output_id;
    *count = text.str().size();
    if (capacity) text.str().copy(static_cast<char*>(values), capacity);
  } else {
    *count = 0;  // no knobs and no numerical notes
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(void* raw) {
  Descriptor& plan = Open(raw);
  if (plan.type != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) return CUDNN_STATUS_SUCCESS;
  LeaveInCLocale();  // some engines compile with NVRTC
  if (plan.values.count(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)) ReadEngineConfig(plan);
  if (const int error = Announce("cudnnBackendFinalize", plan.Name()).error)
    return static_cast<cudnnStatus_t>(error);
  return Serve("cudnnBackendFinalize", [&](Machine& machine) {
    plan.code = machine.Create<Module>("plan").first;
    plan.device = machine.CurrentDevice();
  });
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, void* raw_plan, void* raw_arguments) {
  const Descriptor &plan = Open(raw_plan), &arguments = Open(raw_arguments);
  const Call call = Announce("cudnnBackendExecute", plan.Name());
  if (call.error) return static_cast<cudnnStatus_t>(call.error);
  return Serve(call.entry, [&](Machine& machine) {
    if (handle->device != machine.CurrentDevice()) {
      throw Misuse{CUDA_ERROR_INVALID_HANDLE, "another device's handle"};
    }
    if (plan.engine)
      machine.FindBytes(arguments.Value(CUDNN_ATTR_VARIANT_PACK_WORKSPACE), kWorkspaceBytes);
    const auto& ids = arguments.values.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const auto& pointers = arguments.values.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
    std::map<int64_t, CUdeviceptr> by_id;
    for (size_t i = 0; i < ids.size(); ++i) by_id[ids[i]] = pointers[i];
    machine.Enqueue(machine.FindStream(handle->stream),
                    {plan.code,
                     {pointers.begin(), pointers.end()},
                     by_id[plan.output_id],
                     [input = by_id[plan.input_id], wrong = call.wrong, &machine] {
                       return machine.tags[input] + wrong;
                     },
                     call.microseconds});
  });
}
