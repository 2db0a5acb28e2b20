// Reads the fields of a saved header. Each number's range is checked as it is read; validate.h
// checks that they agree with each other.
#pragma once

#include <cmath>
#include <nlohmann/json.hpp>

#include "program/validate.h"

namespace ci8::saved {

using Json = nlohmann::json;

constexpr int64_t kMaxExtent = 1 << 24;
constexpr int64_t kMaxWindow = 1 << 15;
constexpr int64_t kConstantAlignment = 256;

inline int64_t Integer(const Json& value, int64_t low, int64_t high) {
  Require(value.is_number_integer() && value >= low && value <= high, "a number is out of range");
  return value.get<int64_t>();
}

inline int32_t Int32(const Json& value) { return Integer(value, INT32_MIN, INT32_MAX); }
inline int ZeroPoint(const Json& json) { return Integer(json.at("zero_point"), -128, 255); }

inline float Finite(const Json& value) {
  const double number = value.get<double>();
  Require(std::abs(number) <= std::numeric_limits<float>::max(), "a factor is not finite");
  return static_cast<float>(number);
}

inline const Json& List(const Json& value) {
  Require(value.is_array(), "a list is expected");
  return value;
}

// `names` are in the order of the enumeration.
template <class Enum, size_t N>
Enum OneOf(const Json& value, const char* const (&names)[N]) {
  const std::string name = value.get<std::string>();
  int index = 0;
  for (const char* known : names) {
    if (name == known) return static_cast<Enum>(index);
    ++index;
  }
  throw Damaged(Concat("'", name, "' is unknown"));
}

inline Constant ReadRange(const Json& json, int64_t available) {
  Constant range;
  range.offset = Integer(json.at("offset"), 0, available);
  range.size = Integer(json.at("size"), 0, available - range.offset);
  Require(range.offset % kConstantAlignment == 0, "a constant is misaligned");
  return range;
}

inline Constant ReadRange(const Json& json, const Region& region) {
  const bool made = json.value("made", false);
  Constant range = ReadRange(json, made ? region.made->size() : region.constants_size);
  range.made = made;
  return range;
}

template <class Kind>
Kind KindNamed(const Json& value) {
  const std::string name = value.get<std::string>();
  for (int index = 0; const char* known = TraitsOf(static_cast<Kind>(index)).name; ++index) {
    if (name == known) return static_cast<Kind>(index);
  }
  throw Damaged(Concat("'", name, "' is unknown"));
}

inline int TensorIndex(const Json& value, const Region& region) {
  return Integer(value, 0, static_cast<int64_t>(region.tensors.size()) - 1);
}

Step ReadStep(const Json& json, const Region& region);
Layer ReadLayer(const Json& json, const Region& region);
// `constants` are the whole program's. Only open sizes can make a tensor empty.
Region ReadRegion(const Json& json, std::string_view constants, std::vector<char> made = {},
                  bool may_be_empty = false);

}  // namespace ci8::saved
