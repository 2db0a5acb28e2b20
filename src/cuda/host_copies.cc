#include "cuda/host_copies.h"

#include <algorithm>
#include <cstring>

#include "support/arithmetic.h"
#include "support/parallel.h"

namespace ci8::cuda {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;
constexpr size_t kMostChunks = 64;  // but for those that threads hold at the moment
// One thread copies about 10 GB a second, and takes as long to start as it does for a chunk.
constexpr int64_t kChunksForThread = 4, kMostThreads = 8;

Owner<void*, &DriverApi::cuMemFreeHost> AllocatePinned() {
  void* data;
  CI8_CUDA(cuMemHostAlloc, &data, kChunkBytes, 0);
  return Owner<void*, &DriverApi::cuMemFreeHost>(data);
}

}  // namespace

struct HostCopies::Chunk {
  explicit Chunk(const Device& device) : device(device) {}
  ~Chunk() {
    try {
      const Device::Scope scope(device);
      Driver().cuEventSynchronize(copied.get());
    } catch (const std::runtime_error&) {
      // At exit the driver may be gone already.
    }
  }

  const Device& device;
  const Owner<void*, &DriverApi::cuMemFreeHost> data = AllocatePinned();
  const Event copied = CreateEvent(CU_EVENT_DISABLE_TIMING);
};

std::shared_ptr<HostCopies> HostCopies::Shared() {
  static std::mutex mutex;
  static auto* known = new std::weak_ptr<HostCopies>;
  std::lock_guard lock(mutex);
  auto copies = known->lock();
  if (!copies) *known = copies = std::make_shared<HostCopies>();
  return copies;
}

std::shared_ptr<HostCopies::Chunk> HostCopies::TakeChunk(const Device& device) {
  std::unique_lock lock(mutex_);
  auto& chunks = stocks_[device.ordinal()].chunks;
  auto found = std::find_if(chunks.begin(), chunks.end(), [](const auto& chunk) {
    return Driver().cuEventQuery(chunk->copied.get()) == CUDA_SUCCESS;
  });
  if (found == chunks.end() && chunks.size() < kMostChunks) {
    lock.unlock();
    return std::make_shared<Chunk>(device);
  }
  const bool in_use = found == chunks.end();
  if (in_use) found = chunks.begin();
  const std::shared_ptr<Chunk> chunk = std::move(*found);
  chunks.erase(found);
  lock.unlock();
  if (in_use) CI8_CUDA(cuEventSynchronize, chunk->copied.get());
  return chunk;
}

void HostCopies::InChunks(int64_t bytes, const Device& device,
                          const std::function<void(Chunk&, int64_t, int64_t)>& copy) {
  const int64_t count = CeilDiv(bytes, kChunkBytes);
  auto copy_part = [&](int64_t index) {
    const Device::Scope scope(device);
    const std::shared_ptr<Chunk> chunk = TakeChunk(device);
    copy(*chunk, index * kChunkBytes, std::min(kChunkBytes, bytes - index * kChunkBytes));
    std::lock_guard lock(mutex_);
    stocks_[device.ordinal()].chunks.push_back(chunk);
  };
  ParallelFor(count, copy_part, std::clamp<int64_t>(count / kChunksForThread, 1, kMostThreads));
}

void HostCopies::Upload(CUdeviceptr to, const void* from, int64_t bytes, const Device& device,
                        CUstream stream) {
  InChunks(bytes, device, [&](Chunk& chunk, int64_t offset, int64_t size) {
    std::memcpy(chunk.data.get(), static_cast<const char*>(from) + offset, size);
    CI8_CUDA(cuMemcpyHtoDAsync, to + offset, chunk.data.get(), size, stream);
    CI8_CUDA(cuEventRecord, chunk.copied.get(), stream);
  });
}

void HostCopies::Download(void* to, CUdeviceptr from, int64_t bytes, const Device& device,
                          CUstream stream) {
  InChunks(bytes, device, [&](Chunk& chunk, int64_t offset, int64_t size) {
    CI8_CUDA(cuMemcpyDtoHAsync, chunk.data.get(), from + offset, size, stream);
    CI8_CUDA(cuEventRecord, chunk.copied.get(), stream);
    CI8_CUDA(cuEventSynchronize, chunk.copied.get());
    std::memcpy(static_cast<char*>(to) + offset, chunk.data.get(), size);
  });
}

std::shared_ptr<const Stream> HostCopies::BorrowStream(const Device& device) {
  const Device::Scope scope(device);
  std::unique_lock lock(mutex_);
  auto& idle = stocks_[device.ordinal()].streams;
  if (idle.empty()) {
    CUstream made;
    CI8_CUDA(cuStreamCreate, &made, CU_STREAM_DEFAULT);
    idle.push_back(std::make_unique<Stream>(made));
  }
  Stream* const stream = idle.back().release();
  idle.pop_back();
  lock.unlock();
  return {stream, [self = Shared(), &idle](Stream* stream) {
            std::lock_guard lock(self->mutex_);
            idle.emplace_back(stream);
          }};
}

}  // namespace ci8::cuda
