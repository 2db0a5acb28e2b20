#pragma once

#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#include "program/arena.h"
#include "tuner/assignment.h"

namespace ci8 {

// A region's kernels at one batch size, and the places of its tensors in an arena. It never
// changes, so any number of lanes share it.
class Schedule {
 public:
  Schedule(const Assignment& assignment, Stages stages);

  const Stages& stages() const { return stages_; }
  const Order& order() const { return order_; }
  int64_t arena_size() const { return arena_size_; }
  bool uses_cudnn() const { return uses_cudnn_; }
  // False if its kernels pack the caller's weights, which they do into memory of their own.
  bool allows_overlap() const { return allows_overlap_; }
  // Whether overlapping calls may gain from narrow kernels.
  bool is_small() const { return is_small_; }
  // The caller's tensors that a stage touches.
  const std::vector<int>& PortsOf(size_t stage) const { return ports_[stage]; }

  // Where all is but the caller's tensors, which Bind adds: the inputs, then the outputs.
  Memory MemoryIn(CUdeviceptr arena) const;
  void Bind(const std::vector<CUdeviceptr>& arguments, Memory& memory) const;

  void Launch(size_t stage, Memory& memory, Queue& queue) const;
  void LaunchAll(Memory& memory, CUstream stream) const;

  // The arena's size, and each stage's choice with the time that the tuner measured.
  nlohmann::json Profile() const;

 private:
  const Region& region_;
  const int batch_;
  const Toolchain& toolchain_;
  const CUdeviceptr constants_;
  const Stages stages_;
  std::vector<std::vector<int>> ports_;
  Order order_;
  ArenaPlan plan_;
  int64_t arena_size_;
  bool uses_cudnn_ = false, allows_overlap_ = true, is_small_;
  mutable std::mutex cudnn_mutex_;  // one thread at a time may launch a plan
};

}  // namespace ci8
