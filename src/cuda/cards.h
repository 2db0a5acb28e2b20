// What differs between NVIDIA's architectures.
#pragma once

#include <vector>

namespace ci8::cuda {

// The best instruction that we use for products of bytes. Each has those before it.
enum class Products { kDp4a, kMma, kWgmma };

struct Card {
  int architecture;     // 90 for compute capability 9.0
  const char* example;  // the card whose count of multiprocessors is given
  int multiprocessors;
  int block_kibibytes, multiprocessor_kibibytes;  // of shared memory
  int threads;                                    // that a multiprocessor holds
  Products products;
  int multiply_adds;  // of bytes, a clock on one multiprocessor; for reported floors only
  bool copies_ahead;  // cp.async
  bool starts_early;  // programmatic dependent launch
  bool has_cudnn;     // in the versions that we use
  int oldest_nvrtc, newest_cuda;  // 12080 for 12.8, and a major version or 0 for no limit
};

// The oldest first.
const std::vector<Card>& AllCards();

// An architecture with no row of its own is like the one before it. Throws if it is too old.
const Card& CardOf(int architecture);

}  // namespace ci8::cuda
