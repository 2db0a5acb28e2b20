#include <algorithm>
#include <cstdio>
#include <mutex>
#include <optional>

#include "program/weights.h"
#include "support/checksum.h"
#include "support/error.h"
#include "tactics/common/device_weights.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kMostPlans = 8;
constexpr int64_t kWorkspaceAlignment = 256;
constexpr char kKnobPrefix[] = "knob";

Knobs ToKnobs(const cudnn::EngineChoice& choice, bool fuse) {
  Knobs knobs{{"engine", choice.engine}, {"fuse", fuse}};
  for (const auto& [type, value] : choice.knobs) knobs[Concat(kKnobPrefix, type)] = value;
  return knobs;
}

cudnn::EngineChoice FromKnobs(const Knobs& knobs) {
  cudnn::EngineChoice choice{knobs.at("engine"), {}};
  for (const auto& [name, value] : knobs) {
    if (name.rfind(kKnobPrefix, 0) == 0) {
      choice.knobs[std::stoi(name.substr(sizeof kKnobPrefix - 1))] = value;
    }
  }
  return choice;
}

// Throws Unsupported if cuDNN is missing or too old, and tells the user once.
void RequireCudnn() {
  try {
    cudnn::Version();
  } catch (const std::runtime_error& error) {
    static std::once_flag noted;
    std::call_once(noted, [&] {
      std::fprintf(stderr,
                   "tvm_cudnn_int8: tuning without cuDNN, so some layers may be slower. %s\n",
                   error.what());
    });
    throw Unsupported(error.what());
  }
}

// From Hopper on, some of cuDNN's kernels start before the one ahead of them ends, and wait for it
// only before they load their input. Any other tensor may then be read while it is being written.
bool NeedsFence(const Task& task, const cudnn::ConvGraph& graph, const cuda::Gpu& gpu) {
  auto is_operand = [](const cudnn::GraphTensor& tensor) {
    return tensor.role == cudnn::GraphTensor::Role::kRegionTensor;
  };
  return gpu.architecture >= 90 &&
         (task.layer().given_weights >= 0 ||
          std::any_of(graph.tensors.begin(), graph.tensors.end(), is_operand));
}

// The kernels of ours that a graph may need before and after it.
std::optional<KernelSpec> SpecifyCopy(const Task& task, const cudnn::ConvGraph& graph,
                                      const cuda::Gpu& gpu) {
  if (!graph.copies_input) return std::nullopt;
  KernelSpec spec =
      KernelSpec::Flat("signed_copy", graph.input.image_bytes() * task.batch / 16, gpu);
  spec.definitions.Define("Input", task.input())
      .Define("Output", graph.input)
      .Define(task.layer().window);
  return spec;
}

std::optional<KernelSpec> SpecifyFence(const Task& task, const cudnn::ConvGraph& graph,
                                       const cuda::Gpu& gpu) {
  if (!NeedsFence(task, graph, gpu)) return std::nullopt;
  return KernelSpec::Flat("fence", 1, gpu);
}

std::optional<KernelSpec> SpecifyTail(const Task& task, const cudnn::ConvGraph& graph,
                                      const cuda::Gpu& gpu) {
  if (!graph.leaves_tail) return std::nullopt;
  Layer tail = task.layer();
  tail.op = Layer::Op::kPointwise;
  tail.epilogue = graph.tail;
  return SpecifyPointwise(*task.region, graph.output, task.output(), tail, task.batch, gpu);
}

// The workspace holds cuDNN's own, then the copied input, then the tail's input.
class CudnnRunner final : public Runner {
 public:
  CudnnRunner(const Task& task, const Knobs& knobs, Toolchain& toolchain)
      : task_(task),
        graph_(cudnn::MakeConvGraph(*task.region, task.layer(), task.batch, knobs.at("fuse"))),
        plan_(toolchain.CudnnPlan(graph_, FromKnobs(knobs))),
        weights_(*task.region, task.layer(), SavedLayout(*task.region, task.layer()), toolchain),
        vectors_(cuda::Upload(graph_.vectors.data(), graph_.vectors.size() * sizeof(float))) {
    auto room = [&](const Tensor& tensor) {
      return RoundUp(tensor.image_bytes() * task.batch, kWorkspaceAlignment);
    };
    input_offset_ = RoundUp(plan_->workspace_size(), kWorkspaceAlignment);
    output_offset_ = input_offset_ + (graph_.copies_input ? room(graph_.input) : 0);
    workspace_size_ = output_offset_ + (graph_.leaves_tail ? room(graph_.output) : 0);
    const cuda::Gpu& gpu = toolchain.gpu();
    if (const auto spec = SpecifyCopy(task, graph_, gpu)) copy_.emplace(*spec, toolchain);
    if (const auto spec = SpecifyFence(task, graph_, gpu)) fence_.emplace(*spec, toolchain);
    if (const auto spec = SpecifyTail(task, graph_, gpu)) tail_.emplace(*spec, toolchain);
  }

  int64_t workspace_size() const override { return workspace_size_; }

  void Launch(const Memory& memory, Queue& queue) const override {
    const CUdeviceptr source = memory.tensors[task_.layer().input];
    const CUdeviceptr result = memory.tensors[task_.layer().output];
    const CUdeviceptr input = copy_ ? memory.workspace + input_offset_ : source;
    const CUdeviceptr output = tail_ ? memory.workspace + output_offset_ : result;
    const CUdeviceptr weights = weights_.Prepare(memory, queue);
    if (copy_) LaunchKernel(*copy_, source, input, {}, memory, queue);
    if (fence_) LaunchKernel(*fence_, 0, 0, {}, memory, queue);
    queue.Library([&](CUstream stream) {
      std::vector<void*> pointers;
      for (const cudnn::GraphTensor& tensor : graph_.tensors) {
        pointers.push_back(cuda::Pointer(AddressOf(tensor, input, weights, output, memory)));
      }
      plan_->Execute(pointers, cuda::Pointer(memory.workspace), stream);
    });
    if (tail_) LaunchKernel(*tail_, output, result, graph_.tail, memory, queue);
  }

 private:
  CUdeviceptr AddressOf(const cudnn::GraphTensor& tensor, CUdeviceptr input, CUdeviceptr weights,
                        CUdeviceptr output, const Memory& memory) const {
    using Role = cudnn::GraphTensor::Role;
    switch (tensor.role) {
      case Role::kInput:
        return input;
      case Role::kOutput:
        return output;
      case Role::kWeights:
        return weights;
      case Role::kRegionTensor:
        return memory.tensors[tensor.index];
      case Role::kVector:
        return vectors_.get() + tensor.index * sizeof(float);
      case Role::kVirtual:
        break;
    }
    return 0;
  }

  void LaunchKernel(const Kernel& kernel, CUdeviceptr input, CUdeviceptr output,
                    const std::vector<Step>& steps, const Memory& memory, Queue& queue) const {
    KernelCall call = kernel.call();
    call.params.input = cuda::Pointer(input);
    call.params.output = cuda::Pointer(output);
    call.params.batch = task_.batch;
    SetOp(call.params, *task_.region, task_.layer(), memory);
    SetSteps(call.params, 0, steps, memory);
    queue.Kernel(call);
  }

  Task task_;
  cudnn::ConvGraph graph_;
  std::shared_ptr<const cudnn::Plan> plan_;
  DeviceWeights weights_;
  cuda::Buffer vectors_;
  std::optional<Kernel> copy_, fence_, tail_;
  int64_t input_offset_, output_offset_, workspace_size_;
};

class Cudnn final : public Tactic {
 public:
  const char* name() const override { return "cudnn"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    // On a stand-in, it would run the real card's kernels.
    return gpu.card().has_cudnn && !gpu.stands_in() && region.layers[first].op == Layer::Op::kConv;
  }

  std::vector<Knobs> Candidates(const Task& task, Toolchain& toolchain) const override {
    RequireCudnn();
    // For floats, the engines that fuse are not the fastest on every layer.
    const bool floats = IsFloat(task.input().dtype);
    std::vector<Knobs> candidates;
    std::string tried;
    for (bool fuse : {true, false}) {
      const auto graph = cudnn::MakeConvGraph(*task.region, task.layer(), task.batch, fuse);
      if (std::exchange(tried, graph.Describe()) == graph.Describe()) break;
      for (const auto& choice :
           cudnn::ProposeEngines(toolchain.device(), graph, floats ? kMostPlans / 2 : kMostPlans,
                                 toolchain.allows_tf32())) {
        candidates.push_back(ToKnobs(choice, fuse));
      }
      if (!floats && !candidates.empty()) break;
    }
    return candidates;
  }

  // On Hopper it ties with wgmma at best, in int8 and in float16, and its first choice shows that.
  bool RarelyWins(const Task& task, const cuda::Gpu& gpu) const override {
    return gpu.has_wgmma() &&
           (!IsFloat(task.input().dtype) || SuitsMma(*task.region, task.layer()));
  }

  // cuDNN's version is in the choice's key. This covers what it is asked, and our kernels around
  // it.
  std::string Revision(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const override {
    const auto graph =
        cudnn::MakeConvGraph(*task.region, task.layer(), task.batch, knobs.at("fuse"));
    std::string code = graph.Describe();
    for (const auto& spec : {SpecifyCopy(task, graph, gpu), SpecifyFence(task, graph, gpu),
                             SpecifyTail(task, graph, gpu)}) {
      if (spec) code += spec->Revision(gpu);
    }
    return Digest(code);
  }

  std::unique_ptr<Runner> Build(const Task& task, const Knobs& knobs,
                                Toolchain& toolchain) const override {
    return std::make_unique<CudnnRunner>(task, knobs, toolchain);
  }
};

}  // namespace

const Tactic& CudnnTactic() {
  static const Cudnn tactic;
  return tactic;
}

}  // namespace ci8
