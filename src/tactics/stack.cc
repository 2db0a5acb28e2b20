#include <algorithm>
#include <array>

#include "support/error.h"
#include "tactics/common/kernel_tactic.h"
#include "tactics/common/stack_plan.h"

namespace ci8 {
namespace {

constexpr int kRows[] = {16, 32, 48, 64, 96, 128, 192, 256};
constexpr int kClusters[] = {1, 2, 4, 8};
constexpr size_t kMostCandidates = 4;

bool FitsSomehow(const Task& task, const cuda::Gpu& gpu) {
  return std::any_of(std::rbegin(kClusters), std::rend(kClusters), [&](int cluster) {
    return StackPlan(task, {kRows[0], cluster, 8}).Fits(gpu);
  });
}

int LongestStack(const Region& region, int first, const cuda::Gpu& gpu) {
  const int most = std::min<int>(kMaxKernelLayers, region.layers.size() - first);
  for (int count = most; count > 1; --count) {
    const Task task{&region, {first, count}, 1};
    if (IsStack(task) && FitsSomehow(task, gpu)) return count;
  }
  return 0;
}

// Roughly, for a kernel a layer.
double ClocksApart(const Task& task, const cuda::Gpu& gpu) {
  double work = task.Operations() / 6000;
  for (int i = 0; i < task.span.count; ++i)
    work += task.output_rows() * task.region->tensors[task.layer(i).output].channels / 8.0;
  return 3000 * task.span.count + work / gpu.multiprocessors;
}

void DefineLayer(SourceBuilder& source, const Task& task, int index, const StackLayer& plan) {
  const Region& region = *task.region;
  const Layer& layer = task.layer(index);
  const Tensor &input = region.tensors[layer.input], &output = region.tensors[layer.output];
  const int first_step = StepsBefore(task, index), skip_step = plan.skip_step - first_step;
  std::string numbers;
  for (int number : BitCast<std::array<int, sizeof plan / sizeof(int)>>(plan))
    numbers += Concat(number, ", ");
  source.Append(Concat("struct Layer", index, " {"))
      .Append(Concat("static constexpr int kIndex = ", index, ";"))
      .Append(Concat("static constexpr StackLayer kPlan{", numbers, "};"))
      .Define("Input", input)
      .Define("Output", output)
      .Define("Skip", plan.fetches_skip ? region.tensors[layer.epilogue[skip_step].tensor] : output)
      .Define(layer.window)
      .Define("Epilogue", {region, layer.epilogue, input.dtype, output, first_step, skip_step})
      .Append("};");
}

class Stack final : public KernelTactic {
 public:
  const char* name() const override { return "stack"; }

  // Tuning every part of a stack as well would take too long, and so would what `excite` takes.
  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const bool follows_mean = first > 0 && region.layers[first - 1].op == Layer::Op::kAveragePool &&
                              region.tensors[region.layers[first].input].pixels() == 1;
    const int count = gpu.has_wgmma() && !follows_mean ? LongestStack(region, first, gpu) : 0;
    for (int back = 1; count > 0 && back <= std::min(first, kMaxKernelLayers - count); ++back) {
      if (LongestStack(region, first - back, gpu) >= back + count) return 0;
    }
    return count;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    std::vector<std::pair<double, Knobs>> estimates;
    for (int cluster : kClusters) {
      for (int rows : kRows) {
        for (int warps : {8, 16}) {
          const StackPlan plan(task, {rows, cluster, warps});
          if (!plan.Fits(gpu)) continue;
          estimates.push_back(
              {plan.Clocks(gpu), {{"rows", rows}, {"cluster", cluster}, {"warps", warps}}});
        }
      }
    }
    const bool hopeless = std::all_of(estimates.begin(), estimates.end(), [&](const auto& one) {
      return one.first > 1.5 * ClocksApart(task, gpu);
    });
    return Cheapest(std::move(estimates), hopeless ? 1 : kMostCandidates);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const StackPlan plan(task,
                         {static_cast<int>(knobs.at("rows")), static_cast<int>(knobs.at("cluster")),
                          static_cast<int>(knobs.at("warps"))});
    KernelSpec spec;
    spec.file = "conv_stack";
    spec.definitions.Append("}\n#include \"stack_layer.h\"\nnamespace ci8 {")
        .Define(knobs)
        .Define("kLayers", task.span.count)
        .Define("kAllWeightBytes", plan.weight_bytes)
        .Define("kPartialsAt", plan.partials_at);
    std::string names;
    for (int i = 0; i < task.span.count; ++i) {
      DefineLayer(spec.definitions, task, i, plan.layers[i]);
      names += Concat(i ? ", Layer" : "Layer", i);
    }
    spec.definitions.Append("#define LAYERS " + names);
    spec.UseClusters(plan.shape.cluster);
    spec.blocks = CeilDiv(task.output_rows(), plan.shape.rows) * spec.cluster;
    spec.threads = 32 * plan.shape.warps;
    spec.shared_bytes = plan.shared_bytes;
    spec.most_resident = KernelSpec::kAllThatFit;
    spec.make_weights = [plan] { return plan.MakeWeights(); };
    return spec;
  }
};

}  // namespace

const Tactic& StackTactic() {
  static const Stack tactic;
  return tactic;
}

}  // namespace ci8
