// Where tactics send their work: to a stream, or to the nodes of a graph that captured it.
#pragma once

#include <functional>
#include <vector>

#include "cuda/driver.h"
#include "kernels/common/params.h"

namespace ci8 {

struct KernelCall {
  CUfunction function;
  unsigned blocks, threads, shared_bytes;
  bool overlaps;  // the kernel waits for the one before by itself, so it may start early
  KernelParams params;
  TensorMaps maps;
};

// `arguments` must outlive the result.
CUDA_KERNEL_NODE_PARAMS NodeOf(const KernelCall& call, void** arguments);

class Queue {
 public:
  virtual ~Queue() = default;
  virtual void Kernel(KernelCall& call) = 0;
  // Work that must not touch the caller's tensors, since a graph cannot repoint it.
  virtual void Library(const std::function<void(CUstream)>& enqueue) = 0;
};

class StreamQueue final : public Queue {
 public:
  explicit StreamQueue(CUstream stream) : stream_(stream) {}

  void Kernel(KernelCall& call) override;
  void Library(const std::function<void(CUstream)>& enqueue) override;

  // Under capture, appends each later kernel's node to `nodes`, unless that is null.
  void RecordNodes(std::vector<CUgraphNode>* nodes) { nodes_ = nodes; }

 private:
  CUstream stream_;
  bool after_own_kernel_ = false;
  std::vector<CUgraphNode>* nodes_ = nullptr;
};

// Gives recorded nodes the arguments of the same calls made again.
class UpdateQueue final : public Queue {
 public:
  UpdateQueue(CUgraphExec graph, const std::vector<CUgraphNode>& nodes)
      : graph_(graph), next_(nodes.begin()) {}

  void Kernel(KernelCall& call) override;
  void Library(const std::function<void(CUstream)>&) override {}

 private:
  CUgraphExec graph_;
  std::vector<CUgraphNode>::const_iterator next_;
};

struct CapturedGraph {
  cuda::Graph source;  // owns the nodes
  cuda::GraphExec executable;

  CapturedGraph() = default;
  explicit CapturedGraph(const std::function<void(StreamQueue&)>& enqueue);

  void Launch(CUstream stream) const { CI8_CUDA(cuGraphLaunch, executable.get(), stream); }
};

// Waits for a stream when it goes out of scope. Freeing memory need not wait for the kernels that
// use it, so one of these is declared after their buffers, in case an exception cuts work short.
class Drain {
 public:
  explicit Drain(CUstream stream) : stream_(stream) {}
  ~Drain() { cuda::Driver().cuStreamSynchronize(stream_); }
  Drain(const Drain&) = delete;
  Drain& operator=(const Drain&) = delete;

 private:
  CUstream stream_;
};

}  // namespace ci8
