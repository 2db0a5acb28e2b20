// The steps that make any elementwise expression: functions, and operators with their operands.
#pragma once

#include "functions.cuh"
#include "steps.cuh"

namespace ci8 {

template <float (*kFunction)(float)>
struct Function : Unary<float, Function<kFunction>> {
  static float Of(float value, float, float) { return kFunction(value); }
};

// An integer step's floats hold the bits of integers.
template <class T>
T FromSlot(float slot) {
  if constexpr (kSame<T, int>) return __float_as_int(slot);
  return slot;
}

// Each operand is a Step for what it loads, and has Get in place of Apply. first: the number.
template <class T>
struct NumberOperand : Step<T> {
  template <class Constants, class Operand>
  static T Get(int, const StepParams& step, const Constants&, const Operand&, const Registers&) {
    return FromSlot<T>(step.first);
  }
};

// first_array: a number for each channel.
template <class T>
struct ChannelOperand : Step<T> {
  template <int V>
  struct Constants {
    static constexpr int kFours = V / 4;
    float4 values[V / 4];
    template <class Visitor>
    void VisitFours(Visitor& visit) {
#pragma unroll
      for (int i = 0; i < V / 4; ++i) visit(values[i]);
    }
    void Load(const StepParams& step, int channel) {
#pragma unroll
      for (int i = 0; i < V / 4; ++i)
        values[i] = LoadHere(static_cast<const float*>(step.first_array) + channel + 4 * i);
    }
  };
  template <int V, class Operand>
  static T Get(int i, const StepParams&, const Constants<V>& constants, const Operand&,
               const Registers&) {
    return FromSlot<T>(ChannelAffine<T>::Lane(constants.values[i / 4], i % 4));
  }
};

// first_array: the tensor; first and second: its scale and zero point, if it is scaled.
template <class T, bool kScaled, class Source, class Result, bool kStaged>
struct TensorOperand : WithTensor<T, false, Source, Result, kStaged> {
  template <class Constants, class Operand>
  static T Get(int i, const StepParams& step, const Constants&, const Operand& operand,
               const Registers&) {
    if constexpr (!kScaled) {
      return operand.pack.template Get<T>(i);
    } else if constexpr (kSame<T, int>) {
      return operand.pack.template Get<T>(i) - __float_as_int(step.second);
    } else {
      return __fmul_rn(operand.pack.Float(i, step.second), step.first);
    }
  }
};

template <class T, bool kScaled, int kRegister>
struct SavedOperand : Step<T> {
  template <class Constants, class Operand>
  static T Get(int i, const StepParams& step, const Constants&, const Operand&,
               const Registers& registers) {
    const T saved = registers.Get<T>(kRegister, i);
    if constexpr (!kScaled) {
      return saved;
    } else if constexpr (kSame<T, int>) {
      return saved - __float_as_int(step.second);
    } else {
      return __fmul_rn(saved - step.second, step.first);
    }
  }
};

// kCondition is the register that a select looks at.
template <Operator kOperator, bool kSwapped, int kCondition, class Other>
struct Combine : Other {
  using Value = typename Other::Value;
  static constexpr bool kReadsRegisters = true;

  template <class Constants, class Operand>
  static Value Apply(Value value, int i, const StepParams& step, const Constants& constants,
                     const Operand& operand, const Registers& registers) {
    const Value other = Other::Get(i, step, constants, operand, registers);
    const Value a = kSwapped ? other : value, b = kSwapped ? value : other;
    if constexpr (kOperator == Operator::kPower) {
      return powf(a, b);
    } else {
      const bool selects = kOperator == Operator::kSelect;
      return Operate(kOperator, a, b, selects && registers.Get<float>(kCondition, i) != 0);
    }
  }
};

// Ends a chain that could turn a padded channel's 0 into an infinity or a NaN. A float convolution
// would multiply that by its zero weights, and spoil every sum.
template <int kChannels>
struct ZeroPadding : Step<float> {
  template <int V>
  struct Operand {
    int real;  // how many channels are left before the padding
    void Load(const StepParams&, int, int channel, const void*) {
      real = SizeOf<kChannels>() - channel;
    }
    Operand<4> Four(int i) const { return {real - 4 * i}; }
  };
  template <int V, class Constants>
  static float Apply(float value, int i, const StepParams&, const Constants&,
                     const Operand<V>& operand) {
    return i < operand.real ? value : 0;
  }
};

}  // namespace ci8
