#include "jit/source_builder.h"

#include <algorithm>
#include <cctype>
#include <cmath>

#include "kernels/common/params.h"
#include "program/view.h"
#include "support/error.h"

namespace ci8 {
namespace {

// An open size stands as $name=value$, until Append gives it a place among the arguments.
template <class Name>
std::string Size(int64_t value, Name name) {
  return name ? Concat("$", name, "=", value, "$") : Concat(value);
}

std::string TypeOf(const Tensor& tensor) {
  const char* storage = tensor.aligned()                   ? "kArena"
                        : tensor.storage == Storage::kNchw ? "kNchw"
                                                           : "kNhwc";
  const int tail =
      !tensor.aligned() && tensor.ends_host() ? tensor.pitch() - tensor.host_channels : 0;
  return Concat("Tensor<", NameOf(tensor.dtype), ", ", storage, ", ",
                Size(tensor.height, tensor.open.height), ", ",
                Size(tensor.width, tensor.open.width), ", ",
                Size(tensor.channels, tensor.open.channels), ", ",
                Size(tensor.pitch(), tensor.open.pitch), ", ", tail, ", ", tensor.batched, ">");
}

std::string TypeOf(const Axis& axis) {
  return Concat("Axis<", Size(axis.size, axis.open.size), ", ", axis.stride, ", ", axis.dilation,
                ", ", Size(axis.pad_before, axis.open.pad_before), ", ",
                Size(axis.pad_after, axis.open.pad_after), ">");
}

std::string TypeOf(const Region& region, const View& view, size_t index) {
  Tensor tensor = region.tensors[view.tensor];
  // Such a constant lies as an arena tensor does, so it can be read in vectors.
  if (tensor.storage == Storage::kConstant && tensor.channels % kChannelAlignment == 0 &&
      !tensor.open.channels) {
    tensor.storage = Storage::kArena;
  }
  std::string type =
      Concat("View<", index, ", ", TypeOf(tensor), ", ", tensor.batched, ", ",
             Size(view.pixel, view.open.pixel), ", ", Size(view.channel, view.open.channel), ", ",
             Size(view.pixel_table.table, view.pixel_table.open.table));
  for (size_t axis = 0; axis < view.axes.size(); ++axis) {
    type += Concat(", ViewAxis<", RunLength(region, view, axis));
    for (const auto& [size, pixel, channel, table, open] : view.axes[axis]) {
      type += Concat(", Mode<", Size(size, open.size), ", ", Size(pixel, open.pixel), ", ",
                     Size(channel, open.channel), ", ", Size(table, open.table), ">");
    }
    type += ">";
  }
  return type + ">";
}

const char* BoundOf(float at) {
  constexpr const char* kNames[] = {"kUnbounded", "kZero", "kGiven"};
  return kNames[static_cast<int>(KindOfBound(at))];
}

std::string ClampType(const char* low, const char* high, const char* rounding) {
  return Concat("Clamp<", low, ", ", high, ", ", rounding, ">");
}

// Whether it can make an infinity or a NaN of a modest number.
bool MayOverflow(const Step& step) {
  if (step.kind == Step::Kind::kCombine) return step.op != Operator::kPrelu;
  return step.kind == Step::Kind::kFunction && step.function != MathFunction::kGelu &&
         step.function != MathFunction::kGeluTanh;
}

bool MayMeetNan(const SourceBuilder::Steps& chain) {
  for (const Step& step : chain.steps) {
    if (step.tensor >= 0 && IsFloat(chain.region.tensors[step.tensor].dtype)) return true;
    if (MayOverflow(step)) return true;
  }
  return IsFloat(chain.from);
}

// Whether a step rounds, and the next adds a whole number.
bool IsShiftedRound(const SourceBuilder::Steps& chain, size_t index) {
  if (index + 1 >= chain.steps.size() || chain.steps[index].kind != Step::Kind::kRound)
    return false;
  const Step& next = chain.steps[index + 1];
  return next.kind == Step::Kind::kAffine && next.scale == 1 && std::abs(next.bias) <= 1 << 20 &&
         next.bias == std::rint(next.bias);
}

// A store to bytes rounds and saturates by itself, so a rounding that only a shift may follow needs
// no bound that the store has too. The low bound stays where a NaN could arrive, since it decides
// what a NaN becomes.
std::string RoundType(const SourceBuilder::Steps& chain, size_t index) {
  const Step &step = chain.steps[index], &last = chain.steps.back();
  const bool shifted = IsShiftedRound(chain, index);
  if (SizeOf(chain.to.dtype) != 1 || index + 1 + shifted != chain.steps.size()) {
    return ClampType(BoundOf(step.low), BoundOf(step.high), shifted ? "kRaised" : "kRounded");
  }
  const double lowest = (chain.to.dtype == DType::kInt8 ? -128 : 0) - (shifted ? last.bias : 0);
  const bool needs_low = step.low > lowest || MayMeetNan(chain);
  // CUDA 13.0 folds a literal ReLU into a conversion to uint8, and Hopper has no such instruction.
  const char* low = chain.to.dtype == DType::kUInt8 ? "kGiven" : BoundOf(step.low);
  return ClampType(needs_low ? low : "kUnbounded",
                   step.high < lowest + 255 ? BoundOf(step.high) : "kUnbounded",
                   shifted ? "kRaised" : "kUnrounded");
}

// "leaky_relu" is the type LeakyRelu.
std::string CamelCase(const std::string& name) {
  std::string type;
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] != '_') type += i == 0 || name[i - 1] == '_' ? std::toupper(name[i]) : name[i];
  }
  return type;
}

std::string OperandType(const SourceBuilder::Steps& chain, int index) {
  const Step& step = chain.steps[index];
  const char* value = step.is_integer() ? "int" : "float";
  const bool scaled = step.zero_point != 0 || step.scale != 1;
  if (step.tensor >= 0) {
    return Concat("TensorOperand<", value, ", ", scaled, ", ",
                  TypeOf(chain.region.tensors[step.tensor]), ", ", TypeOf(chain.to), ", ",
                  index == chain.staged_step, ">");
  }
  if (step.saved >= 0) return Concat("SavedOperand<", value, ", ", scaled, ", ", step.saved, ">");
  return Concat(step.scales ? "ChannelOperand<" : "NumberOperand<", value, ">");
}

std::string LookupType(const Step& step) {
  const bool of_bytes = step.high - step.low == 255 && (step.low == 0 || step.low == -128);
  return Concat("Lookup<", step.signed_table ? "int8" : "uint8", ", ",
                !of_bytes  ? "int32"
                : step.low ? "int8"
                           : "uint8",
                ">");
}

std::string StepType(const SourceBuilder::Steps& chain, int index) {
  using Kind = Step::Kind;
  const Step& step = chain.steps[index];
  const char* value = step.is_integer() ? "int" : "float";
  if (step.combines()) {
    return Concat("Combine<Operator::k", CamelCase(step.name()), ", ", step.swapped, ", ",
                  step.condition, ", ", OperandType(chain, index), ">");
  }
  if (step.kind == Kind::kFunction) {
    const bool finite = step.function == MathFunction::kGelu && !MayMeetNan(chain);
    return Concat("Function<math::", CamelCase(step.name()), finite ? "OfFinite>" : ">");
  }
  if (step.kind == Kind::kMultiplySaved) {
    return Concat("MultiplySaved<", step.saved, ", ", step.zero_point != 0, ">");
  }
  if (index > 0 && IsShiftedRound(chain, index - 1)) return "ShiftRaised";
  if (step.saved >= 0) return Concat(CamelCase(step.name()), "<", step.saved, ">");
  if (step.scales) return Concat("ChannelAffine<", value, ">");
  if (step.table) return LookupType(step);
  if (step.tensor >= 0) {
    return Concat("WithTensor<", value, ", ", step.kind != Kind::kMultiplyTensor, ", ",
                  TypeOf(chain.region.tensors[step.tensor]), ", ", TypeOf(chain.to), ", ",
                  index == chain.staged_step, ">");
  }
  if (step.kind == Kind::kRound) return RoundType(chain, index);
  if (step.kind == Kind::kClamp)
    return ClampType(BoundOf(step.low), BoundOf(step.high), "kUnrounded");
  return CamelCase(step.name());
}

}  // namespace

Bound KindOfBound(float at) {
  return std::isinf(at) ? Bound::kUnbounded : at == 0 ? Bound::kZero : Bound::kGiven;
}

SourceBuilder& SourceBuilder::Define(const char* name, int64_t value) {
  return Append(Concat("constexpr int ", name, " = ", value, ";"));
}

SourceBuilder& SourceBuilder::DefineSize(const char* name, int64_t value, bool open) {
  if (!open) return Define(name, value);
  return Append(Concat("constexpr auto ", name, " = SizeOf<", Size(value, name), ">();"));
}

SourceBuilder& SourceBuilder::Define(const char* alias, const Tensor& tensor) {
  return Append(Concat("using ", alias, " = ", TypeOf(tensor), ";"));
}

SourceBuilder& SourceBuilder::Define(const Window& window) {
  return Append(
      Concat("using WindowY = ", TypeOf(window.y), ";\nusing WindowX = ", TypeOf(window.x), ";"));
}

SourceBuilder& SourceBuilder::Define(const Knobs& knobs) {
  Append("namespace knob {");
  for (const auto& [name, value] : knobs) Define(name.c_str(), value);
  return Append("}");
}

SourceBuilder& SourceBuilder::Define(const WeightLayout& layout) {
  const auto& [order, filters, padded, per_group, depth, height, width, tap_depth, last] = layout;
  return Append(Concat("constexpr WeightLayout Layout() { return {", order, ", ", filters, ", ",
                       padded, ", ", per_group, ", ", depth, ", ", height, ", ", width, ", ",
                       tap_depth, ", ", last, "}; }"));
}

SourceBuilder& SourceBuilder::Define(const char* alias, const Steps& chain) {
  std::string types;
  for (size_t i = 0; i < chain.steps.size(); ++i) types += ", " + StepType(chain, i);
  if (IsFloat(chain.to.dtype) &&
      (chain.to.open.channels || chain.to.channels % kChannelAlignment) &&
      std::any_of(chain.steps.begin(), chain.steps.end(), MayOverflow)) {
    types += Concat(", ZeroPadding<", Size(chain.to.channels, chain.to.open.channels), ">");
  }
  return Append(
      Concat("template <int V> using ", alias, " = Chain<V, ", chain.first_param, types, ">;"));
}

SourceBuilder& SourceBuilder::DefineLayer(const Region& region, const Layer& layer,
                                          int staged_step) {
  const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
  return Define("Input", input)
      .Define("Output", output)
      .Define(layer.window)
      .Define("kHasZeroPoint", layer.zero_point != 0)
      .Define("Epilogue", {region, layer.epilogue, input.dtype, output, 0, staged_step});
}

SourceBuilder& SourceBuilder::DefineViews(const Region& region, const Layer& layer) {
  Append("}\n#include \"view.cuh\"\nnamespace ci8 {");
  std::string names;
  for (size_t i = 0; i < layer.views.size(); ++i) {
    Append(Concat("using View", i, " = ", TypeOf(region, layer.views[i], i), ";"));
    names += Concat(i ? ", View" : "View", i);
  }
  if (layer.result.tensor >= 0) {
    Append(Concat("using ResultView = ", TypeOf(region, layer.result, kMaxViews), ";"));
  }
  return Append(Concat("using Views = ViewList<", names, ">;"));
}

// Any that find no room stay constants.
std::string SourceBuilder::Argument(const std::string& name, int value) {
  const size_t index =
      std::find(size_names_.begin(), size_names_.end(), name) - size_names_.begin();
  if (index == kMaxKernelSizes) return Concat(value);
  if (index == sizes_.size()) size_names_.push_back(name), sizes_.push_back(value);
  return Concat("kOpen + ", index);
}

SourceBuilder& SourceBuilder::Append(const std::string& code) {
  size_t done = 0;
  for (size_t start; (start = code.find('$', done)) != code.npos;) {
    const size_t equals = code.find('=', start), end = code.find('$', equals);
    text_ += code.substr(done, start - done);
    text_ += Argument(code.substr(start, equals - start), std::atoi(&code[equals + 1]));
    done = end + 1;
  }
  text_ += code.substr(done) + "\n";
  return *this;
}

std::string SourceBuilder::Build(const std::string& file, int feature_level) const {
  return Concat(sizes_.empty() ? "" : "#define HAS_OPEN_SIZES\n", "#define FEATURE_LEVEL ",
                feature_level, "\n#define KERNEL_NAME ", file,
                "\n#include \"epilogue.cuh\"\nnamespace ci8 {\n", text_, "}\n#include \"", file,
                ".cu\"\n");
}

}  // namespace ci8
