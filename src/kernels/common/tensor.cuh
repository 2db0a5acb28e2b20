// Typed access to tensors. A "row" is one pixel of one image; kernels handle V channels of a row
// at a time, where V is 4, 8 or 16.
#pragma once

#include "operators.h"
#include "params.h"
#include "sizes.cuh"
#include "weight_layout.h"

// Pascal lacks this promise, which only saves a copy.
#if FEATURE_LEVEL < 70
#undef __grid_constant__
#define __grid_constant__
#endif

namespace ci8 {

using int8 = signed char;
using uint8 = unsigned char;
using int32 = int;
using float32 = float;
using int64 = long long;
struct float16 {
  unsigned short bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsFloat = kSame<T, float32> || kSame<T, float16>;

template <bool kFirst, class A, class B>
struct Either {
  using Type = A;
};
template <class A, class B>
struct Either<false, A, B> {
  using Type = B;
};

// Between the two types that epilogues work in.
template <class To, class From>
To Convert(From value) {
  if constexpr (kSame<To, int> && kSame<From, float>) return __float2int_rn(value);
  return value;
}

// Adding this to a float below 2^22 rounds it to even, and adds the result to these bits.
constexpr float kRounder = 12582912.f;
constexpr int kRounderBits = 0x4B400000;

inline unsigned short Float16Bits(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

inline float FromFloat16Bits(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

constexpr int CeilDiv(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int Min(int a, int b) { return a < b ? a : b; }

// From Hopper on, a kernel starts while the one before it still runs. It may read constants at
// once, and must call AwaitPreviousKernel before it reads or writes any tensor.
inline void ReleaseNextKernel() {
#if FEATURE_LEVEL >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline void AwaitPreviousKernel() {
#if FEATURE_LEVEL >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// One thread of each block brings its share of the next kernel's constants into L2.
inline void PrefetchUpcoming(const KernelParams& params) {
#if FEATURE_LEVEL >= 90
  for (const Upcoming& range : params.upcoming) {
    const unsigned share = range.chunks / gridDim.x + 1;
    const int first = blockIdx.x * share, count = min(int(share), range.chunks - first);
    if (count > 0) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(range.data + 16ll * first),
                   "r"(16 * count));
    }
  }
#endif
}

inline void PrefetchToL2(const void* data) { asm volatile("prefetch.global.L2 [%0];" ::"l"(data)); }

inline unsigned SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline int64 GlobalThread() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Keeps the compiler from moving work on the values across this point, such as the wait for them.
template <class T, int N>
void Pin(T (&values)[N]) {
#pragma unroll
  for (T& value : values) {
    if constexpr (kSame<T, float>) {
      asm volatile("" : "+f"(value)::"memory");
    } else {
      asm volatile("" : "+r"(value)::"memory");
    }
  }
}

// Four products of bytes of type T and signed weights.
template <class T>
int Dot4(unsigned inputs, unsigned weights, int sum) {
  if constexpr (kSame<T, int8>) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(inputs), "r"(weights));
  } else {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(inputs), "r"(weights));
  }
  return sum;
}

// V elements in registers.
template <class T, int V>
struct Pack {
  static constexpr int kWords = V * sizeof(T) / 4;
  unsigned word[kWords];

  static Pack Load(const void* aligned) {
    Pack pack;
    if constexpr (kWords == 1) {
      pack.word[0] = *static_cast<const unsigned*>(aligned);
    } else if constexpr (kWords == 2) {
      const uint2 pair = *static_cast<const uint2*>(aligned);
      pack = {{pair.x, pair.y}};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 quad = static_cast<const uint4*>(aligned)[i / 4];
        pack.word[i] = quad.x, pack.word[i + 1] = quad.y;
        pack.word[i + 2] = quad.z, pack.word[i + 3] = quad.w;
      }
    }
    return pack;
  }

  static Pack Filled(unsigned fill) {
    Pack pack;
#pragma unroll
    for (unsigned& word : pack.word) word = fill;
    return pack;
  }

  void Store(void* aligned) const {
    if constexpr (kWords == 1) {
      *static_cast<unsigned*>(aligned) = word[0];
    } else if constexpr (kWords == 2) {
      *static_cast<uint2*>(aligned) = {word[0], word[1]};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        static_cast<uint4*>(aligned)[i / 4] = {word[i], word[i + 1], word[i + 2], word[i + 3]};
      }
    }
  }

  // Elements 4i to 4i + 3.
  Pack<T, 4> Four(int i) const {
    Pack<T, 4> four;
#pragma unroll
    for (int w = 0; w < sizeof(T); ++w) four.word[w] = word[i * sizeof(T) + w];
    return four;
  }

  void SetFour(int i, const Pack<T, 4>& four) {
#pragma unroll
    for (int w = 0; w < sizeof(T); ++w) word[i * sizeof(T) + w] = four.word[w];
  }

  // Fills element i, which must be zero, from memory.
  void Read(int i, const void* source) {
    if constexpr (sizeof(T) == 1) {
      word[i / 4] |= unsigned(*static_cast<const uint8*>(source)) << i % 4 * 8;
    } else if constexpr (sizeof(T) == 2) {
      word[i / 2] |= unsigned(*static_cast<const unsigned short*>(source)) << i % 2 * 16;
    } else {
      word[i] = *static_cast<const unsigned*>(source);
    }
  }

  void Write(int i, void* result) const {
    if constexpr (sizeof(T) == 1) {
      *static_cast<uint8*>(result) = word[i / 4] >> i % 4 * 8;
    } else if constexpr (sizeof(T) == 2) {
      *static_cast<unsigned short*>(result) = word[i / 2] >> i % 2 * 16;
    } else {
      *static_cast<unsigned*>(result) = word[i];
    }
  }

  // Element i less the zero point. A byte is placed in the mantissa of 2^23, because the
  // conversion instruction for bytes has an eighth of the throughput of an addition. dp4a puts a
  // signed one there in fewer instructions, which counts beside mma.sync.
  float Float(int i, float zero_point = 0) const {
    if constexpr (kSame<T, int8> && FEATURE_LEVEL < 90) {
      return __int_as_float(Dot4<int8>(word[i / 4], 1 << i % 4 * 8, kRounderBits)) -
             (zero_point + kRounder);
    } else if constexpr (sizeof(T) == 1) {
      constexpr unsigned kShift = kSame<T, int8> ? 0x80808080 : 0;
      const unsigned bits = __byte_perm(word[i / 4] ^ kShift, 0x4B000000, 0x7650 + i % 4);
      return __uint_as_float(bits) - (zero_point + (8388608.f + kShift % 256));
    } else if constexpr (sizeof(T) == 2) {
      return FromFloat16Bits(word[i / 2] >> i % 2 * 16);
    } else {
      return kSame<T, int32> ? float(int(word[i])) : __uint_as_float(word[i]);
    }
  }

  // Element i as a float or, from integers, as an int.
  template <class Value>
  Value Get(int i) const {
    if constexpr (kSame<Value, float>) {
      return Float(i);
    } else if constexpr (sizeof(T) == 4) {
      return word[i];
    } else {
      return T(word[i / 4] >> i % 4 * 8);
    }
  }

  // Bytes saturate.
  template <class Value>
  static Pack From(const Value (&values)[V]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 1) {
        const Value* four = values + 4 * i;
        pack.word[i] = PushBytes(four[1], four[0], PushBytes(four[3], four[2], 0));
      } else if constexpr (sizeof(T) == 2) {
        pack.word[i] = Float16Bits(values[2 * i]) | unsigned(Float16Bits(values[2 * i + 1])) << 16;
      } else {
        pack.word[i] = kSame<T, int32> ? Convert<int>(values[i]) : __float_as_int(values[i]);
      }
    }
    return pack;
  }

 private:
  template <class Value>
  static unsigned PushBytes(Value high, Value low, unsigned word) {
    const int a = Convert<int>(high), b = Convert<int>(low);
    if constexpr (FEATURE_LEVEL < 75) {
      constexpr int kLow = kSame<T, int8> ? -128 : 0;
      auto saturated = [](int value) { return min(max(value, kLow), kLow + 255); };
      word = __byte_perm(__byte_perm(saturated(b), saturated(a), 0x40), word, 0x5410);
    } else if constexpr (kSame<T, int8>) {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(a), "r"(b));
    } else {
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(a), "r"(b));
    }
    return word;
  }
};

// kNhwc is also for constants, and for slices that are not aligned.
enum Storage { kArena, kNhwc, kNchw };

// An unaligned slice at its host's end must zero the host's padding, which is Tail channels.
template <class T, Storage S, int H, int W, int C, int Pitch, int Tail = 0, bool Batched = true>
struct Tensor {
  using Element = T;
  static constexpr Storage kStorage = S;
  static constexpr auto kHeight = SizeOf<H>();
  static constexpr auto kWidth = SizeOf<W>();
  static constexpr auto kPixels = SizeOf<H, W>();
  static constexpr auto kChannels = SizeOf<C>();
  static constexpr auto kPaddedChannels = Rounded<int, 16, C>();
  static constexpr auto kPitch = SizeOf<Pitch>();

  static int64 Index(unsigned row, int channel) {
    if constexpr (S == kNchw)
      return (int64(row / kPixels) * kChannels + channel) * kPixels + row % kPixels;
    return int64(row) * kPitch + channel;
  }

  // Outside the arena there is no padding and no alignment, so tensors move by the element.
  template <int V>
  static Pack<T, V> Load(const void* data, int row, int channel) {
    const T* first = static_cast<const T*>(data) + Index(row, channel);
    if constexpr (S == kArena) return Pack<T, V>::Load(first);
    Pack<T, V> pack{};
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (channel + i < kChannels) pack.Read(i, first + i * ChannelStride());
    }
    return pack;
  }

  // For a row and channels of Result, which this tensor is broadcast to.
  template <int V, class Result>
  static Pack<T, V> LoadBroadcast(const void* data, unsigned row, int channel) {
    if (kPixels != Result::kPixels || !Batched) {
      const int y = row % Result::kPixels / Result::kWidth, x = row % Result::kWidth;
      row = Batched * (row / Result::kPixels * kPixels) + (kHeight > 1 ? y * kWidth : 0) +
            (kWidth > 1 ? x : 0);
    }
    if (kChannels == Result::kChannels) return Load<V>(data, row, channel);
    Pack<T, V> pack{};
#pragma unroll
    for (int i = 0; i < V; ++i) pack.Read(i, static_cast<const T*>(data) + Index(row, 0));
    return pack;
  }

  template <int V>
  static void Store(void* data, int row, int channel, const Pack<T, V>& pack) {
    T* first = static_cast<T*>(data) + Index(row, channel);
    if constexpr (S == kArena) return pack.Store(first);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (channel + i < kChannels) pack.Write(i, first + i * ChannelStride());
    }
#pragma unroll
    for (int i = 0; i < Tail; ++i) {
      if (channel == 0) first[kChannels + i] = T{};
    }
  }

 private:
  static int64 ChannelStride() { return S == kNchw ? kPixels : 1; }
};

// The caller's int64 values, which are int32 in registers. Only a pointwise layer has these.
template <Storage S, int H, int W, int C, int Pitch>
struct Tensor<int64, S, H, W, C, Pitch, 0, true> : Tensor<int32, S, H, W, C, Pitch> {
  using Narrow = Tensor<int32, S, H, W, C, Pitch>;

  template <int V, class T = int32>
  static Pack<T, V> Load(const void* data, int row, int channel) {
    Pack<T, V> pack{};
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (channel + i >= Narrow::kChannels) break;
      const int64 value = static_cast<const int64*>(data)[Narrow::Index(row, channel + i)];
      pack.word[i] = kSame<T, int32> ? Narrowed(value) : __float_as_int(value);
    }
    return pack;
  }

  struct AsFloats : ci8::Tensor<float32, S, H, W, C, Pitch> {
    template <int V>
    static Pack<float32, V> Load(const void* data, int row, int channel) {
      return ci8::Tensor<int64, S, H, W, C, Pitch>::template Load<V, float32>(data, row, channel);
    }
  };

  template <int V>
  static void Store(void* data, int row, int channel, const Pack<int32, V>& pack) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (channel + i >= Narrow::kChannels) break;
      static_cast<int64*>(data)[Narrow::Index(row, channel + i)] = int(pack.word[i]);
    }
  }
};

template <int Size, int Stride, int Dilation, int PadBefore, int PadAfter>
struct Axis {
  static constexpr int kStride = Stride, kDilation = Dilation;
  static constexpr auto kSize = SizeOf<Size>();
  static constexpr auto kPadBefore = SizeOf<PadBefore>();
  static constexpr auto kPadAfter = SizeOf<PadAfter>();
  static constexpr bool kPadded = PadBefore != 0 || PadAfter != 0;

  // Where on the input the window of an output position starts.
  static constexpr int Start(int position) { return position * Stride - kPadBefore; }
};

}  // namespace ci8
