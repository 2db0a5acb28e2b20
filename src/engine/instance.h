#pragma once

#include <string>
#include <vector>

#include "cuda/stream_memory.h"
#include "program/arena.h"
#include "tuner/tuner.h"

namespace ci8 {

// A region at one batch size on one device: its schedule, its arena and its CUDA graph.
// The device must be current, and one thread at a time may use it.
class Instance {
 public:
  Instance(const Region& region, int batch, Toolchain& toolchain, CUdeviceptr constants,
           const Settings& settings);
  ~Instance();

  int batch() const { return batch_; }
  // A graph of the caller's holds our kernels and weights.
  bool captured_by_caller() const { return captured_by_caller_; }

  // `arguments` are the inputs, then the outputs.
  void Run(const std::vector<CUdeviceptr>& arguments, CUstream stream, bool capturing);

  // JSON: the arena's size, and each stage's choice with the time that the tuner measured.
  std::string Profile() const;

 private:
  // A stage that touches the caller's tensors, whose addresses change from call to call.
  struct Edge {
    size_t stage;
    std::vector<int> tensors;
    std::vector<CUdeviceptr> addresses;
    std::vector<CUgraphNode> nodes;
  };

  void Bind(const std::vector<CUdeviceptr>& arguments, CUdeviceptr arena);
  void LaunchStage(size_t index, Queue& queue);
  void LaunchAll(CUstream stream);
  std::vector<CUdeviceptr> AddressesOf(const Edge& edge) const;
  void Capture();
  void Repoint();

  const Region& region_;
  const int batch_;
  Toolchain& toolchain_;
  std::vector<Stage> stages_;
  std::vector<Edge> edges_;
  ArenaPlan plan_;
  int64_t arena_size_;
  cuda::Buffer arena_;
  // The caller may replay its graphs at any time, so each has an arena of its own.
  cuda::StreamMemory captured_arenas_;
  Memory memory_;
  CapturedGraph graph_;
  // Runs share the arena, so each waits for the last, whichever stream that was on.
  cuda::Event finished_ = cuda::CreateEvent(CU_EVENT_DISABLE_TIMING);
  bool captured_by_caller_ = false;
};

}  // namespace ci8
