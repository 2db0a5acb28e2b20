#include "tactics/common/queue.h"

namespace ci8 {

void StreamQueue::Kernel(KernelCall& call) {
  CUlaunchAttribute early_start{};
  early_start.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early_start.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{call.blocks,
                              1,
                              1,
                              call.threads,
                              1,
                              1,
                              call.shared_bytes,
                              stream_,
                              &early_start,
                              call.overlaps && after_own_kernel_};
  void* arguments[] = {&call.params, &call.maps};
  CI8_CUDA(cuLaunchKernelEx, &config, call.function, arguments, nullptr);
  after_own_kernel_ = true;
  if (!nodes_) return;

  CUstreamCaptureStatus status;
  const CUgraphNode* newest;
  const CUgraphEdgeData_st* edges;
  size_t count;
  CI8_CUDA(cuStreamGetCaptureInfo, stream_, &status, nullptr, nullptr, &newest, &edges, &count);
  nodes_->push_back(newest[0]);
}

void StreamQueue::Library(const std::function<void(CUstream)>& enqueue) {
  enqueue(stream_);
  after_own_kernel_ = false;
}

CUDA_KERNEL_NODE_PARAMS NodeOf(const KernelCall& call, void** arguments) {
  CUDA_KERNEL_NODE_PARAMS node{};
  node.func = call.function;
  node.gridDimX = call.blocks, node.gridDimY = node.gridDimZ = 1;
  node.blockDimX = call.threads, node.blockDimY = node.blockDimZ = 1;
  node.sharedMemBytes = call.shared_bytes;
  node.kernelParams = arguments;
  return node;
}

void UpdateQueue::Kernel(KernelCall& call) {
  void* arguments[] = {&call.params, &call.maps};
  const CUDA_KERNEL_NODE_PARAMS node = NodeOf(call, arguments);
  CI8_CUDA(cuGraphExecKernelNodeSetParams, graph_, *next_++, &node);
}

CapturedGraph::CapturedGraph(const std::function<void(StreamQueue&)>& enqueue) {
  const cuda::Stream stream = cuda::CreateStream();
  auto end_capture = [&] {
    CUgraph graph = nullptr;
    const CUresult result = cuda::Driver().cuStreamEndCapture(stream.get(), &graph);
    source = cuda::Graph(graph);
    return result;
  };
  CI8_CUDA(cuStreamBeginCapture, stream.get(), CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    StreamQueue queue(stream.get());
    enqueue(queue);
  } catch (...) {
    end_capture();
    throw;
  }
  cuda::Check(end_capture(), "cuStreamEndCapture");
  CUgraphExec instance;
  CI8_CUDA(cuGraphInstantiate, &instance, source.get(), 0);
  executable = cuda::GraphExec(instance);
}

}  // namespace ci8
