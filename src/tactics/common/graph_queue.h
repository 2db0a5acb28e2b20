#pragma once

#include "tactics/common/queue.h"

namespace ci8 {

// Builds a CUDA graph node by node. A capture would do too, but while one lasts, any thread of the
// process that synchronizes the device gets an error.
class GraphQueue final : public Queue {
 public:
  GraphQueue();

  void Kernel(KernelCall& call) override;
  // Throws: a library's work can only be captured.
  void Library(const std::function<void(CUstream)>& enqueue) override;

  // Appends each later kernel's node to `nodes`, unless that is null.
  void RecordNodes(std::vector<CUgraphNode>* nodes) { nodes_ = nodes; }

  // The next kernel waits for these instead of the newest. It may overlap only the first.
  void Follow(std::vector<CUgraphNode> nodes) { awaited_ = std::move(nodes); }
  CUgraphNode newest() const { return awaited_.at(0); }

  CapturedGraph Finish();

 private:
  cuda::Graph graph_;
  std::vector<CUgraphNode> awaited_;
  std::vector<CUgraphNode>* nodes_ = nullptr;
};

}  // namespace ci8
