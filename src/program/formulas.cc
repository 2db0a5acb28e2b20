#include "program/formulas.h"

#include <algorithm>
#include <cstring>

#include "program/read.h"

namespace ci8 {

// Those with no operand come first, then those with one, two and three.
enum class Formulas::Kind {
  // clang-format off
  kNumber, kSize, kIndex,
  kLookupFloat32, kLookupFloat64, kFloor, kRoundEven, kFloat32, kFloat16, kSqrt, kSin, kCos,
  kExp, kLog,
  kAdd, kMultiply, kDivide, kFloorDivide, kPower, kMinimum, kMaximum, kLess, kEqual,
  kSelect
  // clang-format on
};

namespace {

using namespace saved;

constexpr const char* kNames[] = {
    // clang-format off
    "number", "size", "index",
    "lookup_float32", "lookup_float64", "floor", "round_even", "float32", "float16", "sqrt", "sin", "cos",
    "exp", "log",
    "add", "multiply", "divide", "floor_divide", "power", "minimum", "maximum", "less", "equal",
    "select"
    // clang-format on
};
constexpr int kMaxRank = 64;
constexpr int64_t kChunk = 256;  // elements that each operation works on in one go

// NaN counts as the lowest.
double Clamped(double value, double low, double high) {
  return value > low ? std::min(value, high) : low;
}

template <class T>
double LookUp(std::string_view table, double at) {
  T entry;
  const auto index = static_cast<size_t>(Clamped(at, 0, table.size() / sizeof entry - 1));
  std::memcpy(&entry, table.data() + index * sizeof entry, sizeof entry);
  return entry;
}

template <class T>
void Put(T value, char* place) {
  std::memcpy(place, &value, sizeof value);
}

void Store(double value, DType dtype, char* place) {
  switch (dtype) {
    case DType::kInt8:
      return Put<int8_t>(Clamped(value, -128, 127), place);
    case DType::kUInt8:
      return Put<uint8_t>(Clamped(value, 0, 255), place);
    case DType::kInt32:
      return Put<int32_t>(Clamped(value, INT32_MIN, INT32_MAX), place);
    case DType::kFloat32:
      return Put<float>(value, place);
    case DType::kFloat16:
      return Put(Float16::From(value), place);
    case DType::kInt64:
      throw Damaged("a table is of int64");
  }
}

}  // namespace

Formulas::Formulas(const Json& json, size_t sizes, std::string_view constants) {
  for (const Json& entry : List(json)) {
    Operation operation{OneOf<Kind>(List(entry).at(0), kNames)};
    const Kind kind = operation.kind;
    const int operands = (kind > Kind::kIndex) + (kind >= Kind::kAdd) + (kind == Kind::kSelect);
    for (int i = 1; i <= operands; ++i) {
      operation.operands.push_back(Integer(entry.at(i), 0, static_cast<int64_t>(count()) - 1));
      operation.varies |= operations_[operation.operands.back()].varies;
    }
    if (kind == Kind::kNumber) operation.number = entry.at(1).get<double>();
    if (kind == Kind::kSize) {
      operation.number = Integer(entry.at(1), 0, static_cast<int64_t>(sizes) - 1);
    }
    if (kind == Kind::kIndex) {
      operation.number = Integer(entry.at(1), 0, kMaxRank - 1), operation.varies = true;
    }
    if (kind == Kind::kLookupFloat32 || kind == Kind::kLookupFloat64) {
      const int64_t offset = Integer(entry.at(2), 0, constants.size());
      const int64_t least = kind == Kind::kLookupFloat32 ? sizeof(float) : sizeof(double);
      operation.table =
          constants.substr(offset, Integer(entry.at(3), least, constants.size() - offset));
    }
    operations_.push_back(std::move(operation));
  }
}

inline double Formulas::Apply(const Operation& operation, double a, double b, double c) {
  switch (operation.kind) {
    case Kind::kNumber:
      return operation.number;
    case Kind::kSize:
    case Kind::kIndex:
      return 0;  // the callers know those
    case Kind::kLookupFloat32:
      return LookUp<float>(operation.table, a);
    case Kind::kLookupFloat64:
      return LookUp<double>(operation.table, a);
    case Kind::kFloor:
      return std::floor(a);
    case Kind::kRoundEven:
      return std::nearbyint(a);
    case Kind::kFloat32:
      return static_cast<float>(a);
    case Kind::kFloat16:
      return Float16::From(a);
    case Kind::kSqrt:
      return std::sqrt(a);
    case Kind::kSin:
      return std::sin(a);
    case Kind::kCos:
      return std::cos(a);
    case Kind::kExp:
      return std::exp(a);
    case Kind::kLog:
      return std::log(a);
    case Kind::kAdd:
      return a + b;
    case Kind::kMultiply:
      return a * b;
    case Kind::kDivide:
      return a / b;
    case Kind::kFloorDivide:
      return b == 0 ? 0 : std::floor(a / b);
    case Kind::kPower:
      return std::pow(a, b);
    case Kind::kMinimum:
      return std::min(a, b);
    case Kind::kMaximum:
      return std::max(a, b);
    case Kind::kLess:
      return a < b;
    case Kind::kEqual:
      return a == b;
    case Kind::kSelect:
      return a != 0 ? b : c;
  }
  return 0;
}

std::vector<double> Formulas::Evaluate(const Sizes& sizes) const {
  std::vector<double> results;
  results.reserve(count());
  for (const Operation& operation : operations_) {
    double given[3] = {};
    std::transform(operation.operands.begin(), operation.operands.end(), given,
                   [&](int operand) { return results[operand]; });
    results.push_back(operation.kind == Kind::kSize
                          ? sizes[operation.number]
                          : Apply(operation, given[0], given[1], given[2]));
  }
  return results;
}

// The operations that a result needs, with itself, in order.
std::vector<int> Formulas::Behind(int result) const {
  std::vector<bool> needed(result + 1);
  std::vector<int> found;
  needed[result] = true;
  for (int at = result; at >= 0; --at) {
    if (!needed[at]) continue;
    found.push_back(at);
    for (int operand : operations_[at].operands) needed[operand] = true;
  }
  return {found.rbegin(), found.rend()};
}

std::vector<int> Formulas::SizesIn(int result) const {
  std::vector<int> sizes;
  for (int at : Behind(result)) {
    if (operations_[at].kind == Kind::kSize) sizes.push_back(operations_[at].number);
  }
  std::sort(sizes.begin(), sizes.end());
  return sizes;
}

std::vector<int> Formulas::VaryingIn(int result) const {
  std::vector<int> varying = Behind(result);
  const auto is_scalar = [&](int at) { return !operations_[at].varies; };
  varying.erase(std::remove_if(varying.begin(), varying.end(), is_scalar), varying.end());
  return varying;
}

void Formulas::Tabulate(int result, const std::vector<double>& scalars,
                        const std::vector<int64_t>& shape, DType dtype, char* table) const {
  std::vector<std::vector<double>> lines(result + 1);
  for (int at : Behind(result)) lines[at].assign(kChunk, scalars[at]);
  std::vector<int64_t> strides(shape.size() + 1, 1);
  for (size_t axis = shape.size(); axis-- > 0;) strides[axis] = strides[axis + 1] * shape[axis];
  const std::vector<int> varying = VaryingIn(result);
  for (int64_t first = 0; first < strides[0]; first += kChunk) {
    const int64_t length = std::min(kChunk, strides[0] - first);
    for (int at : varying) {
      const Operation& operation = operations_[at];
      double* line = lines[at].data();
      if (operation.kind == Kind::kIndex) {
        const size_t axis = operation.number;
        Require(axis < shape.size(), "a table lacks an axis");
        for (int64_t i = 0; i < length; ++i)
          line[i] = (first + i) / strides[axis + 1] % shape[axis];
        continue;
      }
      const double* given[3] = {line, line, line};
      std::transform(operation.operands.begin(), operation.operands.end(), given,
                     [&](int operand) { return lines[operand].data(); });
      for (int64_t i = 0; i < length; ++i) {
        line[i] = Apply(operation, given[0][i], given[1][i], given[2][i]);
      }
    }
    for (int64_t i = 0; i < length; ++i) {
      Store(lines[result][i], dtype, table + (first + i) * SizeOf(dtype));
    }
  }
}

}  // namespace ci8
