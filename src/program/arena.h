#pragma once

#include <vector>

#include "program/order.h"

namespace ci8 {

struct ArenaPlan {
  std::vector<int64_t> offsets;  // by tensor; meaningful for those that are stored in the arena
  int64_t size = 0;
};

// Places the region's arena tensors so that those in use at the same time do not overlap.
ArenaPlan PlanArena(const Region& region, const std::vector<Span>& spans, int64_t batch,
                    const Order& order = {});

// The same with each layer run alone.
ArenaPlan PlanArena(const Region& region, int64_t batch);

}  // namespace ci8
