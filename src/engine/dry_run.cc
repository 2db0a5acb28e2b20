#include "engine/dry_run.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "jit/revision.h"
#include "jit/sources.h"
#include "support/error.h"
#include "support/parallel.h"
#include "tactics/common/device_weights.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

using Json = nlohmann::json;

Json DescribeCudnn(const Task& task) {
  if (task.layer().op != Layer::Op::kConv) return nullptr;
  try {
    const auto graph = cudnn::MakeConvGraph(*task.region, task.layer(), task.batch, true);
    Json description = Json::parse(graph.Describe());
    description["copies_input"] = graph.copies_input;
    description["steps_left"] = graph.tail.size();
    return description;
  } catch (const Unsupported&) {
    return nullptr;
  }
}

Json DescribeLayer(const Task& task) {
  Json fused = Json::array();
  Json operands = Json::array();
  for (const Step& step : task.layer().epilogue) {
    fused.push_back(ShortName(step));
    if (step.tensor >= 0) operands.push_back(NameOf(task.region->tensors[step.tensor].dtype));
  }
  auto shape = [](const Tensor& tensor) {
    return Json{tensor.height, tensor.width, tensor.channels};
  };
  return {{"name", task.layer().name},
          {"op", TraitsOf(task.layer().op).name},
          {"fused", fused},
          {"input", Describe(task.input())},
          {"output", Describe(task.output())},
          {"input_dtype", NameOf(task.input().dtype)},
          {"output_dtype", NameOf(task.output().dtype)},
          {"operand_dtypes", operands},
          {"window", {task.layer().window.y.size, task.layer().window.x.size}},
          {"zero_point", task.layer().zero_point},
          {"input_shape", shape(task.input())},
          {"output_shape", shape(task.output())},
          {"signature", task.Signature()},
          {"cudnn", DescribeCudnn(task)}};
}

}  // namespace

std::string DescribeProgram(const Program& program, int batch) {
  Json regions = Json::array();
  for (const Region& region : program.regions()) {
    Json layers = Json::array();
    for (int i = 0; i < static_cast<int>(region.layers.size()); ++i) {
      const Task task{&region, {i, 1}, batch};
      layers.push_back(DescribeLayer(task));
    }
    regions.push_back({{"name", region.name},
                       {"arena_bytes", PlanArena(region, batch).size},
                       {"constant_bytes", region.constants_size},
                       {"layers", layers}});
  }
  return regions.dump();
}

std::string CompileKernels(const Program& program, int batch, int architecture, int most,
                           const std::vector<std::string>& tactics) {
  const cuda::Gpu gpu = cuda::TypicalGpu(architecture);
  std::set<std::string> seen;
  std::vector<std::string> sources;
  Json kernels = Json::array();
  auto add = [&](const KernelSpec& spec, const char* tactic, const Task& task, const Knobs& knobs) {
    std::string source = spec.definitions.Build(spec.file, architecture);
    if (!seen.insert(source).second) return;
    kernels.push_back({{"tactic", tactic},
                       {"signature", task.Signature()},
                       {"knobs", knobs},
                       {"shared_bytes", spec.shared_bytes},
                       {"cache_key", CubinKey(source, architecture)}});
    sources.push_back(std::move(source));
  };
  for (const Region& region : program.regions()) {
    for (int first = 0; first < static_cast<int>(region.layers.size()); ++first) {
      for (const Tactic* any : AllTactics()) {
        if (!tactics.empty() && !std::count(tactics.begin(), tactics.end(), any->name())) continue;
        const auto* tactic = dynamic_cast<const KernelTactic*>(any);
        const Task task{&region, {first, any->Takes(region, first, gpu)}, batch};
        if (!tactic || task.span.count == 0) continue;
        std::vector<Knobs> candidates = tactic->Propose(task, gpu);
        candidates.resize(std::min<size_t>(candidates.size(), most));
        for (const Knobs& knobs : candidates) {
          const KernelSpec spec = tactic->Specify(task, knobs, gpu);
          add(spec, tactic->name(), task, knobs);
          for (const KernelSpec& earlier : spec.earlier) add(earlier, tactic->name(), task, knobs);
          if (task.main().given_weights >= 0) {
            add(SpecifyPacking(region, task.main(), *spec.layout, gpu), tactic->name(), task,
                knobs);
          }
        }
      }
    }
  }
  ParallelFor(sources.size(), [&](int64_t i) {
    const auto used = cuda::CompileForResources(sources[i], KernelSources(), architecture);
    kernels.at(i).update({{"registers", used.registers},
                          {"spilled_bytes", used.spilled_bytes},
                          {"static_shared_bytes", used.static_shared_bytes}});
  });
  return kernels.dump();
}

}  // namespace ci8
