#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/device.h"

namespace ci8::cuda {

// Copies between the host's ordinary memory and a GPU, through a bounded stock of pinned chunks.
// The driver would do that on one thread, at a fraction of the link's rate, and hold other threads'
// copies up. Any thread may use it. The stream must not be under capture.
class HostCopies {
 public:
  // One for the process, which lives for as long as anything holds it.
  static std::shared_ptr<HostCopies> Shared();

  // Both are in order with the stream's work, and return once the host's side may be reused or
  // read.
  void Upload(CUdeviceptr to, const void* from, int64_t bytes, const Device& device,
              CUstream stream);
  void Download(void* to, CUdeviceptr from, int64_t bytes, const Device& device, CUstream stream);

  // A stream on which no other caller has work, for a call whose tensors are all on the host. Like
  // those that CUDA makes by default, it is in order with the default stream.
  std::shared_ptr<const Stream> BorrowStream(const Device& device);

 private:
  struct Chunk;
  struct Stock {
    std::deque<std::shared_ptr<Chunk>> chunks;  // the first to be returned comes first
    std::vector<std::unique_ptr<Stream>> streams;
  };

  // `copy` is given a chunk, and the offset and size of its part.
  void InChunks(int64_t bytes, const Device& device,
                const std::function<void(Chunk&, int64_t, int64_t)>& copy);
  std::shared_ptr<Chunk> TakeChunk(const Device& device);

  std::mutex mutex_;  // nothing waits under it
  std::map<int, Stock> stocks_;
};

}  // namespace ci8::cuda
