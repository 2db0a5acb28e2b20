// Hands out a line's elements from the best down, in sorted batches that fit in shared memory.
// Histograms find where a batch ends, so the rest of the line is never sorted.
#pragma once

#include "lines.cuh"

namespace ci8 {

// An element's rank and then its index, so that no two are equal and the first of ties is larger.
// 0 stands for no element.
using Key = unsigned long long;

constexpr int BitsFor(int count) { return count <= 1 ? 0 : 1 + BitsFor(count - count / 2); }
constexpr int kIndexBits = BitsFor(kLength + 1);
constexpr unsigned kLastIndex = (1ull << kIndexBits) - 1;

inline Key KeyOf(unsigned rank, int index) { return Key(rank) << kIndexBits | kLastIndex - index; }
inline int IndexOf(Key key) { return kLastIndex - (key & kLastIndex); }

// Both zeros have one rank, and a NaN has the highest.
inline unsigned RankOf(float value) {
  const unsigned bits = value == 0 ? 0 : __float_as_uint(value);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

// KeyAt gives the key of an index. All threads of a block make each call.
template <class KeyAt>
class Ranking {
 public:
  Ranking(KeyAt key_at, int length) : key_at_(key_at), length_(length) {}

  static Key* Batch() {
    __shared__ Key keys[kThreads];
    return keys;
  }

  bool IsDone() const { return is_done_; }

  // Fills Batch, and gives its size: from `least` to `most`, unless fewer are left.
  int Next(int least, int most) {
    Key low = 1, high = ceiling_;
    int count = Collect(low, high);
    is_done_ = count <= most;
    if (!is_done_) {
      low = FloorOfBatch(low, high, least, most), high = ceiling_;
      count = Collect(low, high);
    }
    Sort(count);
    if (count) ceiling_ = Batch()[count - 1] - 1;
    return count;
  }

 private:
  // Loads come in groups, from clamped places, so that no branch keeps them from overlapping.
  template <class Visitor>
  void ForEachKey(Key low, Key high, Visitor visit) const {
    constexpr int kGroup = Min(CeilDiv(kLength, kThreads), 5);
    for (int first = threadIdx.x; first < length_; first += kGroup * kThreads) {
      Key keys[kGroup];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) keys[i] = key_at_(min(first + i * kThreads, length_ - 1));
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (first + i * kThreads < length_ && keys[i] >= low && keys[i] <= high) visit(keys[i]);
      }
    }
  }

  // Counts the keys in a range, and keeps those that fit. The range becomes that of the thread's.
  int Collect(Key& low, Key& high) const {
    __shared__ int count;
    __syncthreads();
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    Key lowest = ~0ull, highest = 0;
    ForEachKey(low, high, [&](Key key) {
      const int place = atomicAdd(&count, 1);
      if (place < kThreads) Batch()[place] = key;
      lowest = min(lowest, key), highest = max(highest, key);
    });
    low = lowest, high = highest;
    __syncthreads();
    return count;
  }

  static Key LargestInWarp(Key key) {
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) key = max(key, __shfl_xor_sync(~0u, key, lanes));
    return key;
  }

  // A key that from `least` to `most` keys reach, where more than that lie in the threads' ranges.
  Key FloorOfBatch(Key low, Key high, int least, int most) const {
    __shared__ int bins[kThreads], last_bin, above_last_bin;
    const int warp = threadIdx.x / 32, other = threadIdx.x % kWarps;
    low = LargestInWarp(~low), high = LargestInWarp(high);
    if (threadIdx.x % 32 == 0) Batch()[2 * warp] = low, Batch()[2 * warp + 1] = high;
    __syncthreads();
    low = ~LargestInWarp(Batch()[2 * other]), high = LargestInWarp(Batch()[2 * other + 1]);
    for (int above = 0; above < least; above = above_last_bin) {
      constexpr int kBinBits = BitsFor(kThreads);
      const int shift = max(64 - __clzll(high - low) - kBinBits, 0);
      bins[threadIdx.x] = 0;
      __syncthreads();
      ForEachKey(low, high, [&](Key key) { atomicAdd(&bins[(high - key) >> shift], 1); });
      __syncthreads();
      const int own = bins[threadIdx.x], in_warp = SumUpToLane(own);
      const int through = above + SumOverWarps(__shfl_sync(~0u, in_warp, 31)).x + in_warp;
      if (through > most && through - own <= most) {
        last_bin = threadIdx.x, above_last_bin = through - own;
      }
      __syncthreads();
      high -= Key(last_bin) << shift;
      low = high - min(high - low, (1ull << shift) - 1);
    }
    return high + 1;
  }

  // A bitonic sort, with a key in each thread.
  static void Sort(int count) {
    const int thread = threadIdx.x;
    Key key = thread < count ? Batch()[thread] : 0;
    for (int span = 2; span < 2 * count; span *= 2) {
      for (int distance = span / 2; distance > 0; distance /= 2) {
        Key other = 0;
        if (distance >= 32) {
          __syncthreads();
          Batch()[thread] = key;
          __syncthreads();
          other = Batch()[thread ^ distance];
        } else if (thread / 32 * 16 < count) {  // later warps hold only zeros
          other = __shfl_xor_sync(~0u, key, distance);
        } else {
          break;
        }
        if ((other > key) == (!(thread & distance) == !(thread & span))) key = other;
      }
    }
    __syncthreads();
    Batch()[thread] = key;
    __syncthreads();
  }

  const KeyAt key_at_;
  const int length_;
  Key ceiling_ = ~0ull;
  bool is_done_ = false;
};

}  // namespace ci8
