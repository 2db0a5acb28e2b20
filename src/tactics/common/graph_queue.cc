#include "tactics/common/graph_queue.h"

#include <stdexcept>

namespace ci8 {

GraphQueue::GraphQueue() {
  CUgraph graph;
  CI8_CUDA(cuGraphCreate, &graph, 0);
  graph_ = cuda::Graph(graph);
}

void GraphQueue::Kernel(KernelCall& call) {
  void* arguments[] = {&call.params, &call.maps};
  const CUDA_KERNEL_NODE_PARAMS params = NodeOf(call, arguments);
  // Starting early as to all of them would be right too, but is slower.
  const bool starts_early = !awaited_.empty() && call.overlaps;
  CUgraphNode node;
  CI8_CUDA(cuGraphAddKernelNode, &node, graph_.get(), awaited_.data() + starts_early,
           awaited_.size() - starts_early, &params);
  if (starts_early) {
    // CUgraphEdgeData, which the headers before CUDA 12.3 lack: a programmatic port and type.
    const unsigned char edge[8] = {1, 0, 1};
    CI8_CUDA(cuGraphAddDependencies, graph_.get(), awaited_.data(), &node,
             reinterpret_cast<const CUgraphEdgeData_st*>(edge), 1);
  }
  awaited_ = {node};
  if (nodes_) nodes_->push_back(node);
}

void GraphQueue::Library(const std::function<void(CUstream)>&) {
  throw std::logic_error("a library's work cannot be added to a graph node by node");
}

CapturedGraph GraphQueue::Finish() {
  CapturedGraph made;
  CUgraphExec executable;
  CI8_CUDA(cuGraphInstantiate, &executable, graph_.get(), 0);
  made.executable = cuda::GraphExec(executable);
  made.source = std::move(graph_);
  return made;
}

}  // namespace ci8
