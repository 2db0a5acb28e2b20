// Arithmetic on open sizes and on a table's indices. docs/program-format.md lists the operations.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <vector>

#include "program/program.h"

namespace ci8 {

// A list of operations, each on the results of earlier ones.
class Formulas {
 public:
  // Lookups read `constants`, which must outlive it.
  Formulas(const nlohmann::json& json, size_t sizes, std::string_view constants);

  size_t count() const { return operations_.size(); }
  // The open sizes that a result depends on.
  std::vector<int> SizesIn(int result) const;

  // Every result, with 0 for each index.
  std::vector<double> Evaluate(const Sizes& sizes) const;
  // Writes one result for each index of `shape`. `scalars` are those of Evaluate.
  void Tabulate(int result, const std::vector<double>& scalars, const std::vector<int64_t>& shape,
                DType dtype, char* table) const;
  // The operations that Tabulate runs for each element, in order.
  std::vector<int> VaryingIn(int result) const;

 private:
  enum class Kind;
  struct Operation {
    Kind kind;
    std::vector<int> operands = {};
    double number = 0;  // or which size, or which axis
    std::string_view table = {};
    bool varies = false;  // with an index
  };

  std::vector<int> Behind(int result) const;
  static double Apply(const Operation& operation, double a, double b, double c);

  std::vector<Operation> operations_;
};

}  // namespace ci8
