#pragma once

#include <vector>

#include "program/program.h"

// Compiles a function for a CPU feature and without it, and picks one when the library loads.
// Clang's sanitizers cannot run that early, and the features are x86's.
#if defined(__clang__) || !defined(__x86_64__)
#define CI8_ALSO_FOR(feature)
#else
#define CI8_ALSO_FOR(feature) __attribute__((target_clones(feature, "default")))
#endif

namespace ci8::reference {

// One pixel's channels on their way through an epilogue. They are integers or floats, and change
// when they are asked for as the other.
class Values {
 public:
  Values() = default;
  explicit Values(std::vector<float> floats) : floats_(std::move(floats)) {}
  explicit Values(std::vector<int32_t> integers) : integers_(std::move(integers)) {}

  // Strides count elements.
  static Values Load(DType dtype, const char* source, int64_t stride, int count);
  void Store(DType dtype, char* result, int64_t stride);

  int count() const { return floats_.size() + integers_.size(); }
  float* floats();
  int32_t* integers();

  // `operand` is the step's tensor or register, and `condition` a select's. Either may be empty.
  void Apply(const Step& step, const Region& region, Values operand, Values condition);

 private:
  std::vector<float> floats_;
  std::vector<int32_t> integers_;
};

}  // namespace ci8::reference
