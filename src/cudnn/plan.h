#pragma once

#include <map>
#include <string>
#include <vector>

#include "cudnn/backend.h"
#include "cudnn/conv_graph.h"

namespace ci8::cudnn {

// Names a plan in a way that holds across processes, as its place in a list would not.
struct EngineChoice {
  int64_t engine;
  std::map<int, int64_t> knobs;  // by cudnnBackendKnobType_t
};

// What cuDNN's heuristics propose for the graph, best first. Empty if it has no engine that
// keeps to the arithmetic contract.
std::vector<EngineChoice> ProposeEngines(const cuda::Device& device, const ConvGraph& graph,
                                         int most, bool allow_tf32);

// A compiled graph. It owns its kernel, so it must outlive any CUDA graph that captured it.
class Plan {
 public:
  Plan(const cuda::Device& device, const ConvGraph& graph, const EngineChoice& choice);
  // From Serialize() on the same GPU model and cuDNN version.
  Plan(const cuda::Device& device, const std::string& serialized);

  std::string Serialize() const;
  int64_t workspace_size() const;

  // `pointers` has one entry for each tensor of the graph: null for the virtual ones.
  void Execute(const std::vector<void*>& pointers, void* workspace, CUstream stream) const;

 private:
  const cuda::Device& device_;
  Descriptor plan_{CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR};
};

}  // namespace ci8::cudnn
