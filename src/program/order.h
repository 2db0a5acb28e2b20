#pragma once

#include <vector>

#include "program/program.h"

namespace ci8 {

// Consecutive layers that run as one. The last one's output is stored, and any that is read later.
struct Span {
  int first, count;
  int end() const { return first + count; }
};

// The outputs that a span stores, in order: those that a later layer reads, and the last one.
std::vector<int> WritesOf(const Region& region, const Span& span);

// Which of a region's spans wait for which. None waits for a later one, so running them in turn is
// always right.
class Order {
 public:
  // Each waits for the one before.
  Order() = default;
  // Branches run side by side where these times, one for each span, show that it pays.
  Order(const Region& region, const std::vector<Span>& spans,
        const std::vector<double>& microseconds);

  bool has_branches() const { return !awaited_.empty(); }
  // Those that it waits for directly, if there are branches. It continues the first one's work.
  const std::vector<int>& Awaited(int span) const { return awaited_[span]; }
  // Whether `first` has ended whenever `second` starts.
  bool Precedes(int first, int second) const {
    return first < second && (!has_branches() || ancestors_[second][first]);
  }

 private:
  std::vector<std::vector<int>> awaited_;
  std::vector<std::vector<bool>> ancestors_;
};

}  // namespace ci8
