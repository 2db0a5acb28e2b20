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

struct ArenaPlan {
  std::vector<int64_t> offsets;  // by tensor; meaningful for those that are stored in the arena
  int64_t size = 0;
};

// Places the region's arena tensors so that those in use at the same time do not overlap.
ArenaPlan PlanArena(const Region& region, const std::vector<Span>& spans, int64_t batch);

// The same with each layer run alone.
ArenaPlan PlanArena(const Region& region, int64_t batch);

}  // namespace ci8
