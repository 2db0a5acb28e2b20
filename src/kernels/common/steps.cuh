// The steps of an epilogue, as types. Each says what it reads from its StepParams.
#pragma once

#include "tensor.cuh"

namespace ci8 {

// The values that `save` steps have kept, in both types. All of it is resolved at compile time.
struct Registers {
  const float* floats[kMaxRegisters];
  const int* integers[kMaxRegisters];

  template <class T>
  T Get(int index, int i) const {
    if constexpr (kSame<T, int>) return integers[index][i];
    return floats[index][i];
  }
};

template <class T>
struct Step {
  using Value = T;
  static constexpr bool kHasTable = false, kReadsRegisters = false;
  static constexpr int kSavesTo = -1;
  template <int V>
  struct Constants {
    static constexpr int kFours = 0;
    void Load(const StepParams&, int) {}
    template <class Visitor>
    void VisitFours(Visitor&) {}
  };
  template <int V>
  struct Operand {
    void Load(const StepParams&, int, int, const void*) {}
    Operand<4> Four(int) const { return {}; }
  };
};

// A step that needs only the value and StepParams' two numbers.
template <class T, class Function>
struct Unary : Step<T> {
  template <int V, class Constants, class Operand>
  static T Apply(T value, int, const StepParams& step, const Constants&, const Operand&) {
    if constexpr (kSame<T, int>) {
      return Function::Of(value, __float_as_int(step.first), __float_as_int(step.second));
    } else {
      return Function::Of(value, step.first, step.second);
    }
  }
};

struct Affine : Unary<float, Affine> {
  static float Of(float value, float scale, float bias) { return fmaf(value, scale, bias); }
};

// A literal zero lets the compiler fold a ReLU into the conversion to bytes.
enum Bound { kUnbounded, kZero, kGiven };

// kRaised leaves kRounder in the result, for the ShiftRaised that follows.
enum Rounding { kUnrounded, kRounded, kRaised };

template <Bound kLow, Bound kHigh, Rounding kRounding>
struct Clamp : Unary<float, Clamp<kLow, kHigh, kRounding>> {
  static float Of(float value, float low, float high) {
    if (kLow != kUnbounded) value = fmaxf(value, kLow == kZero ? 0.f : low);
    if (kHigh != kUnbounded) value = fminf(value, kHigh == kZero ? 0.f : high);
    // Two additions round to even at four times the throughput of rintf.
    if (kRounding != kUnrounded) value = __fadd_rn(value, kRounder);
    return kRounding == kRounded ? __fadd_rn(value, -kRounder) : value;
  }
};

// second: a whole number to add.
struct ShiftRaised : Unary<float, ShiftRaised> {
  static float Of(float value, float, float shift) { return __fadd_rn(value, shift - kRounder); }
};

struct LeakyRelu : Unary<float, LeakyRelu> {
  static float Of(float value, float slope, float) { return value < 0 ? value * slope : value; }
};

struct Sigmoid : Unary<float, Sigmoid> {
  static float Of(float value, float, float) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value * -1.442695041f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(result + 1));
    return result;
  }
};

struct Tanh : Unary<float, Tanh> {
  static float Of(float value, float, float) { return tanhf(value); }
};

struct RoundAway : Unary<float, RoundAway> {
  static float Of(float value, float, float) { return roundf(value); }
};

struct Truncate : Unary<float, Truncate> {
  static float Of(float value, float, float) { return truncf(value); }
};

struct RoundFloat16 : Unary<float, RoundFloat16> {
  static float Of(float value, float, float) { return FromFloat16Bits(Float16Bits(value)); }
};

// Chain does its work.
template <int kRegister>
struct Save : Step<float> {
  static constexpr int kSavesTo = kRegister;
};

// second: the saved value's zero point.
template <int kRegister, bool kHasZeroPoint>
struct MultiplySaved : Step<float> {
  static constexpr bool kReadsRegisters = true;
  template <class Constants, class Operand>
  static float Apply(float value, int i, const StepParams& step, const Constants&, const Operand&,
                     const Registers& registers) {
    const float saved = registers.Get<float>(kRegister, i);
    return __fmul_rn(value, kHasZeroPoint ? saved - step.second : saved);
  }
};

struct IntegerShift : Unary<int, IntegerShift> {
  static int Of(int value, int bits, int) { return value >> bits; }
};

struct IntegerClamp : Unary<int, IntegerClamp> {
  static int Of(int value, int low, int high) { return min(max(value, low), high); }
};

// A block's copy of the table of step kIndex.
template <int kIndex>
unsigned* SharedTable() {
  __shared__ unsigned words[kMaxTableBytes / 4];
  return words;
}

// first_array: the table; first and second: the values of its ends. If Index is a byte, those are
// its own, and converting to it both rounds and clamps.
template <class Entry, class Index>
struct Lookup : Step<int> {
  static constexpr bool kHasTable = true;

  static void Copy(const StepParams& step, unsigned* table) {
    const int last = __float_as_int(step.second) - __float_as_int(step.first);
#pragma unroll 1
    for (int i = threadIdx.x; i <= last / 4; i += blockDim.x) {
      // A signed index is used as it lies in its byte, so the halves change places.
      table[kSame<Index, int8> ? i ^ 32 : i] = static_cast<const unsigned*>(step.first_array)[i];
    }
  }

  template <class Given, int V>
  static int Of(const Given (&values)[V], int i, const StepParams& step, const unsigned* table) {
    const int low = __float_as_int(step.first), high = __float_as_int(step.second);
    const Entry* entries = reinterpret_cast<const Entry*>(table);
    const Given value = values[i];
    if constexpr (sizeof(Index) == 1) {
      return entries[__byte_perm(Pack<Index, V>::From(values).word[i / 4], 0, 0x4440 + i % 4)];
    } else if constexpr (kSame<Given, int>) {
      return entries[min(max(value, low), high) - low];
    } else {
      const float rounded = __fadd_rn(fminf(fmaxf(value, low), high), kRounder);
      return entries[__float_as_int(rounded) - (kRounderBits + low)];
    }
  }
};

// Volatile, so that the compiler neither hoists it until registers spill nor sinks it below a wait.
inline float4 LoadHere(const float* constants) {
  float4 v;
  asm volatile("ld.global.nc.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(constants));
  return v;
}

// first_array: the scales; second_array: the biases.
template <class T>
struct ChannelAffine : Step<T> {
  template <int V>
  struct Constants {
    static constexpr int kFours = V / 2;
    float4 scales[V / 4], biases[V / 4];
    template <class Visitor>
    void VisitFours(Visitor& visit) {
#pragma unroll
      for (int i = 0; i < V / 4; ++i) visit(scales[i]), visit(biases[i]);
    }
    void Load(const StepParams& step, int channel) {
#pragma unroll
      for (int i = 0; i < V / 4; ++i) {
        scales[i] = LoadHere(static_cast<const float*>(step.first_array) + channel + 4 * i);
        biases[i] = LoadHere(static_cast<const float*>(step.second_array) + channel + 4 * i);
      }
    }
  };
  template <int V, class Operand>
  static T Apply(T value, int i, const StepParams&, const Constants<V>& constants, const Operand&) {
    const float scale = Lane(constants.scales[i / 4], i % 4);
    const float bias = Lane(constants.biases[i / 4], i % 4);
    if constexpr (kSame<T, int>) {
      return value * __float_as_uint(scale) + __float_as_uint(bias);
    } else {
      return fmaf(value, scale, bias);
    }
  }
  static float Lane(float4 v, int i) { return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w; }
};

// first_array: the tensor; first: its scale, if it is added; second: its zero point.
// A staged tensor is one that the kernel has already copied to shared memory.
template <class T, bool kAdds, class Source, class Result, bool kStaged>
struct WithTensor : Step<T> {
  template <int V>
  struct Operand {
    Pack<typename Source::Element, V> pack;
    void Load(const StepParams& step, int row, int channel, const void* staged) {
      pack = kStaged ? pack.Load(staged)
                     : Source::template LoadBroadcast<V, Result>(step.first_array, row, channel);
    }
    Operand<4> Four(int i) const { return {pack.Four(i)}; }
  };
  template <int V, class Constants>
  static T Apply(T value, int i, const StepParams& step, const Constants&,
                 const Operand<V>& operand) {
    if constexpr (kSame<T, int>) {
      const int other = operand.pack.template Get<int>(i) - __float_as_int(step.second);
      return value + other * __float_as_uint(step.first);
    } else {
      const float other = operand.pack.Float(i, step.second);
      return kAdds ? fmaf(other, step.first, value) : value * other;
    }
  }
};

}  // namespace ci8
