#include "reference/values.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ci8::reference {
namespace {

using Kind = Step::Kind;

template <class T, class Wide>
Values Widen(const char* source, int64_t stride, int count) {
  std::vector<Wide> values(count);
  for (int i = 0; i < count; ++i) {
    T element;
    std::memcpy(&element, source + i * stride * sizeof(T), sizeof(T));
    if constexpr (sizeof(T) == 8) element = Narrowed(element);
    values[i] = element;
  }
  return Values(std::move(values));
}

// As on the GPU, NaN becomes `low`.
inline float Clamp(float value, float low, float high) {
  value = value > low ? value : low;
  return value < high ? value : high;
}

// Exact below 2^22, and unlike nearbyint it vectorizes on every x86-64.
inline float RoundToEven(float value) { return (value + 12582912.f) - 12582912.f; }

// In double precision, so that the kernels' approximations are judged against the function itself.
double Evaluate(MathFunction function, double v) {
  using F = MathFunction;
  // clang-format off
  switch (function) {
    case F::kSign:      return v > 0 ? 1 : v < 0 ? -1 : v;
    case F::kFloor:     return std::floor(v);
    case F::kCeil:      return std::ceil(v);
    case F::kRoundEven: return std::nearbyint(v);
    case F::kAbs:       return std::abs(v);
    case F::kSqrt:      return std::sqrt(v);
    case F::kRsqrt:     return 1 / std::sqrt(v);
    case F::kExp:       return std::exp(v);
    case F::kLog:       return std::log(v);
    case F::kSoftplus:  return std::fmax(v, 0) + std::log1p(std::exp(-std::abs(v)));
    case F::kErf:       return std::erf(v);
    case F::kGelu:      return v * std::erfc(-v * M_SQRT1_2) / 2;
    case F::kGeluTanh:  return v / (1 + std::exp(-2 * std::sqrt(M_2_PI) * (v + 0.044715 * v * v * v)));
    case F::kSin:       return std::sin(v);
    case F::kCos:       return std::cos(v);
    case F::kTan:       return std::tan(v);
    case F::kAsin:      return std::asin(v);
    case F::kAcos:      return std::acos(v);
    case F::kAtan:      return std::atan(v);
    case F::kSinh:      return std::sinh(v);
    case F::kCosh:      return std::cosh(v);
  }
  // clang-format on
  return v;
}

float Scaled(const Step& step, float stored) {
  return (stored - step.zero_point) * static_cast<float>(step.scale);
}

int32_t Scaled(const Step& step, int32_t stored) {
  return static_cast<uint32_t>(stored) - step.zero_point;
}

// `operand` is null unless the step reads a tensor or a register.
template <class T>
void Combine(const Step& step, const Region& region, const T* operand, const float* condition,
             int count, T* values) {
  for (int i = 0; i < count; ++i) {
    T a = values[i];
    T b = operand       ? Scaled(step, operand[i])
          : step.scales ? region.Data<T>(step.scales)[i]
                        : static_cast<T>(step.scale);
    if (step.swapped) std::swap(a, b);
    if (step.op == Operator::kPower) {
      values[i] = std::pow(a, b);
    } else {
      values[i] = Operate(step.op, a, b, condition && condition[i] != 0);
    }
  }
}

// Fused multiply-adds, so that the result has the same bits as our kernels give.
CI8_ALSO_FOR("fma")
void ApplyToFloats(const Step& step, const Region& region, const float* operand, int count,
                   float* __restrict values) {
  const float* scales = region.Data<float>(step.scales);
  const float* biases = region.Data<float>(step.biases);
  const float scale = step.scale, bias = step.bias, low = step.low, high = step.high;
  const float zero_point = step.zero_point;
#define CI8_EACH(result)            \
  for (int i = 0; i < count; ++i) { \
    const float v = values[i];      \
    values[i] = (result);           \
  }                                 \
  break
  switch (step.kind) {
    case Kind::kAffine:
      CI8_EACH(std::fma(v, scale, bias));
    case Kind::kChannelAffine:
      CI8_EACH(std::fma(v, scales[i], biases[i]));
    case Kind::kAddTensor:
      CI8_EACH(std::fma(operand[i] - zero_point, scale, v));
    case Kind::kMultiplyTensor:
    case Kind::kMultiplySaved:
      CI8_EACH(v * (operand[i] - zero_point));
    case Kind::kClamp:
      CI8_EACH(Clamp(v, low, high));
    case Kind::kRound:
      CI8_EACH(RoundToEven(Clamp(v, low, high)));
    case Kind::kLeakyRelu:
      CI8_EACH(v < 0 ? v * scale : v);
    case Kind::kSigmoid:
      CI8_EACH(1 / (1 + std::exp(-v)));
    case Kind::kTanh:
      CI8_EACH(std::tanh(v));
    case Kind::kRoundAway:
      CI8_EACH(std::round(v));
    case Kind::kTruncate:
      CI8_EACH(std::trunc(v));
    case Kind::kRoundFloat16:
      CI8_EACH(Float16::From(v));
    case Kind::kFunction:
      CI8_EACH(Evaluate(step.function, v));
    case Kind::kSave:
    case Kind::kCombine:
    case Kind::kIntegerCombine:
    // ApplyToInteger has these.
    case Kind::kIntegerAffine:
    case Kind::kIntegerAddTensor:
    case Kind::kIntegerShift:
    case Kind::kIntegerClamp:
    case Kind::kIntegerLookup:
      break;
  }
#undef CI8_EACH
}

int32_t ApplyToInteger(const Step& step, const Region& region, const int32_t* operand, int channel,
                       int32_t value) {
  switch (step.kind) {
    case Kind::kIntegerAffine:
      return value * region.Data<uint32_t>(step.scales)[channel] +
             region.Data<uint32_t>(step.biases)[channel];
    case Kind::kIntegerAddTensor:
      return value + static_cast<uint32_t>(operand[channel] - step.zero_point) *
                         static_cast<int32_t>(step.scale);
    case Kind::kIntegerShift:
      return value >> step.bits;
    case Kind::kIntegerClamp:
    case Kind::kIntegerLookup:
      break;
    // ApplyToFloats has these.
    case Kind::kAffine:
    case Kind::kChannelAffine:
    case Kind::kAddTensor:
    case Kind::kMultiplyTensor:
    case Kind::kClamp:
    case Kind::kRound:
    case Kind::kLeakyRelu:
    case Kind::kSigmoid:
    case Kind::kTanh:
    case Kind::kRoundAway:
    case Kind::kTruncate:
    case Kind::kRoundFloat16:
    case Kind::kSave:
    case Kind::kMultiplySaved:
    case Kind::kFunction:
    case Kind::kCombine:
    case Kind::kIntegerCombine:
      return value;
  }
  const int32_t clamped = std::clamp<int32_t>(value, step.low, step.high);
  if (!step.table) return clamped;
  const uint8_t entry =
      region.Data<uint8_t>(step.table)[int64_t{clamped} - static_cast<int32_t>(step.low)];
  return step.signed_table ? static_cast<int8_t>(entry) : entry;
}

}  // namespace

Values Values::Load(DType dtype, const char* source, int64_t stride, int count) {
  switch (dtype) {
    case DType::kInt8:
      return Widen<int8_t, int32_t>(source, stride, count);
    case DType::kUInt8:
      return Widen<uint8_t, int32_t>(source, stride, count);
    case DType::kInt32:
      return Widen<int32_t, int32_t>(source, stride, count);
    case DType::kInt64:
      return Widen<int64_t, int32_t>(source, stride, count);
    case DType::kFloat16:
      return Widen<Float16, float>(source, stride, count);
    case DType::kFloat32:
      break;
  }
  return Widen<float, float>(source, stride, count);
}

void Values::Store(DType dtype, char* result, int64_t stride) {
  auto store = [&, size = count()](const auto* values, auto convert) {
    auto* elements = reinterpret_cast<decltype(convert(*values))*>(result);
    for (int i = 0; i < size; ++i) elements[i * stride] = convert(values[i]);
  };
  if (dtype == DType::kInt32) return store(integers(), [](int32_t v) { return v; });
  if (dtype == DType::kInt64) return store(integers(), [](int64_t v) { return v; });
  if (dtype == DType::kFloat32) return store(floats(), [](float v) { return v; });
  if (dtype == DType::kFloat16) return store(floats(), Float16::From);
  const float low = dtype == DType::kInt8 ? -128 : 0;
  store(floats(), [low](float v) -> uint8_t {
    return static_cast<int>(RoundToEven(Clamp(v, low, low + 255)));
  });
}

float* Values::floats() {
  if (!integers_.empty()) floats_.assign(integers_.begin(), integers_.end());
  integers_.clear();
  return floats_.data();
}

int32_t* Values::integers() {
  for (double value : floats_) {
    integers_.push_back(
        std::isnan(value) ? 0 : std::clamp<double>(std::nearbyint(value), INT32_MIN, INT32_MAX));
  }
  floats_.clear();
  return integers_.data();
}

void Values::Apply(const Step& step, const Region& region, Values operand, Values condition) {
  if (step.combines()) {
    const bool given = operand.count() > 0;
    const float* chosen = condition.count() ? condition.floats() : nullptr;
    if (step.is_integer()) {
      return Combine(step, region, given ? operand.integers() : nullptr, chosen, count(),
                     integers());
    }
    return Combine(step, region, given ? operand.floats() : nullptr, chosen, count(), floats());
  }
  if (!step.is_integer()) return ApplyToFloats(step, region, operand.floats(), count(), floats());
  int32_t* values = integers();
  const int32_t* others = step.tensor >= 0 ? operand.integers() : nullptr;
  for (int c = 0; c < count(); ++c) values[c] = ApplyToInteger(step, region, others, c, values[c]);
}

}  // namespace ci8::reference
