#include <algorithm>

#include "support/error.h"
#include "tactics/common/hopper_epilogue.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kMostPixels = 1 << 16;   // so that the `pool` tactic's float sums are exact too
constexpr int kMostWeightChunks = 12;  // in the registers of a thread
constexpr size_t kMostCandidates = 4;

bool IsMeanOfBytes(const Region& region, const Layer& layer) {
  const Tensor& input = region.tensors[layer.input];
  return layer.op == Layer::Op::kAveragePool && SizeOf(input.dtype) == 1 && input.aligned() &&
         layer.window.y.size == input.height && layer.window.x.size == input.width &&
         !layer.window.padded() && input.pixels() <= kMostPixels &&
         region.tensors[layer.output].pixels() == 1;
}

// Whether a layer is a dense one of bytes, and the only reader of the one before.
bool IsNextDense(const Region& region, int index) {
  return FeedsOnlyNext(region, index - 1) && IsPlainProduct(region, region.layers[index]);
}

// The step of the last layer that reads the gate, or -1 if the task is no squeeze-and-excite.
int GateStep(const Task& task) {
  const Layer& last = task.last();
  const int gate = task.layer(2).output;
  if (last.op != Layer::Op::kPointwise || last.input != task.layer().input ||
      !task.output().SameShape(task.input()) || task.output().dtype == DType::kInt64 ||
      task.region->tensors[gate].channels != task.input().channels || !IsHandedOn(task, 2) ||
      WritesOf(*task.region, task.span).size() > 1) {
    return -1;
  }
  for (size_t i = 0; i < last.epilogue.size(); ++i) {
    if (last.epilogue[i].tensor == gate) return i;
  }
  return -1;
}

// The sizes that follow from a task and its knobs, as excite.cu derives them.
struct Geometry {
  const Task& task;
  const int threads, cluster, by_channels, groups;
  const bool gates = task.span.count == 4;
  const int vectors = CeilDiv(task.input().padded_channels() / 16, by_channels ? cluster : 1);
  const int pixels = CeilDiv(task.input().pixels(), by_channels ? 1 : cluster);
  const int hidden =
      16 * CeilDiv(task.region->tensors[task.layer(1).output].padded_channels() / 16, groups);

  int WeightChunks(int outputs, int chunks) const {
    int team = 1;
    while (team < 32 && team < chunks && 2 * team * outputs <= threads) team *= 2;
    return outputs > threads ? kMostWeightChunks + 1 : CeilDiv(chunks, team);
  }

  bool Fits(const cuda::Gpu& gpu) const {
    const int second = gates ? WeightChunks(16 * vectors, hidden / 16) : 0;
    return 4 * vectors <= threads && WeightChunks(hidden, vectors) + second <= kMostWeightChunks &&
           SharedBytes() + kMaxKernelSteps * kMaxTableBytes <= gpu.shared_per_block;
  }

  int SharedBytes() const {
    const int channels = 16 * vectors;
    return 64 * threads + 5 * (channels + hidden) +
           4 * cluster * (by_channels ? hidden : channels) +
           4 * channels * ConstantsPerChannel(task.layer(0)) +
           4 * hidden * ConstantsPerChannel(task.layer(1)) +
           (gates ? 4 * channels * ConstantsPerChannel(task.layer(2)) : 0) + 32;
  }

  int64_t Blocks() const { return int64_t{task.batch} * groups * cluster; }

  // Roughly.
  double Clocks(const cuda::Gpu& gpu) const {
    const int resident = 512 / threads;
    const int64_t waves = CeilDiv(Blocks() / cluster, ClustersAtOnce(cluster, resident, gpu));
    const int64_t together = std::min<int64_t>(CeilDiv(Blocks(), gpu.multiprocessors), resident);
    const int64_t passes = CeilDiv(pixels, std::max(threads / vectors, 1));
    const double waits = 2500 + (800 * CeilDiv(passes, 8) + 60 * passes) * (1 + gates) +
                         (cluster > 1) * 500 + (vectors == 1 && by_channels) * 100 * passes;
    const double work =
        16.0 * pixels * vectors / (gates ? 11 : 40) + (1 + gates) * vectors * hidden / 4.0;
    return waves * (waits + together * work);
  }
};

class Excite final : public KernelTactic {
 public:
  const char* name() const override { return "excite"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    if (!IsMeanOfBytes(region, region.layers[first]) || !IsNextDense(region, first + 1)) return 0;
    const Task whole{&region, {first, 4}, 1}, head{&region, {first, 2}, 1};
    const bool gates = whole.span.end() <= static_cast<int>(region.layers.size()) &&
                       IsNextDense(region, first + 2) && GateStep(whole) >= 0;
    return gates && CanRun(whole, gpu) ? 4 : CanRun(head, gpu) ? 2 : 0;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const int most_blocks = gpu.has_wgmma() ? 8 : 1, most_groups = task.span.count == 4 ? 1 : 64;
    std::vector<std::pair<double, Knobs>> estimates;
    for (int cluster = 1; cluster <= most_blocks; ++cluster) {
      for (int groups = 1; groups <= most_groups; groups *= 2) {
        for (int by_channels = 0; by_channels <= (cluster > 1); ++by_channels) {
          for (int threads : {256, 512}) {
            const Geometry geometry{task, threads, cluster, by_channels, groups};
            if (!geometry.Fits(gpu)) continue;
            estimates.push_back({geometry.Clocks(gpu),
                                 {{"threads", threads},
                                  {"cluster", cluster},
                                  {"by_channels", by_channels},
                                  {"groups", groups}}});
          }
        }
      }
    }
    // Each image reads all the weights, which for a classifier soon takes longer than a kernel.
    const bool hopeless = task.span.count == 2 && task.batch > 4;
    return Cheapest(std::move(estimates), hopeless ? 1 : kMostCandidates);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    auto knob = [&](const char* name) { return static_cast<int>(knobs.at(name)); };
    const Geometry geometry{task, knob("threads"), knob("cluster"), knob("by_channels"),
                            knob("groups")};
    const Region& region = *task.region;
    KernelSpec spec;
    spec.file = "excite";
    spec.definitions.Define("Input", task.input());
    constexpr const char* kTensors[] = {"Pooled", "Hidden", "Gate", "Output"};
    constexpr const char* kSteps[] = {"PoolEpilogue", "HiddenEpilogue", "GateEpilogue", "Epilogue"};
    for (int i = 0; i < 4; ++i) {
      const bool exists = i < task.span.count;
      const Layer& layer = task.layer(exists ? i : 0);
      const Tensor& result = region.tensors[layer.output];
      spec.definitions.Define(kTensors[i], result)
          .Define(kSteps[i],
                  {region, exists ? layer.epilogue : std::vector<Step>{},
                   region.tensors[layer.input].dtype, result, StepsBefore(task, exists ? i : 0),
                   exists && i == 3 ? GateStep(task) : -1});
    }
    spec.definitions.Define(knobs)
        .Define("kHiddenCorrects", task.layer(1).zero_point != 0)
        .Define("kGateCorrects", geometry.gates && task.layer(2).zero_point != 0)
        .Define("kSharedBytes", geometry.SharedBytes())
        .Append(Concat("#define GATES ", geometry.gates));
    spec.UseClusters(geometry.cluster);
    spec.blocks = geometry.Blocks();
    spec.threads = geometry.threads;
    spec.shared_bytes = geometry.SharedBytes();
    return spec;
  }

 private:
  bool CanRun(const Task& task, const cuda::Gpu& gpu) const {
    return StepsBefore(task, task.span.count) <= kMaxKernelSteps && !Propose(task, gpu).empty();
  }
};

}  // namespace

const Tactic& ExciteTactic() {
  static const Excite tactic;
  return tactic;
}

}  // namespace ci8
