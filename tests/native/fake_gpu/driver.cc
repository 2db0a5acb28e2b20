// The fake libcuda. Its contexts are the device's ordinal plus one.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "kernels/common/params.h"
#include "machine.h"

using namespace fake;

namespace {

constexpr int kSharedBytes = 227 * 1024;

using Body = std::function<void(Machine&)>;

// For calls that a test cannot make fail, such as those that release something.
CUresult Serve(const char* entry, const Body& body) { return Machine::Get().Serve(entry, body); }

CUresult Offer(const char* entry, const Body& body, const std::string& subject = "") {
  const int error = Announce(entry, subject).error;
  return error ? static_cast<CUresult>(error) : Serve(entry, body);
}

template <class T, class Handle>
T& Create(Machine& machine, const char* kind, Handle* handle, size_t size = 1) {
  const auto [made, object] = machine.Create<T>(kind, size);
  *handle = reinterpret_cast<Handle>(made);
  return *object;
}

Stream& NotCapturing(Stream& stream) {
  if (!stream.captured) return stream;
  stream.capture_failed = true;
  throw Misuse{CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured"};
}

Work Store(CUdeviceptr address, uint64_t tag) {
  return {nullptr, {}, address, [tag] { return tag; }};
}

// The host touches pinned memory between any two copies, so it must have waited for the first.
void NoteCopyWithHost(Machine& machine, const void* data, CUstream handle) {
  if (!machine.pinned.count(data)) return;
  Pinned& memory = machine.Find<Pinned>(machine.pinned[data]);
  if (!machine.IsOver(memory.reads)) machine.Breach("pinned memory is reused during a copy");
  Stream& stream = machine.FindStream(handle);
  memory.reads[stream.id] = stream.clock[stream.id];
}

void RequirePossible(Machine& machine, CUfunction function, unsigned blocks, unsigned threads,
                     int shared_bytes) {
  if (blocks == 0 || threads == 0 || threads > 1024 ||
      shared_bytes > machine.Find<Function>(function).most_shared_bytes) {
    throw Misuse{CUDA_ERROR_INVALID_VALUE, "an impossible launch"};
  }
}

Work KernelWork(Machine& machine, CUfunction handle, void** arguments, const Call& call) {
  const Function& function = machine.Find<Function>(handle);
  auto argument = [&](int index) { return *static_cast<CUdeviceptr*>(arguments[index]); };
  auto& tags = machine.tags;
  if (function.name == "Fill") return {function.module, {}, argument(0), [] { return 1000; }};
  if (function.name == "Pause") return {function.module};
  if (function.name == "FindLargest") return {function.module, {argument(0)}};
  if (function.name == "Compare") {
    const CUdeviceptr actual = argument(0), expected = argument(1);
    return {function.module, {actual, expected}, argument(6), [=, &tags] {
              return tags[actual] == tags[expected] ? 0 : uint64_t{1} << 40;
            }};
  }
  const auto& params = *static_cast<const ci8::KernelParams*>(arguments[0]);
  auto address = [](const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); };
  const CUdeviceptr input = address(params.input);
  Work work{function.module,
            {input, address(params.weights), address(params.corrections)},
            address(params.output),
            [input, wrong = call.wrong, &tags] { return tags[input] + wrong; },
            call.microseconds};
  for (const ci8::StepParams& step : params.steps) work.reads.push_back(address(step.first_array));
  return work;
}

// Only to the newest node.
void AddEdge(Graph& graph, CUgraphNode from, CUgraphNode to) {
  const size_t first = reinterpret_cast<size_t>(from) - 1;
  std::set<size_t>& ancestors = graph.ancestors.at(reinterpret_cast<size_t>(to) - 1);
  ancestors.insert(graph.ancestors.at(first).begin(), graph.ancestors.at(first).end());
  ancestors.insert(first);
}

bool HasRace(const Graph& graph) {
  auto spoils = [](const Work& writer, const Work& other) {
    return writer.written && (writer.written == other.written ||
                              std::count(other.reads.begin(), other.reads.end(), writer.written));
  };
  for (size_t later = 0; later < graph.ancestors.size(); ++later) {
    for (size_t earlier = 0; earlier < later; ++earlier) {
      const Work &a = graph.nodes[earlier], &b = graph.nodes[later];
      if (!graph.ancestors[later].count(earlier) && (spoils(a, b) || spoils(b, a))) return true;
    }
  }
  return false;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult result, const char** text) {
  thread_local std::string described;
  described = "fake error " + std::to_string(result);
  return *text = described.c_str(), CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return *count = kDevices, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

// Device 0 is a Hopper, and device 1 an Ampere.
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return std::snprintf(name, size, "Fake %s", device ? "A100" : "H100"), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
  const std::map<CUdevice_attribute, int> values{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device ? 8 : 9},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, kSharedBytes},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, kSharedBytes + 1024},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2'600'000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 2'000'000}};
  *value = values.count(name) ? values.at(name) : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return Offer("cuDevicePrimaryCtxRetain",
               [&](Machine&) { *context = reinterpret_cast<CUcontext>(device + 1); });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  const std::vector<int>& devices = ThisThread().devices;
  *context = reinterpret_cast<CUcontext>(devices.empty() ? 0 : devices.back() + 1);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return Serve("cuCtxPushCurrent", [&](Machine&) {
    const uintptr_t device = reinterpret_cast<uintptr_t>(context) - 1;
    if (device >= kDevices) throw Misuse{CUDA_ERROR_INVALID_CONTEXT, "no such context"};
    ThisThread().devices.push_back(device);
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return Serve("cuCtxPopCurrent", [&](Machine& machine) {
    *context = reinterpret_cast<CUcontext>(machine.CurrentDevice() + 1);
    ThisThread().devices.pop_back();
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return Offer(
      "cuMemAlloc",
      [&](Machine& machine) {
        machine.RequireSafeBesideCaptures();
        if (size == 0) throw Misuse{CUDA_ERROR_INVALID_VALUE, "no bytes"};
        Create<Allocation>(machine, "memory", address, size).size = size;
      },
      std::to_string(size) + " bytes");
}

CUresult cuMemFree(CUdeviceptr address) {
  return Serve("cuMemFree", [&](Machine& machine) {
    machine.RequireSafeBesideCaptures();
    machine.Destroy<Allocation>(reinterpret_cast<void*>(address));
  });
}

CUresult cuMemHostAlloc(void** data, size_t size, unsigned) {
  return Offer("cuMemHostAlloc", [&](Machine& machine) {
    machine.RequireSafeBesideCaptures();
    void* handle;
    Pinned& made = Create<Pinned>(machine, "pinned memory", &handle);
    made.bytes.resize(size);
    machine.pinned[*data = made.bytes.data()] = handle;
  });
}

CUresult cuMemFreeHost(void* data) {
  return Serve("cuMemFreeHost", [&](Machine& machine) {
    machine.RequireSafeBesideCaptures();
    machine.Destroy<Pinned>(machine.pinned.extract(data).mapped());
  });
}

// Copies carry their first eight bytes, which are the tag.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return Offer("cuMemcpyHtoDAsync", [&](Machine& machine) {
    uint64_t tag = 0;
    std::memcpy(&tag, from, std::min(size, sizeof tag));
    machine.FindBytes(to, size);
    machine.Enqueue(machine.FindStream(stream), Store(to, tag));
    NoteCopyWithHost(machine, from, stream);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return Offer("cuMemcpyDtoHAsync", [&](Machine& machine) {
    machine.FindBytes(from, size);
    machine.Enqueue(NotCapturing(machine.FindStream(stream)), {nullptr, {from}});
    NoteCopyWithHost(machine, to, stream);
    std::memset(to, 0, size);
    std::memcpy(to, &machine.tags[from], std::min(size, sizeof(uint64_t)));
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return Offer("cuMemcpyAsync", [&](Machine& machine) {
    machine.FindBytes(from, size);
    machine.FindBytes(to, size);
    machine.Enqueue(machine.FindStream(stream),
                    {nullptr, {from}, to, [from, &machine] { return machine.tags[from]; }});
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
  return Offer("cuMemsetD8Async", [&](Machine& machine) {
    machine.FindBytes(to, size);
    machine.Enqueue(machine.FindStream(stream), Store(to, byte * 0x0101010101010101u));
  });
}

// No stream waits for the default one, whatever its flags.
CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return Offer("cuStreamCreate",
               [&](Machine& machine) { Create<Stream>(machine, "stream", stream); });
}

CUresult cuStreamDestroy(CUstream stream) {
  return Serve("cuStreamDestroy", [&](Machine& machine) {
    NotCapturing(machine.Find<Stream>(stream));
    machine.Destroy<Stream>(stream);
  });
}

// Like the real one, it reports a kernel's fault only after it has waited.
CUresult cuStreamSynchronize(CUstream stream) {
  const CUresult result = Serve("cuStreamSynchronize", [&](Machine& machine) {
    machine.RequireSafeBesideCaptures();
    machine.HostWaitsFor(NotCapturing(machine.FindStream(stream)).clock);
  });
  return result ? result : static_cast<CUresult>(Announce("cuStreamSynchronize").error);
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
  return Offer("cuStreamWaitEvent", [&](Machine& machine) {
    Stream& stream = NotCapturing(machine.FindStream(handle));
    const Event& awaited = machine.Find<Event>(event);
    Machine::Merge(stream.clock, awaited.clock);
    stream.microseconds = std::max(stream.microseconds, awaited.microseconds);
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return Offer("cuStreamBeginCapture", [&](Machine& machine) {
    Stream& stream = NotCapturing(machine.Find<Stream>(handle));
    stream.captured = machine.Create<Graph>("graph").second;
    stream.capture_mode = mode;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return Serve("cuStreamEndCapture", [&](Machine& machine) {
    Stream& stream = machine.Find<Stream>(handle);
    const Graph* captured = std::exchange(stream.captured, nullptr);
    *graph = nullptr;
    if (!captured) throw Misuse{CUDA_ERROR_ILLEGAL_STATE, "there is no capture"};
    if (std::exchange(stream.capture_failed, false)) {
      machine.Destroy<Graph>(reinterpret_cast<CUgraph>(captured->id));
      throw Misuse{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was spoiled"};
    }
    *graph = reinterpret_cast<CUgraph>(captured->id);
  });
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** nodes, const CUgraphEdgeData**,
                                size_t* count) {
  return Serve("cuStreamGetCaptureInfo", [&](Machine& machine) {
    const Graph* captured = machine.FindStream(stream).captured;
    *status = captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    if (!captured) return;
    if (id) *id = captured->id;
    if (graph) *graph = reinterpret_cast<CUgraph>(captured->id);
    if (nodes) *nodes = &ThisThread().newest_node;
    if (count) *count = 1;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return Serve("cuStreamGetId",
               [&](Machine& machine) { *id = NotCapturing(machine.FindStream(stream)).id; });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, ThisThread().capture_mode), CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return Offer("cuEventCreate", [&](Machine& machine) { Create<Event>(machine, "event", event); });
}

CUresult cuEventDestroy(CUevent event) {
  return Serve("cuEventDestroy", [&](Machine& machine) { machine.Destroy<Event>(event); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return Serve("cuEventRecord", [&](Machine& machine) {
    const Stream& source = NotCapturing(machine.FindStream(stream));
    Event& event = machine.Find<Event>(handle);
    event.clock = source.clock;
    event.microseconds = source.microseconds;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return Serve("cuEventSynchronize", [&](Machine& machine) {
    machine.RequireSafeBesideCaptures();
    machine.HostWaitsFor(machine.Find<Event>(event).clock);
  });
}

CUresult cuEventQuery(CUevent event) {
  bool over = false;
  const CUresult result = Serve("cuEventQuery", [&](Machine& machine) {
    machine.RequireSafeBesideCaptures();
    over = machine.IsOver(machine.Find<Event>(event).clock);
  });
  return result || over ? result : CUDA_ERROR_NOT_READY;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  return Offer("cuEventElapsedTime", [&](Machine& machine) {
    *milliseconds =
        (machine.Find<Event>(stop).microseconds - machine.Find<Event>(start).microseconds) / 1e3;
  });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return Offer("cuGraphCreate", [&](Machine& machine) { Create<Graph>(machine, "graph", graph); });
}

// Graphs are chains. To a test's rules, adding a kernel is a launch, as it is under capture.
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph handle, const CUgraphNode* after,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* params) {
  const Call call = Announce("cuLaunchKernelEx", Machine::Get().SourceOf(params->func));
  if (call.error) return static_cast<CUresult>(call.error);
  return Serve("cuGraphAddKernelNode", [&](Machine& machine) {
    RequirePossible(machine, params->func, params->gridDimX, params->blockDimX,
                    params->sharedMemBytes);
    Graph& graph = machine.Find<Graph>(handle);
    graph.ancestors.emplace_back();
    graph.nodes.push_back(KernelWork(machine, params->func, params->kernelParams, call));
    *node = reinterpret_cast<CUgraphNode>(graph.nodes.size());
    for (size_t i = 0; i < count; ++i) AddEdge(graph, after[i], *node);
  });
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData*, size_t count) {
  return Serve("cuGraphAddDependencies", [&](Machine& machine) {
    for (size_t i = 0; i < count; ++i) AddEdge(machine.Find<Graph>(graph), from[i], to[i]);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return Serve("cuGraphDestroy", [&](Machine& machine) { machine.Destroy<Graph>(graph); });
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return Offer("cuGraphInstantiate", [&](Machine& machine) {
    const Graph& source = machine.Find<Graph>(graph);
    if (HasRace(source)) machine.Breach("two nodes of a graph race");
    Graph& made = Create<Graph>(machine, "executable graph", executable);
    made.nodes = source.nodes;
    made.user_objects = source.user_objects;
  });
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  return Offer("cuGraphLaunch", [&](Machine& machine) {
    for (const Work& node : machine.Find<Graph>(graph).nodes) {
      machine.Enqueue(NotCapturing(machine.FindStream(stream)), node);
    }
  });
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  return Serve("cuGraphExecDestroy", [&](Machine& machine) { machine.Destroy<Graph>(graph); });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned,
                            unsigned) {
  return Offer("cuUserObjectCreate", [&](Machine& machine) {
    Create<UserObject>(machine, "user object", object).reference.reset(data, destroy);
  });
}

// Only as a move of the object's one reference.
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
  return Serve("cuGraphRetainUserObject", [&](Machine& machine) {
    machine.Find<Graph>(graph).user_objects.push_back(machine.Find<UserObject>(object).reference);
    machine.Destroy<UserObject>(object);
  });
}

// A node's handle is its place in the graph, from 1.
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode handle,
                                        const CUDA_KERNEL_NODE_PARAMS* params) {
  const Call call =
      Announce("cuGraphExecKernelNodeSetParams", Machine::Get().SourceOf(params->func));
  if (call.error) return static_cast<CUresult>(call.error);
  return Serve(call.entry, [&](Machine& machine) {
    std::vector<Work>& nodes = machine.Find<Graph>(graph).nodes;
    const size_t place = reinterpret_cast<uintptr_t>(handle) - 1;
    const Work work = KernelWork(machine, params->func, params->kernelParams, call);
    if (place >= nodes.size() || nodes[place].code != work.code) {
      throw Misuse{CUDA_ERROR_INVALID_VALUE, "the node is not this kernel's"};
    }
    nodes[place] = work;
  });
}

// The fake NVRTC's cubins are their source.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const char* source = static_cast<const char*>(image);
  return Offer(
      "cuModuleLoadData",
      [&](Machine& machine) {
        machine.RequireSafeBesideCaptures();
        Create<Module>(machine, "module", module).source = source;
      },
      source);
}

CUresult cuModuleUnload(CUmodule module) {
  return Serve("cuModuleUnload", [&](Machine& machine) {
    machine.RequireSafeBesideCaptures();
    for (CUfunction function : machine.Find<Module>(module).functions)
      machine.Destroy<Function>(function);
    machine.Destroy<Module>(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module, const char* name) {
  return Offer("cuModuleGetFunction", [&](Machine& machine) {
    Module& owner = machine.Find<Module>(module);
    Function& function = Create<Function>(machine, "function", handle);
    function.module = module;
    function.name = name;
    owner.functions.push_back(*handle);
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
  return Serve("cuFuncSetAttribute", [&](Machine& machine) {
    if (name != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
    if (value > kSharedBytes) throw Misuse{CUDA_ERROR_INVALID_VALUE, "too much shared memory"};
    machine.Find<Function>(function).most_shared_bytes = value;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) {
  return *value = 0, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int threads,
                                                     size_t shared_bytes) {
  *blocks = std::min<int>(2048 / threads, (kSharedBytes + 1024) / (shared_bytes + 1024));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const Call call = Announce("cuLaunchKernelEx", Machine::Get().SourceOf(function));
  if (call.error) return static_cast<CUresult>(call.error);
  return Serve(call.entry, [&](Machine& machine) {
    RequirePossible(machine, function, config->gridDimX, config->blockDimX, config->sharedMemBytes);
    machine.Enqueue(machine.FindStream(config->hStream),
                    KernelWork(machine, function, arguments, call));
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                 const cuuint64_t*, const cuuint64_t*, const int*, const int*,
                                 cuuint32_t, cuuint32_t, const cuuint32_t*, CUtensorMapInterleave,
                                 CUtensorMapSwizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}
