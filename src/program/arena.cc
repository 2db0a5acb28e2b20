#include "program/arena.h"

#include <algorithm>

namespace ci8 {
namespace {

constexpr int64_t kAlignment = 1024;

struct Block {
  int tensor, first_use, last_use;
  int64_t size, offset;
};

std::vector<Block> Lifetimes(const Region& region, const std::vector<Span>& spans, int64_t batch) {
  std::vector<Block> blocks;
  std::vector<int> block_of(region.tensors.size(), -1);
  for (int time = 0; time < static_cast<int>(spans.size()); ++time) {
    for (int layer = spans[time].first; layer < spans[time].end(); ++layer) {
      for (int tensor : ReadsOf(region.layers[layer])) {
        const int block = block_of[region.HostOf(tensor)];
        if (block >= 0) blocks[block].last_use = time;
      }
    }
    for (int written : WritesOf(region, spans[time])) {
      const int output = region.HostOf(written);
      if (!region.tensors[output].in_arena()) continue;
      if (block_of[output] >= 0) {
        blocks[block_of[output]].last_use = time;
        continue;
      }
      block_of[output] = blocks.size();
      const int64_t size = RoundUp(region.tensors[output].bytes(batch), kAlignment);
      blocks.push_back({output, time, time, size, 0});
    }
  }
  return blocks;
}

// Puts each in turn into the lowest gap that is free for its whole life.
ArenaPlan FirstFit(const std::vector<Block>& blocks, size_t tensors) {
  ArenaPlan plan{std::vector<int64_t>(tensors)};
  std::vector<Block> by_offset;
  for (Block block : blocks) {
    for (const Block& other : by_offset) {
      if (other.last_use < block.first_use || block.last_use < other.first_use) continue;
      if (block.offset + block.size <= other.offset) break;
      block.offset = std::max(block.offset, other.offset + other.size);
    }
    by_offset.insert(std::upper_bound(by_offset.begin(), by_offset.end(), block,
                                      [](auto& a, auto& b) { return a.offset < b.offset; }),
                     block);
    plan.offsets[block.tensor] = block.offset;
    plan.size = std::max(plan.size, block.offset + block.size);
  }
  return plan;
}

}  // namespace

std::vector<int> WritesOf(const Region& region, const Span& span) {
  std::vector<int> writes;
  for (int index = span.first; index < span.end(); ++index) {
    const int output = region.layers[index].output;
    bool stored = index + 1 == span.end();
    for (size_t later = span.end(); !stored && later < region.layers.size(); ++later) {
      for (int read : ReadsOf(region.layers[later])) stored |= region.HostOf(read) == output;
    }
    if (stored) writes.push_back(output);
  }
  return writes;
}

// The largest tensors go first.
ArenaPlan PlanArena(const Region& region, const std::vector<Span>& spans, int64_t batch) {
  std::vector<Block> blocks = Lifetimes(region, spans, batch);
  std::stable_sort(blocks.begin(), blocks.end(), [](auto& a, auto& b) { return a.size > b.size; });
  ArenaPlan plan = FirstFit(blocks, region.tensors.size());
  // That leaves gaps in some networks, which the order of time mostly closes.
  for (int Block::* time : {&Block::last_use, &Block::first_use}) {
    const int sign = time == &Block::first_use ? 1 : -1;
    std::stable_sort(blocks.begin(), blocks.end(),
                     [&](auto& a, auto& b) { return sign * (a.*time) < sign * (b.*time); });
    ArenaPlan other = FirstFit(blocks, region.tensors.size());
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
