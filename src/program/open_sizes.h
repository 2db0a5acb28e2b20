// Sizes of a model's inputs that only a call tells, and the regions that depend on them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "program/formulas.h"

namespace ci8 {

// The sizes' names, and the rules that the network sets for them.
class OpenSizes {
 public:
  explicit OpenSizes(const nlohmann::json& json);

  // That of the function which checks them.
  const std::string& name() const { return name_; }
  // Sizes that keep every rule.
  const Sizes& example() const { return example_; }
  // Each as near to `most` as the rules on it alone allow.
  Sizes UpTo(int64_t most) const;

  // Throws a UsageError that names the input, the rule, and sizes nearby that keep it.
  void Check(const Sizes& sizes) const;
  // Of those sizes, as in "input 'images' cannot have height 100".
  std::string Refusal(const Sizes& sizes, const std::vector<int>& which) const;

 private:
  struct Rule {
    int holds;
    std::string text;
    std::vector<int> sizes;
  };

  std::optional<int64_t> Next(Sizes sizes, int which, int step) const;
  std::string Nearest(const Sizes& sizes, int which) const;

  std::string name_;
  std::vector<std::string> names_, inputs_;
  Sizes example_;
  Formulas formulas_;
  std::vector<Rule> rules_;
};

// A region as it is saved, with formulas in place of some numbers and tables.
class OpenRegion {
 public:
  // `constants` are the whole program's. They and `sizes` must outlive it.
  OpenRegion(nlohmann::json json, std::string_view constants, const OpenSizes& sizes);
  ~OpenRegion();

  // An ordinary region, validated as any other. Throws a UsageError for sizes that it cannot take.
  // It has no port for an empty tensor.
  Region Bind(const Sizes& sizes) const;
  // The same, for some sizes that it can take, as near to `most` as are easily found.
  Region BindUpTo(int64_t most) const;
  // The same, for the example, where a failure means that the program is damaged.
  Region BindExample() const { return Fill(sizes_.example(), false); }

 private:
  Region Fill(const Sizes& sizes, bool may_be_empty) const;

  const std::unique_ptr<const nlohmann::json> json_;
  const std::string_view constants_;
  const OpenSizes& sizes_;
  const Formulas formulas_;
};

}  // namespace ci8
