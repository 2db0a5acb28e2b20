// The kinds of step and layer, and what the runtime may assume of each. The tables are switches
// with no default, so a kind or a field that is left out does not build.
#pragma once

namespace ci8 {

// docs/program-format.md gives their results.
enum class StepKind {
  kAffine,
  kChannelAffine,
  kAddTensor,
  kMultiplyTensor,
  kClamp,
  kRound,
  kLeakyRelu,
  kSigmoid,
  kTanh,
  kRoundAway,
  kTruncate,
  kRoundFloat16,
  kSave,
  kMultiplySaved,
  kIntegerAffine,
  kIntegerAddTensor,
  kIntegerShift,
  kIntegerClamp,
  kIntegerLookup,
  kFunction,
  kCombine,
  kIntegerCombine,
};

// The first four jump.
enum class MathFunction {
  kSign,
  kFloor,
  kCeil,
  kRoundEven,
  kAbs,
  kSqrt,
  kRsqrt,
  kExp,
  kLog,
  kSoftplus,
  kErf,
  kGelu,
  kGeluTanh,
  kSin,
  kCos,
  kTan,
  kAsin,
  kAcos,
  kAtan,
  kSinh,
  kCosh
};
inline constexpr const char* kFunctionNames[] = {
    "sign", "floor", "ceil",     "round_even", "abs",  "sqrt",      "rsqrt",
    "exp",  "log",   "softplus", "erf",        "gelu", "gelu_tanh", "sin",
    "cos",  "tan",   "asin",     "acos",       "atan", "sinh",      "cosh"};

// In the order of operators.h.
inline constexpr const char* kOperatorNames[] = {"replace",
                                                 "select",
                                                 "add",
                                                 "subtract",
                                                 "multiply",
                                                 "minimum",
                                                 "maximum",
                                                 "less",
                                                 "less_equal",
                                                 "equal",
                                                 "not_equal",
                                                 "divide",
                                                 "power",
                                                 "prelu",
                                                 "bitwise_and",
                                                 "bitwise_or",
                                                 "bitwise_xor",
                                                 "saturating_add",
                                                 "saturating_multiply"};

struct StepTraits {
  enum Arithmetic { kFloat, kInteger };
  // Which two of the step's numbers a kernel gets.
  enum Numbers { kNoNumbers, kScaleAndBias, kScaleAndZeroPoint, kBounds, kBits };
  // A monotonic step never lowers its result for a larger value, unless a scale is negative. So a
  // max pool can come before it.
  enum Order { kMonotonic, kUnordered };
  // What it does to an error in its value. The tuner's check allows for that.
  enum Error { kKeepsError, kScalesError, kRounds, kLooksUp, kUnboundedError };

  const char* name;  // in saved programs and in the cache's keys
  Arithmetic arithmetic;
  Numbers numbers;
  Order order;
  Error error;
};

// The name is null for a value past the last kind.
constexpr StepTraits TraitsOf(StepKind kind) {
  using K = StepKind;
  using T = StepTraits;
  // clang-format off
  switch (kind) {
    case K::kAffine:           return {"affine",             T::kFloat,   T::kScaleAndBias,      T::kMonotonic, T::kScalesError};
    case K::kChannelAffine:    return {"channel_affine",     T::kFloat,   T::kNoNumbers,         T::kMonotonic, T::kScalesError};
    case K::kAddTensor:        return {"add_tensor",         T::kFloat,   T::kScaleAndZeroPoint, T::kUnordered, T::kKeepsError};
    case K::kMultiplyTensor:   return {"multiply_tensor",    T::kFloat,   T::kScaleAndZeroPoint, T::kUnordered, T::kUnboundedError};
    case K::kClamp:            return {"clamp",              T::kFloat,   T::kBounds,            T::kMonotonic, T::kKeepsError};
    case K::kRound:            return {"round",              T::kFloat,   T::kBounds,            T::kMonotonic, T::kRounds};
    case K::kLeakyRelu:        return {"leaky_relu",         T::kFloat,   T::kScaleAndZeroPoint, T::kMonotonic, T::kUnboundedError};
    case K::kSigmoid:          return {"sigmoid",            T::kFloat,   T::kNoNumbers,         T::kMonotonic, T::kUnboundedError};
    case K::kTanh:             return {"tanh",               T::kFloat,   T::kNoNumbers,         T::kMonotonic, T::kUnboundedError};
    case K::kRoundAway:        return {"round_away",         T::kFloat,   T::kNoNumbers,         T::kMonotonic, T::kRounds};
    case K::kTruncate:         return {"truncate",           T::kFloat,   T::kNoNumbers,         T::kMonotonic, T::kRounds};
    case K::kRoundFloat16:     return {"round_float16",      T::kFloat,   T::kNoNumbers,         T::kMonotonic, T::kRounds};
    case K::kSave:             return {"save",               T::kFloat,   T::kNoNumbers,         T::kMonotonic, T::kUnboundedError};
    case K::kMultiplySaved:    return {"multiply_saved",     T::kFloat,   T::kScaleAndZeroPoint, T::kUnordered, T::kUnboundedError};
    case K::kIntegerAffine:    return {"integer_affine",     T::kInteger, T::kNoNumbers,         T::kUnordered, T::kUnboundedError};
    case K::kIntegerAddTensor: return {"integer_add_tensor", T::kInteger, T::kScaleAndZeroPoint, T::kUnordered, T::kUnboundedError};
    case K::kIntegerShift:     return {"integer_shift",      T::kInteger, T::kBits,              T::kUnordered, T::kUnboundedError};
    case K::kIntegerClamp:     return {"integer_clamp",      T::kInteger, T::kBounds,            T::kUnordered, T::kUnboundedError};
    case K::kIntegerLookup:    return {"integer_lookup",     T::kInteger, T::kBounds,            T::kUnordered, T::kLooksUp};
    case K::kFunction:         return {"function",           T::kFloat,   T::kNoNumbers,         T::kUnordered, T::kUnboundedError};
    case K::kCombine:          return {"combine",            T::kFloat,   T::kScaleAndZeroPoint, T::kUnordered, T::kUnboundedError};
    case K::kIntegerCombine:   return {"integer_combine",    T::kInteger, T::kScaleAndZeroPoint, T::kUnordered, T::kUnboundedError};
  }
  // clang-format on
  return {};
}

enum class LayerOp {
  kConv,
  kMaxPool,
  kAveragePool,
  kPointwise,
  kReshape,
  kGather,
  kInterpolate,
  kSoftmax,
  kRearrange,
  kEmbedding,
  kReduce,
  kNormalize,
  kProduct,
  kAttention,
  kBatchMax,
  kTopK,
  kFind,
  kSuppress,
};

struct LayerTraits {
  // The ops of a family share a baseline tactic.
  enum Family {
    kConvolution,
    kPooling,
    kSoftmax,
    kPerElement,
    kCopy,
    kReduction,
    kNorm,
    kProduct,
    kAttention,
    kSelection
  };
  // The field of the layer that gives the value outside its input.
  enum Outside { kZeroPoint, kFill };

  const char* name;  // in saved programs and in the cache's keys
  Family family;
  Outside outside;
};

// The name is null for a value past the last op.
constexpr LayerTraits TraitsOf(LayerOp op) {
  using O = LayerOp;
  using T = LayerTraits;
  // clang-format off
  switch (op) {
    case O::kConv:        return {"conv",         T::kConvolution, T::kZeroPoint};
    case O::kMaxPool:     return {"max_pool",     T::kPooling,     T::kZeroPoint};
    case O::kAveragePool: return {"average_pool", T::kPooling,     T::kZeroPoint};
    case O::kPointwise:   return {"pointwise",    T::kPerElement,  T::kZeroPoint};
    case O::kReshape:     return {"reshape",      T::kPerElement,  T::kZeroPoint};
    case O::kGather:      return {"gather",       T::kPerElement,  T::kFill};
    case O::kInterpolate: return {"interpolate",  T::kPerElement,  T::kZeroPoint};
    case O::kSoftmax:     return {"softmax",      T::kSoftmax,     T::kZeroPoint};
    case O::kRearrange:   return {"rearrange",    T::kCopy,        T::kFill};
    case O::kEmbedding:   return {"embedding",    T::kCopy,        T::kZeroPoint};
    case O::kReduce:      return {"reduce",       T::kReduction,   T::kZeroPoint};
    case O::kNormalize:   return {"normalize",    T::kNorm,        T::kZeroPoint};
    case O::kProduct:     return {"product",      T::kProduct,     T::kZeroPoint};
    case O::kAttention:   return {"attention",    T::kAttention,   T::kZeroPoint};
    case O::kBatchMax:    return {"batch_max",    T::kPerElement,  T::kZeroPoint};
    case O::kTopK:        return {"top_k",        T::kSelection,   T::kZeroPoint};
    case O::kFind:        return {"find",         T::kSelection,   T::kZeroPoint};
    case O::kSuppress:    return {"suppress",     T::kSelection,   T::kZeroPoint};
  }
  // clang-format on
  return {};
}

}  // namespace ci8
