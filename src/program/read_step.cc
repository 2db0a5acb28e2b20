#include "program/read.h"

namespace ci8::saved {
namespace {

int Register(const Json& value) { return Integer(value, 0, kRegisters - 1); }

void ReadCombination(const Json& json, const Region& region, Step& step) {
  step.op = OneOf<Operator>(json.at("operator"), kOperatorNames);
  Require(step.op < Operator::kDivide || step.is_integer() == (step.op >= Operator::kBitwiseAnd),
          "an operator is for another type");
  step.swapped = json.at("swapped").get<bool>();
  if (step.op == Operator::kSelect) step.condition = Register(json.at("condition"));
  if (json.contains("number")) {
    step.scale = step.is_integer() ? Int32(json.at("number")) : double{Finite(json.at("number"))};
  } else if (json.contains("values")) {
    step.scales = ReadRange(json.at("values"), region);
    Require(step.scales.size > 0, "an operand has no values");
  } else {
    if (json.contains("tensor")) step.tensor = TensorIndex(json.at("tensor"), region);
    if (step.tensor < 0) step.saved = Register(json.at("register"));
    step.scale = Finite(json.at("scale"));
    step.zero_point = ZeroPoint(json);
    Require(!step.is_integer() || step.scale == 1, "an integer operand has a scale");
  }
}

}  // namespace

Step ReadStep(const Json& json, const Region& region) {
  using Kind = Step::Kind;
  Step step;
  step.kind = KindNamed<Kind>(json.at("kind"));
  switch (step.kind) {
    case Kind::kAffine:
      step.bias = Finite(json.at("bias"));
      [[fallthrough]];
    case Kind::kLeakyRelu:
      step.scale = Finite(json.at("scale"));
      break;
    case Kind::kChannelAffine:
    case Kind::kIntegerAffine:
      step.scales = ReadRange(json.at("scales"), region);
      step.biases = ReadRange(json.at("biases"), region);
      break;
    case Kind::kAddTensor:
    case Kind::kIntegerAddTensor:
      step.scale = step.is_integer() ? Int32(json.at("scale")) : double{Finite(json.at("scale"))};
      [[fallthrough]];
    case Kind::kMultiplyTensor:
      step.tensor = TensorIndex(json.at("tensor"), region);
      step.zero_point = ZeroPoint(json);
      break;
    case Kind::kMultiplySaved:
      step.zero_point = ZeroPoint(json);
      [[fallthrough]];
    case Kind::kSave:
      step.saved = Register(json.value("register", Json(0)));
      break;
    case Kind::kFunction:
      step.function = OneOf<MathFunction>(json.at("name"), kFunctionNames);
      break;
    case Kind::kCombine:
    case Kind::kIntegerCombine:
      ReadCombination(json, region, step);
      break;
    case Kind::kClamp:
      step.low = json.at("low").is_null() ? -INFINITY : Finite(json.at("low"));
      step.high = json.at("high").is_null() ? INFINITY : Finite(json.at("high"));
      break;
    case Kind::kIntegerLookup:
      step.table = ReadRange(json.at("table"), region);
      step.signed_table = json.at("signed").get<bool>();
      [[fallthrough]];
    case Kind::kRound:
      step.low = Integer(json.at("low"), -kMaxWindow, kMaxWindow);
      step.high = Integer(json.at("high"), -kMaxWindow, kMaxWindow);
      break;
    case Kind::kIntegerClamp:
      step.low = Int32(json.at("low"));
      step.high = Int32(json.at("high"));
      break;
    case Kind::kIntegerShift:
      step.bits = Integer(json.at("bits"), 0, 31);
      break;
    case Kind::kSigmoid:
    case Kind::kTanh:
    case Kind::kRoundAway:
    case Kind::kTruncate:
    case Kind::kRoundFloat16:
      break;
  }
  return step;
}

}  // namespace ci8::saved
