#include "tuner/quiet_gpu.h"

#include <map>

namespace ci8 {

std::shared_ptr<QuietGpu> QuietGpu::Of(const cuda::Device& device) {
  static std::mutex mutex;
  static auto* all = new std::map<int, std::weak_ptr<QuietGpu>>;
  std::lock_guard lock(mutex);
  auto gpu = (*all)[device.ordinal()].lock();
  if (!gpu) (*all)[device.ordinal()] = gpu = std::make_shared<QuietGpu>();
  return gpu;
}

double QuietGpu::Time(CUstream stream, const std::function<void()>& warm_up,
                      const std::function<void()>& timed) {
  const cuda::Event start = cuda::CreateEvent(CU_EVENT_DEFAULT);
  const cuda::Event stop = cuda::CreateEvent(CU_EVENT_DEFAULT);
  std::unique_lock timing(timing_mutex_);
  {
    std::lock_guard turn(turnstile_);
    std::lock_guard alone(enqueuing_);
    {
      std::lock_guard lock(events_mutex_);
      for (CUevent event : events_) CI8_CUDA(cuStreamWaitEvent, stream, event, 0);
    }
    warm_up();
    CI8_CUDA(cuEventRecord, start.get(), stream);
    timed();
    CI8_CUDA(cuEventRecord, stop.get(), stream);
    CI8_CUDA(cuEventRecord, timed_.get(), stream);
    timing_ = true;
  }
  const CUresult result = cuda::Driver().cuEventSynchronize(stop.get());
  timing_ = false;
  timing.unlock();
  cuda::Check(result, "cuEventSynchronize");
  float milliseconds;
  CI8_CUDA(cuEventElapsedTime, &milliseconds, start.get(), stop.get());
  return 1e3 * milliseconds;
}

QuietGpu::Runs::Runs(const cuda::Device& device) : device_(device), gpu_(Of(device)) {
  std::lock_guard lock(gpu_->events_mutex_);
  gpu_->events_.insert(finished_.get());
}

QuietGpu::Runs::~Runs() {
  try {
    const cuda::Device::Scope scope(device_);
    cuda::Driver().cuEventSynchronize(finished_.get());
  } catch (const std::runtime_error&) {
    // At exit the driver may be gone already.
  }
  std::lock_guard lock(gpu_->events_mutex_);
  gpu_->events_.erase(finished_.get());
}

void QuietGpu::Runs::Enqueue(CUstream stream, const std::function<void()>& run) {
  std::unique_lock(gpu_->turnstile_).unlock();
  std::shared_lock enqueuing(gpu_->enqueuing_);
  if (gpu_->timing_) CI8_CUDA(cuStreamWaitEvent, stream, gpu_->timed_.get(), 0);
  CI8_CUDA(cuStreamWaitEvent, stream, finished_.get(), 0);
  try {
    run();
  } catch (...) {
    cuda::Driver().cuEventRecord(finished_.get(), stream);  // some layers may be running
    throw;
  }
  CI8_CUDA(cuEventRecord, finished_.get(), stream);
}

bool QuietGpu::Runs::over() const {
  return cuda::Driver().cuEventQuery(finished_.get()) == CUDA_SUCCESS;
}

}  // namespace ci8
