#pragma once

#include <map>
#include <string>
#include <vector>

#include "program/program.h"

namespace ci8 {

// A tactic's settings for one layer, such as its tile sizes.
using Knobs = std::map<std::string, int64_t>;

// What a kernel's code knows of a clamp's bound.
enum class Bound { kUnbounded, kZero, kGiven };
Bound KindOfBound(float at);

// Writes the definitions that specialize a kernel of this folder for one layer. Shapes and the
// order of steps become types. Scales and the batch stay arguments, so similar layers share code.
// So do the sizes that have marks, as sizes.cuh explains.
class SourceBuilder {
 public:
  SourceBuilder& Define(const char* name, int64_t value);
  // A number that is an argument if `open`.
  SourceBuilder& DefineSize(const char* name, int64_t value, bool open);
  SourceBuilder& Define(const char* alias, const Tensor& tensor);
  SourceBuilder& Define(const Window& window);
  SourceBuilder& Define(const Knobs& knobs);
  SourceBuilder& Define(const WeightLayout& layout);

  struct Steps {
    const Region& region;
    std::vector<Step> steps;
    DType from;
    Tensor to;
    int first_param = 0;   // their place in KernelParams::steps
    int staged_step = -1;  // a step whose tensor the kernel copies to shared memory
  };
  SourceBuilder& Define(const char* alias, const Steps& steps);

  // Input, Output, the window and Epilogue, for one layer.
  SourceBuilder& DefineLayer(const Region& region, const Layer& layer, int staged_step = -1);

  // View0, View1 and so on; Views, a ViewList of them; and ResultView, if the layer has one.
  SourceBuilder& DefineViews(const Region& region, const Layer& layer);

  SourceBuilder& Append(const std::string& code);

  // The whole source, with the kernel of `file`.cu under the name `file`.
  std::string Build(const std::string& file, int feature_level) const;

  // For KernelParams::sizes.
  const std::vector<int>& sizes() const { return sizes_; }

 private:
  std::string Argument(const std::string& name, int value);

  std::string text_;
  std::vector<std::string> size_names_;
  std::vector<int> sizes_;
};

}  // namespace ci8
