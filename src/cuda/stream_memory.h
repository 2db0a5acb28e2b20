#pragma once

#include <memory>

#include "cuda/driver.h"

namespace ci8::cuda {

// Device memory that may be dropped while queued work still uses it. A dropped block serves only
// later work on the stream that it was taken for, which runs after that work. A block that was
// taken under capture stays with that graph. Any thread may use it, and blocks may outlive it.
class StreamMemory {
 public:
  struct Block {
    CUdeviceptr address;
    // False if it went to a reader on an unknown stream. It is then freed, which waits for the GPU.
    bool reusable = true;
  };

  StreamMemory();

  std::shared_ptr<Block> Take(int64_t bytes, int device, CUstream stream);

  // Frees the blocks that nothing uses, and tells whether there were any.
  bool FreeIdle();

 private:
  struct Shelves;
  std::shared_ptr<Shelves> shelves_;
};

}  // namespace ci8::cuda
