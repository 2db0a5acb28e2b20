#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "engine/workshop.h"
#include "program/open_sizes.h"
#include "tuner/assignment.h"

namespace ci8 {

// What the first call at any size of an open region runs, on one device: kernels that take the
// sizes as arguments. There is a set for each of a few amounts of work. All are compiled and
// checked together, on a small sample of the region, and stay loaded. Any thread may use it.
class AnySizeKernels {
 public:
  AnySizeKernels(const OpenRegion& open, Workshop& workshop) : open_(open), workshop_(workshop) {}

  // The set that suits the assignment. The first call makes them all. A layer that no such kernel
  // can run has no pick.
  std::vector<Pick> PicksFor(const Assignment& assignment);
  bool ready() const;

  struct Estimates {
    struct Set {
      double bytes;  // that its region and batch move
      std::string picks;
    };
    Region sample;
    std::vector<Set> sets;  // the least work first
  };
  // Needs no GPU.
  static Estimates Estimate(const OpenRegion& open, const cuda::Gpu& gpu, const Settings& settings);
  // Where a library keeps a set's picks.
  static std::string KeyOf(const Region& sample, size_t set, const cuda::Gpu& gpu);

 private:
  struct Made;
  std::shared_ptr<const Made> Make(const Assignment& assignment) const;

  const OpenRegion& open_;
  Workshop& workshop_;
  mutable std::mutex mutex_;  // guards made_; not held while they are made, which a job may pause
  std::shared_ptr<const Made> made_;
};

// Puts the tables that were made for the region's sizes on the current device.
cuda::Buffer UploadTables(Region& region);

}  // namespace ci8
