#include "program/arena.h"

#include <algorithm>
#include <map>

namespace ci8 {
namespace {

constexpr int64_t kAlignment = 1024;

struct Block {
  int tensor;
  int64_t size;
  std::vector<int> uses;  // by spans, in their order

  bool EndsBefore(const Block& other, const Order& order) const {
    if (uses.back() >= other.uses.front()) return false;
    return !order.has_branches() || std::all_of(uses.rbegin(), uses.rend(), [&](int own) {
      return std::all_of(other.uses.begin(), other.uses.end(),
                         [&](int later) { return order.Precedes(own, later); });
    });
  }
};

std::vector<Block> Lifetimes(const Region& region, const std::vector<Span>& spans, int64_t batch) {
  std::vector<Block> blocks;
  std::vector<int> block_of(region.tensors.size(), -1);
  for (int time = 0; time < static_cast<int>(spans.size()); ++time) {
    for (int layer = spans[time].first; layer < spans[time].end(); ++layer) {
      for (int tensor : ReadsOf(region.layers[layer])) {
        const int block = block_of[region.HostOf(tensor)];
        if (block >= 0) blocks[block].uses.push_back(time);
      }
    }
    for (int written : WritesOf(region, spans[time])) {
      const int output = region.HostOf(written);
      if (!region.tensors[output].in_arena()) continue;
      if (block_of[output] >= 0) {
        blocks[block_of[output]].uses.push_back(time);
        continue;
      }
      block_of[output] = blocks.size();
      const int64_t size = RoundUp(region.tensors[output].bytes(batch), kAlignment);
      blocks.push_back({output, size, {time}});
    }
  }
  return blocks;
}

// Puts each in turn into the lowest gap that is free for its whole life.
ArenaPlan FirstFit(const std::vector<Block>& blocks, size_t tensors, const Order& order) {
  ArenaPlan plan{std::vector<int64_t>(tensors)};
  std::multimap<int64_t, const Block*> by_offset;
  for (const Block& block : blocks) {
    int64_t offset = 0;
    for (const auto& [start, other] : by_offset) {
      if (other->EndsBefore(block, order) || block.EndsBefore(*other, order)) continue;
      if (offset + block.size <= start) break;
      offset = std::max(offset, start + other->size);
    }
    by_offset.emplace(offset, &block);
    plan.offsets[block.tensor] = offset;
    plan.size = std::max(plan.size, offset + block.size);
  }
  return plan;
}

}  // namespace

// The largest tensors go first.
ArenaPlan PlanArena(const Region& region, const std::vector<Span>& spans, int64_t batch,
                    const Order& order) {
  std::vector<Block> blocks = Lifetimes(region, spans, batch);
  std::stable_sort(blocks.begin(), blocks.end(), [](auto& a, auto& b) { return a.size > b.size; });
  ArenaPlan plan = FirstFit(blocks, region.tensors.size(), order);
  // That leaves gaps in some networks, which the order of time mostly closes.
  for (bool forwards : {false, true}) {
    std::stable_sort(blocks.begin(), blocks.end(), [&](auto& a, auto& b) {
      return forwards ? a.uses.front() < b.uses.front() : a.uses.back() > b.uses.back();
    });
    ArenaPlan other = FirstFit(blocks, region.tensors.size(), order);
    if (other.size < plan.size) plan = std::move(other);
  }
  for (size_t i = 0; i < region.tensors.size(); ++i) {
    const Tensor& tensor = region.tensors[i];
    if (tensor.is_slice()) plan.offsets[i] = plan.offsets[tensor.host] + tensor.offset_in_host();
  }
  return plan;
}

ArenaPlan PlanArena(const Region& region, int64_t batch) {
  std::vector<Span> spans;
  for (int i = 0; i < static_cast<int>(region.layers.size()); ++i) spans.push_back({i, 1});
  return PlanArena(region, spans, batch);
}

}  // namespace ci8
