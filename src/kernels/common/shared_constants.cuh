// An epilogue's constants in shared memory, for kernels that have no registers to keep them in.
// Reading them from L1 for every tile instead takes longer than the rest of the epilogue.
#pragma once

#include "epilogue.cuh"

namespace ci8 {

// What four channels need to finish their sums.
template <class Steps, bool kCorrects>
struct FourConstants {
  static constexpr int kFours = Steps::Constants::kFours + kCorrects;
  typename Steps::Constants steps;
  int4 corrections = {};  // for the input's zero point

  void Load(const KernelParams& params, const int* all_corrections, int channel) {
    steps.Load(params, channel);
    if constexpr (kCorrects)
      corrections = *reinterpret_cast<const int4*>(all_corrections + channel);
  }
  template <class Visitor>
  void VisitFours(Visitor visit) {
    steps.VisitFours(visit);
    if constexpr (kCorrects) visit(corrections);
  }

  template <class Result>
  Pack<Result, 4> Finish(const int (&sums)[4], const KernelParams& params,
                         const typename Steps::Operands& operands) const {
    const int values[4] = {sums[0] + corrections.x, sums[1] + corrections.y,
                           sums[2] + corrections.z, sums[3] + corrections.w};
    return Steps::template Apply<Result>(values, params, steps, operands);
  }
  template <class Result>
  Pack<Result, 4> Finish(const float (&sums)[4], const KernelParams& params,
                         const typename Steps::Operands& operands) const {
    return Steps::template Apply<Result>(sums, params, steps, operands);
  }
};

// The constants of slabs of channels, of which each thread of a quad has a quarter. What a quad
// reads at once lies side by side, so it meets no bank conflict.
template <class Constants, int kSlabChannels = 64>
struct SharedConstants {
  static constexpr int kOwn = kSlabChannels / 4, kSlabBytes = 4 * kSlabChannels * Constants::kFours;
  char* shared;

  // Takes `count` channels from `first` on, by as many of a block's first threads as are needed.
  // A barrier must come between this and Get.
  void Load(const KernelParams& params, const int* corrections, int first, int count,
            int padded_channels, unsigned thread = threadIdx.x) const {
    for (unsigned channel = 4 * thread; channel < count; channel += 4 * blockDim.x) {
      Constants constants;
      constants.Load(params, corrections, min(int(first + channel), padded_channels - 4));
      char* at = Place(channel / kSlabChannels, channel % kOwn / 4, channel / kOwn % 4);
      constants.VisitFours(
          [&](auto& four) { *reinterpret_cast<decltype(&four)>(at) = four, at += 64; });
    }
  }

  // For the i-th four of this thread's channels.
  Constants Get(int slab, int i) const {
    char* at = Place(slab, i, threadIdx.x % 4);
    Constants constants;
    constants.VisitFours(
        [&](auto& four) { four = *reinterpret_cast<decltype(&four)>(at), at += 64; });
    return constants;
  }

 private:
  char* Place(int slab, int i, int thread) const {
    return shared + slab * kSlabBytes + i * 64 * Constants::kFours + 16 * thread;
  }
};

}  // namespace ci8
