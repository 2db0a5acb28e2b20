#include "bindings/ffi_streams.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>

#include <map>
#include <utility>
#include <vector>

#include "bindings/ffi_errors.h"
#include "cuda/host_copies.h"

namespace ci8 {
namespace {

namespace ffi = tvm::ffi;
using Block = cuda::StreamMemory::Block;
using SharedMemory = std::shared_ptr<cuda::StreamMemory>;

constexpr DLDataType kByte{kDLUInt, 8, 1};
constexpr DLDevice kHost{kDLCPU, 0};

// A call that came through `Model`.
struct ModelCall {
  int device;
  // lend(bytes, addresses that are no longer in use...) gives memory of the caller's library.
  ffi::Optional<ffi::Function> lend;
  std::shared_ptr<std::vector<int64_t>> returned = std::make_shared<std::vector<int64_t>>();
  std::vector<std::weak_ptr<Block>> blocks = {};
};

thread_local ModelCall* model_call = nullptr;
thread_local std::weak_ptr<cuda::StreamMemory> workspace_memory;
thread_local std::map<void*, std::shared_ptr<Block>> workspaces;

template <class Owner>
ffi::Tensor TensorAt(void* data, Owner owner, ffi::ShapeView shape, DLDataType dtype,
                     DLDevice device) {
  struct Held {
    Owner owner;
    void AllocData(DLTensor* tensor, void* data) { tensor->data = data; }
    void FreeData(DLTensor*) {}
  };
  return ffi::Tensor::FromNDAlloc(Held{std::move(owner)}, shape, dtype, device, data);
}

char* DataOf(const ffi::Tensor& tensor) {
  return static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset();
}

int64_t BytesOf(ffi::ShapeView shape, DLDataType dtype) {
  return ffi::GetDataSize(shape.Product(), dtype);
}

std::shared_ptr<void> Borrow(ModelCall& call, int64_t bytes) {
  std::vector<ffi::AnyView> arguments{bytes};
  for (int64_t address : std::exchange(*call.returned, {})) arguments.emplace_back(address);
  ffi::Any address;
  call.lend.value().CallPacked(arguments.data(), arguments.size(), &address);
  // Only noted here: Python cannot be called while an error unwinds.
  return {cuda::Pointer(address.cast<int64_t>()), [returned = call.returned](void* data) {
            returned->push_back(reinterpret_cast<int64_t>(data));
          }};
}

ffi::Tensor EmptyOnHost(ffi::ShapeView shape, DLDataType dtype) {
  static constexpr std::align_val_t kAlignment{64};  // what TVM's kernels assume
  const std::shared_ptr<void> data(operator new(BytesOf(shape, dtype), kAlignment),
                                   [](void* data) { operator delete(data, kAlignment); });
  return TensorAt(data.get(), data, shape, dtype, kHost);
}

CUdeviceptr AddressOf(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

const cuda::Device& ForCopyWithHost(int ordinal, CUstream stream) {
  const cuda::Device& device = cuda::Device::Get(ordinal);
  const cuda::Device::Scope scope(device);
  if (cuda::IsCapturing(stream)) {
    throw UsageError(
        "this call copies between the host and the GPU, which cannot happen under CUDA graph "
        "capture: pass tensors that are on the GPU, to a model that runs no op on the host");
  }
  return device;
}

ffi::Tensor Upload(const SharedMemory& memory, const void* data, ffi::ShapeView shape,
                   DLDataType dtype, int ordinal, CUstream stream) {
  const cuda::Device& device = ForCopyWithHost(ordinal, stream);
  const ffi::Tensor tensor = EmptyOnGpu(memory, shape, dtype, ordinal, stream);
  cuda::HostCopies::Shared()->Upload(AddressOf(tensor.data_ptr()), data, BytesOf(shape, dtype),
                                     device, stream);
  return tensor;
}

void Download(const ffi::Tensor& tensor, void* data, CUstream stream) {
  cuda::HostCopies::Shared()->Download(data, AddressOf(DataOf(tensor)),
                                       BytesOf(tensor.shape(), tensor.dtype()),
                                       ForCopyWithHost(tensor.device().device_id, stream), stream);
}

// Within one GPU, on the stream in force. Both have the same count of bytes.
void CopyOnGpu(ffi::Tensor from, ffi::Tensor to) {
  if (!to.IsContiguous()) throw UsageError("the tensors of `out` must be contiguous");
  if (const int64_t bytes = BytesOf(to.shape(), to.dtype())) {
    CI8_CUDA(cuMemcpyAsync, AddressOf(DataOf(to)), AddressOf(DataOf(from)), bytes,
             CurrentStream(to.device().device_id));
  }
}

ffi::Tensor OnHost(const ffi::Tensor& tensor) {
  if (tensor.device().device_type != kDLCUDA) return tensor;
  const ffi::Tensor copy = EmptyOnHost(tensor.shape(), tensor.dtype());
  Download(tensor, copy.data_ptr(), CurrentStream(tensor.device().device_id));
  return copy;
}

void Order(CUstream first, CUstream second) {
  const cuda::Event event = cuda::CreateEvent(CU_EVENT_DISABLE_TIMING);
  CI8_CUDA(cuEventRecord, event.get(), first);
  CI8_CUDA(cuStreamWaitEvent, second, event.get(), 0);
}

CUstream AsStream(int64_t handle) { return reinterpret_cast<CUstream>(handle); }

// call(device, streams, lend, waits, function, arguments...)
//
// Runs on the first stream, in order with the others. `waits` is for libraries whose streams are
// unknown: it returns when the work is done, and never reuses the results' memory.
void CallForModel(ffi::PackedArgs arguments, ffi::Any* result) {
  ModelCall call{arguments[0].cast<int>(), arguments[2].cast<ffi::Optional<ffi::Function>>()};
  const auto streams = arguments[1].cast<ffi::Array<int64_t>>();
  const CUstream stream = AsStream(streams[0]);
  const cuda::Device::Scope scope(cuda::Device::Get(call.device));
  const bool capturing = cuda::IsCapturing(stream);
  const size_t ordered = capturing ? 0 : streams.size();

  struct InForce {
    ModelCall* outer_call;
    ~InForce() { model_call = outer_call; }
  } in_force{std::exchange(model_call, &call)};
  const StreamInForce stream_in_force(call.device, stream);

  for (size_t i = 1; i < ordered; ++i) Order(AsStream(streams[i]), stream);
  arguments[4].cast<ffi::Function>().CallPacked(arguments.Slice(5), result);
  for (size_t i = 1; i < ordered; ++i) Order(stream, AsStream(streams[i]));
  if (!arguments[3].cast<bool>() || capturing) return;
  CI8_CUDA(cuStreamSynchronize, stream);
  for (const auto& taken : call.blocks) {
    if (const auto block = taken.lock()) block->reusable = false;
  }
}

ffi::Function Stock(const std::string& name) { return ffi::Function::GetGlobalRequired(name); }

template <class Body>
ffi::Function Packed(Body body) {
  return ffi::Function::FromPacked([body](ffi::PackedArgs arguments, ffi::Any* result) {
    Translated([&] { body(arguments, result); });
  });
}

// (vm, shape, index of the device, dtype, scope). On a GPU, the storage is a tensor of ours.
ffi::Function AllocStorage(const SharedMemory& memory) {
  const auto stock = Stock("vm.builtin.alloc_storage"), view = Stock("vm.builtin.alloc_tensor");
  // Each VM looks this function up for itself, and runs on one thread at a time.
  const auto devices = std::make_shared<std::map<int64_t, DLDevice>>();
  return Packed([=](ffi::PackedArgs arguments, ffi::Any* result) {
    const auto index = arguments[2].cast<int64_t>();
    if (!devices->count(index)) {
      // The only way to learn a VM's devices without its headers.
      const ffi::Shape none{0};
      const ffi::Any storage = stock(arguments[0], none, index, kByte, "global");
      (*devices)[index] = view(storage, 0, none, kByte).cast<ffi::Tensor>().device();
    }
    const auto [type, id] = devices->at(index);
    if (type != kDLCUDA) return stock.CallPacked(arguments, result);
    *result = EmptyOnGpu(memory, arguments[1].cast<ffi::Shape>(), arguments[3].cast<DLDataType>(),
                         id, CurrentStream(id));
  });
}

// (storage, offset, shape, dtype)
ffi::Function AllocTensor(const ffi::Function& stock) {
  return Packed([=](ffi::PackedArgs arguments, ffi::Any* result) {
    const auto storage = arguments[0].as<ffi::Tensor>();
    if (!storage) return stock.CallPacked(arguments, result);
    const auto offset = arguments[1].cast<int64_t>();
    const auto shape = arguments[2].cast<ffi::Shape>();
    const auto dtype = arguments[3].cast<DLDataType>();
    if (offset + BytesOf(shape, dtype) > BytesOf(storage->shape(), storage->dtype())) {
      throw UsageError("a tensor is larger than the storage that the VM planned for it");
    }
    *result = TensorAt(DataOf(*storage) + offset, *storage, shape, dtype, storage->device());
  });
}

// (tensor, device type, device id)
ffi::Function ToDevice(const ffi::Function& stock, const SharedMemory& memory) {
  return Packed([=](ffi::PackedArgs arguments, ffi::Any* result) {
    const auto tensor = arguments[0].cast<ffi::Tensor>();
    const int from = tensor.device().device_type, to = arguments[1].cast<int>();
    // The id was fixed when the model was compiled, before its device was known.
    const int id = model_call ? model_call->device : arguments[2].cast<int>();
    if (from == kDLCUDA && to == kDLCPU) {
      *result = OnHost(tensor);
    } else if (from == kDLCPU && to == kDLCUDA) {
      *result =
          Upload(memory, DataOf(tensor), tensor.shape(), tensor.dtype(), id, CurrentStream(id));
    } else if (from == kDLCUDA && to == kDLCUDA && tensor.device().device_id == id) {
      *result = tensor;
    } else {
      stock.CallPacked(arguments, result);
    }
  });
}

// For the builtins that read a tensor's values on the host.
ffi::Function WithHostTensor(const ffi::Function& stock) {
  return Packed([=](ffi::PackedArgs arguments, ffi::Any* result) {
    const auto tensor = arguments[0].as<ffi::Tensor>();
    *result = tensor ? stock(OnHost(*tensor)) : stock(arguments[0]);
  });
}

void* (*stock_alloc_workspace)(int, int, uint64_t, int, int) = nullptr;
int (*stock_free_workspace)(int, int, void*) = nullptr;

void* AllocWorkspace(int type, int device, uint64_t bytes, int code, int bits) {
  const SharedMemory memory = type == kDLCUDA ? workspace_memory.lock() : nullptr;
  if (!memory) return stock_alloc_workspace(type, device, bytes, code, bits);
  // It throws as TVM's own does: the kernel's launcher would hide the cause of a null.
  const auto block = Translated([&] { return memory->Take(bytes, device, CurrentStream(device)); });
  return workspaces.emplace(cuda::Pointer(block->address), block).first->first;
}

int FreeWorkspace(int type, int device, void* data) {
  return type == kDLCUDA && workspaces.erase(data) ? 0 : stock_free_workspace(type, device, data);
}

template <class Function>
void ReplaceSymbol(const char* name, Function*& stock, Function* ours) {
  ffi::Module::VisitContextSymbols([&](ffi::String known, void* symbol) {
    if (known == name) stock = reinterpret_cast<Function*>(symbol);
  });
  if (stock) TVMFFIEnvModRegisterContextSymbol(name, reinterpret_cast<void*>(ours));
}

}  // namespace

CUstream CurrentStream(int device) {
  return static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, device));
}

StreamInForce::StreamInForce(int device, CUstream stream) : device_(device) {
  TVMFFIEnvSetStream(kDLCUDA, device, stream, &outer_);
}

StreamInForce::~StreamInForce() { TVMFFIEnvSetStream(kDLCUDA, device_, outer_, nullptr); }

ffi::Tensor EmptyOnGpu(const SharedMemory& memory, ffi::ShapeView shape, DLDataType dtype,
                       int device, CUstream stream) {
  const int64_t bytes = BytesOf(shape, dtype);
  std::shared_ptr<void> data;
  if (model_call && model_call->lend) {
    data = Borrow(*model_call, bytes);
  } else {
    const auto block = memory->Take(bytes, device, stream);
    if (model_call) model_call->blocks.push_back(block);
    data = {block, cuda::Pointer(block->address)};
  }
  workspace_memory = memory;
  return TensorAt(data.get(), data, shape, dtype, {kDLCUDA, device});
}

ffi::Optional<ffi::Function> FindStreamFunction(const std::string& name,
                                                const SharedMemory& memory) {
  if (name == "vm.builtin.alloc_storage") return AllocStorage(memory);
  if (name == "vm.builtin.alloc_tensor") return AllocTensor(Stock(name));
  if (name == "vm.builtin.to_device") return ToDevice(Stock(name), memory);
  if (name == "vm.builtin.tensor_to_shape" || name == "vm.builtin.read_if_cond") {
    return WithHostTensor(Stock(name));
  }
  if (name == "cudnn_int8.call") return Packed(CallForModel);
  if (name == "cudnn_int8.free") {
    // Outside the scope, freeing memory or kernels would end any capture in CUDA's global mode.
    return ffi::Function::FromTyped([](int device, ffi::Function drop) {
      Translated([&] {
        const cuda::Device::Scope scope(cuda::Device::Get(device));
        drop();
      });
    });
  }
  if (name == "cudnn_int8.copy") {
    return ffi::Function::FromTyped(
        [](ffi::Tensor from, ffi::Tensor to) { Translated([&] { CopyOnGpu(from, to); }); });
  }
  if (name == "cudnn_int8.borrow_stream") {
    // The result tells the stream's handle, and holds the stream for as long as it lives.
    return ffi::Function::FromTyped([](int device) {
      const auto stream = Translated(
          [&] { return cuda::HostCopies::Shared()->BorrowStream(cuda::Device::Get(device)); });
      return ffi::Function::FromTyped(
          [stream] { return reinterpret_cast<int64_t>(stream->get()); });
    });
  }
  if (name == "cudnn_int8.upload") {
    return ffi::Function::FromTyped(
        [memory](int64_t data, ffi::Shape shape, DLDataType dtype, int device, int64_t stream) {
          return Translated([&] {
            return Upload(memory, cuda::Pointer(data), shape, dtype, device, AsStream(stream));
          });
        });
  }
  if (name == "cudnn_int8.download") {
    return ffi::Function::FromTyped([](ffi::Tensor tensor, int64_t data, int64_t stream) {
      Translated([&] { Download(tensor, cuda::Pointer(data), AsStream(stream)); });
    });
  }
  return std::nullopt;
}

void ServeKernelWorkspaces() {
  if (stock_alloc_workspace) return;
  ReplaceSymbol("__TVMBackendAllocWorkspace", stock_alloc_workspace, AllocWorkspace);
  ReplaceSymbol("__TVMBackendFreeWorkspace", stock_free_workspace, FreeWorkspace);
}

}  // namespace ci8
