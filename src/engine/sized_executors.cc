#include "engine/sized_executors.h"

#include <algorithm>
#include <system_error>

#include "support/error.h"

namespace ci8 {
namespace {

// Each has arenas of its own.
constexpr size_t kMostSizes = 16;
constexpr size_t kMostBeingFreed = 16;

bool IsCapturing(int device, CUstream stream) {
  if (device == Call::kHost) return false;
  const cuda::Device::Scope scope(cuda::Device::Get(device));
  return cuda::IsCapturing(stream);
}

}  // namespace

std::shared_ptr<SizedExecutors::Bound> SizedExecutors::Find(const Sizes& sizes, int device) {
  std::lock_guard lock(mutex_);
  const auto found = std::find_if(bound_.begin(), bound_.end(), [&](const auto& bound) {
    return bound->sizes == sizes && bound->device == device;
  });
  if (found == bound_.end()) return nullptr;
  bound_.splice(bound_.begin(), bound_, found);
  return *found;
}

std::shared_ptr<SizedExecutors::Bound> SizedExecutors::Make(const Sizes& sizes, int device) {
  std::lock_guard making(making_mutex_);
  // The thread that this one waited for may have made the same.
  if (auto found = Find(sizes, device)) return found;
  const auto bound = std::make_shared<Bound>(Bound{sizes, device, open_.Bind(sizes)});
  MakeRoom();
  if (on_gpu_) {
    const cuda::Device::Scope scope(cuda::Device::Get(device));
    bound->made = UploadTables(bound->region);
  }
  AnySizeKernels& any_size = any_size_.try_emplace(device, open_, workshop_).first->second;
  bound->executor = std::make_unique<Executor>(bound->region, workshop_,
                                               bound->region.any_size ? &any_size : nullptr);
  std::lock_guard lock(mutex_);
  return bound_.emplace_front(bound);
}

// One that is running goes when its call ends.
std::list<std::shared_ptr<SizedExecutors::Bound>> SizedExecutors::EvictBeyond(size_t kept) {
  std::list<std::shared_ptr<Bound>> evicted;
  std::lock_guard lock(mutex_);
  size_t place = 0;
  for (auto next = bound_.begin(); next != bound_.end();) {
    const auto bound = next++;
    if (place++ >= kept && !(*bound)->captured) evicted.splice(evicted.end(), bound_, bound);
  }
  return evicted;
}

// Freeing a size waits for the GPU, and for the kernels that its tuning is compiling. So it is done
// on a thread of its own.
void SizedExecutors::MakeRoom() {
  auto evicted = EvictBeyond(kMostSizes - 1);
  if (evicted.empty() || !on_gpu_) return;
  freeing_.remove_if([](const BackgroundJob& job) { return job.ended(); });
  if (freeing_.size() == kMostBeingFreed) freeing_.pop_front();
  try {
    freeing_.emplace_back([evicted = std::move(evicted)](BackgroundJob&) {});
  } catch (const std::system_error&) {
    // There is no thread to be had, so this one has freed them.
  }
}

// Returns whether there was anything to free.
bool SizedExecutors::FreeAll() {
  std::lock_guard making(making_mutex_);
  const bool any = !EvictBeyond(0).empty() || !freeing_.empty();
  freeing_.clear();
  return any;
}

void SizedExecutors::RunOnce(const Sizes& sizes, int device, CUstream stream,
                             const MakeCall& make_call) {
  const int ordinal = device == Call::kHost ? 0 : device;
  const bool capturing = on_gpu_ && IsCapturing(device, stream);
  std::shared_ptr<Bound> bound = Find(sizes, ordinal);
  if (capturing) {
    if (!bound) {
      throw UsageError(
          "the first call at a size compiles and allocates, which cannot happen under CUDA graph "
          "capture: call the model once before capturing");
    }
    std::lock_guard lock(mutex_);
    // Another thread may have evicted it meanwhile.
    if (!std::count(bound_.begin(), bound_.end(), bound)) bound_.push_front(bound);
    bound->captured = true;
  }
  if (!bound) bound = Make(sizes, ordinal);
  Call call = make_call(bound->region);
  call.stream = stream;
  bound->executor->Run(call);
}

void SizedExecutors::Run(const Sizes& sizes, int device, CUstream stream,
                         const MakeCall& make_call) {
  try {
    RunOnce(sizes, device, stream, make_call);
  } catch (const OutOfMemory&) {
    if (!FreeAll()) throw;
    RunOnce(sizes, device, stream, make_call);
  }
}

std::vector<std::shared_ptr<Executor>> SizedExecutors::executors() {
  std::vector<std::shared_ptr<Executor>> all;
  std::lock_guard lock(mutex_);
  for (const auto& bound : bound_) all.emplace_back(bound, bound->executor.get());
  return all;
}

}  // namespace ci8
