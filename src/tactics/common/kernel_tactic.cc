#include "tactics/common/kernel_tactic.h"

#include <algorithm>

#include "program/weights.h"
#include "tactics/common/any_size.h"
#include "tactics/common/device_weights.h"

namespace ci8 {
namespace {

// Prefetching more bytes would push the running layer's tensors out of L2.
constexpr int64_t kMostWeights = 10 << 20, kMostOthers = 1 << 16;

Upcoming RangeOf(CUdeviceptr data, int64_t bytes, int64_t most) {
  return {reinterpret_cast<const char*>(data), static_cast<int>(bytes <= most ? bytes / 16 : 0)};
}

// From the first of them to the last. The compiler writes a layer's side by side.
Upcoming EpilogueConstants(const Layer& layer, const Memory& memory) {
  int64_t first = INT64_MAX, end = 0;
  for (const Step& step : layer.epilogue) {
    for (const Constant& constant : {step.scales, step.biases, layer.corrections}) {
      if (!constant || constant.made) continue;
      first = std::min(first, constant.offset),
      end = std::max(end, constant.offset + constant.size);
    }
  }
  return end ? RangeOf(memory.constants + first, end - first, kMostOthers) : Upcoming{};
}

class KernelRunner final : public Runner {
 public:
  KernelRunner(const Task& task, const KernelSpec& spec, Toolchain& toolchain)
      : task_(task),
        kernel_(spec, toolchain),
        encode_maps_(spec.encode_maps),
        workspace_size_(spec.workspace_bytes) {
    for (const KernelSpec& kernel : spec.earlier) earlier_.emplace_back(kernel, toolchain);
    if (spec.layout) weights_.emplace(*task.region, task.main(), *spec.layout, toolchain);
    if (spec.make_weights) {
      const std::vector<char> weights = spec.make_weights();
      made_weights_ = cuda::Upload(weights.data(), weights.size());
      made_bytes_ = weights.size();
    }
    if (spec.make_corrections) {
      const std::vector<int32_t> corrections = spec.make_corrections();
      corrections_ = cuda::Upload(corrections.data(), corrections.size() * sizeof(int32_t));
    }
  }

  int64_t workspace_size() const override { return workspace_size_; }

  std::array<Upcoming, 2> Constants(const Memory& memory) const override {
    Upcoming weights = RangeOf(made_weights_.get(), made_bytes_, kMostWeights);
    if (weights_ && !weights_->change())
      weights = RangeOf(weights_->Address(memory), task_.main().weights.size, kMostWeights);
    return {weights, EpilogueConstants(task_.last(), memory)};
  }

  void Launch(const Memory& memory, Queue& queue) const override {
    KernelCall call = kernel_.call();
    KernelParams& params = call.params;
    params.input = cuda::Pointer(memory.tensors[task_.layer().input]);
    params.output = cuda::Pointer(memory.tensors[task_.last().output]);
    params.workspace = cuda::Pointer(memory.workspace);
    params.batch = task_.batch;
    params.backwards = memory.backwards;
    std::copy(memory.upcoming.begin(), memory.upcoming.end(), params.upcoming);
    SetOp(params, *task_.region, task_.main(), memory);
    for (int i = 0, step = 0; i < task_.span.count; ++i) {
      const Layer& layer = task_.layer(i);
      step = SetSteps(params, step, layer.epilogue, memory);
      params.layers[i] = {
          cuda::Pointer(memory.tensors[layer.input]), cuda::Pointer(memory.tensors[layer.output]),
          memory.Data<signed char>(layer.weights), memory.Data<int>(layer.corrections),
          FillWord(task_.region->tensors[layer.input].dtype, layer.zero_point)};
    }
    if (weights_) {
      params.weights = reinterpret_cast<const signed char*>(weights_->Prepare(memory, queue));
      call.overlaps &= !weights_->change();
    }
    if (made_weights_.get())
      params.weights = reinterpret_cast<const signed char*>(made_weights_.get());
    if (corrections_.get()) params.corrections = reinterpret_cast<const int*>(corrections_.get());
    if (encode_maps_) encode_maps_(memory, call);
    for (const Kernel& kernel : earlier_) {
      KernelCall first = kernel.call();
      first.params = params;
      std::copy_n(kernel.call().params.sizes, kMaxKernelSizes, first.params.sizes);
      queue.Kernel(first);
    }
    queue.Kernel(call);
  }

 private:
  Task task_;
  Kernel kernel_;
  std::vector<Kernel> earlier_;
  std::optional<DeviceWeights> weights_;
  cuda::Buffer made_weights_, corrections_;
  std::function<void(const Memory&, KernelCall&)> encode_maps_;
  int64_t workspace_size_, made_bytes_ = 0;
};

}  // namespace

bool IsDepthwise(const Region& region, const Layer& layer) {
  const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
  return layer.op == Layer::Op::kConv && layer.groups > 1 && layer.groups == input.channels &&
         layer.groups == output.channels && layer.window.y.size <= 9 && layer.window.x.size <= 9;
}

bool SuitsTensorCores(const Region& region, const Layer& layer) {
  return layer.op == Layer::Op::kConv && SizeOf(region.tensors[layer.input].dtype) == 1 &&
         !IsDepthwise(region, layer);
}

bool IsPlainProduct(const Region& region, const Layer& layer) {
  const Window& window = layer.window;
  return SuitsTensorCores(region, layer) && layer.groups == 1 && layer.given_weights < 0 &&
         window.taps() == 1 && !window.padded() && window.y.stride * window.x.stride == 1;
}

bool SuitsMma(const Region& region, const Layer& layer) {
  const bool halves = region.tensors[layer.input].dtype == DType::kFloat16;
  return SuitsTensorCores(region, layer) ||
         (layer.op == Layer::Op::kConv && halves && layer.groups == 1);
}

int64_t DepthBytes(const Task& task) {
  return int64_t{task.layer().window.taps()} * MatrixLayout(*task.region, task.layer()).tap_depth *
         SizeOf(task.input().dtype);
}

int WidestTile(const Layer& conv) {
  return conv.groups == 1 ? INT32_MAX : WeightLayout::kBandFilters;
}

int64_t Tiles(const Task& task, int rows, int channels) {
  return CeilDiv(task.output_rows(), rows) * CeilDiv(task.output().padded_channels(), channels);
}

// Each of four schedulers has 512 registers for a lane.
int64_t MostRegisters(int64_t threads) {
  return std::min<int64_t>(512 / CeilDiv(threads, 128) / 8 * 8, 255);
}

KernelSpec KernelTactic::SpecOf(Task task, Knobs knobs, const cuda::Gpu& gpu) const {
  if (knobs.erase(kAnySize)) task.region = task.region->any_size.get();
  return Specify(task, knobs, gpu);
}

// A cluster must lie in one group of multiprocessors, which leaves some unused.
int ClustersAtOnce(int cluster, int resident, const cuda::Gpu& gpu) {
  const int usable = cluster <= 2 ? gpu.multiprocessors : gpu.multiprocessors * 10 / 11;
  return std::max(usable * resident / cluster, 1);
}

std::string KernelTactic::Revision(const Task& task, const Knobs& knobs,
                                   const cuda::Gpu& gpu) const {
  return SpecOf(task, knobs, gpu).Revision(gpu);
}

std::unique_ptr<Runner> KernelTactic::Build(const Task& task, const Knobs& knobs,
                                            Toolchain& toolchain) const {
  return std::make_unique<KernelRunner>(task, SpecOf(task, knobs, toolchain.gpu()), toolchain);
}

std::vector<Knobs> Cheapest(std::vector<std::pair<double, Knobs>> estimates, size_t most) {
  std::sort(estimates.begin(), estimates.end());
  estimates.erase(std::unique(estimates.begin(), estimates.end()), estimates.end());
  std::vector<Knobs> chosen;
  for (auto& [cost, knobs] : estimates) {
    if (chosen.size() < most) chosen.push_back(std::move(knobs));
  }
  return chosen;
}

}  // namespace ci8
