#include "engine/sized_executors.h"

#include <algorithm>

#include "support/error.h"

namespace ci8 {
namespace {

// Each has arenas of its own.
constexpr size_t kMostSizes = 16;
// Kernels read tables in whole words.
constexpr int64_t kOverread = 3;

bool IsCapturing(int device, CUstream stream) {
  if (device == Call::kHost) return false;
  const cuda::Device::Scope scope(cuda::Device::Get(device));
  CUstreamCaptureStatus status;
  CI8_CUDA(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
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
  EvictBeyond(kMostSizes - 1);
  if (Region& region = bound->region; on_gpu_ && !region.made.empty()) {
    const cuda::Device::Scope scope(cuda::Device::Get(device));
    bound->made = cuda::Upload(region.made.data(), region.made.size(), kOverread);
    region.made_on_device = bound->made.get();
  }
  bound->executor = make_executor_(bound->region);
  std::lock_guard lock(mutex_);
  return bound_.emplace_front(bound);
}

// Returns whether any went. One that is running goes when its call ends.
bool SizedExecutors::EvictBeyond(size_t kept) {
  std::list<std::shared_ptr<Bound>> evicted;  // they wait for their last runs, with no lock held
  std::lock_guard lock(mutex_);
  size_t place = 0;
  for (auto next = bound_.begin(); next != bound_.end();) {
    const auto bound = next++;
    if (place++ >= kept && !(*bound)->captured) evicted.splice(evicted.end(), bound_, bound);
  }
  return !evicted.empty();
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
    if (!EvictBeyond(0)) throw;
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
