#include "engine/schedule.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace ci8 {
namespace {

// Of the arena and the caller's tensors. Larger work fills the GPU alone.
constexpr int64_t kMostBytesOfSmall = 16 << 20;

}  // namespace

Schedule::Schedule(const Assignment& assignment, Stages stages)
    : region_(assignment.region),
      batch_(assignment.batch),
      toolchain_(assignment.toolchain),
      constants_(assignment.constants),
      stages_(std::move(stages)) {
  std::vector<Span> spans;
  std::vector<double> times;
  int64_t workspace_size = 0;
  for (const Stage& stage : stages_.all) {
    std::vector<int> touched = stage.task.Reads();
    touched.push_back(stage.task.last().output);
    std::copy_if(touched.begin(), touched.end(), std::back_inserter(ports_.emplace_back()),
                 [&](int tensor) { return region_.tensors[tensor].is_port(); });
    spans.push_back(stage.task.span);
    times.push_back(stage.choice.best().microseconds);
    workspace_size = std::max(workspace_size, stage.runner->workspace_size());
    uses_cudnn_ |= stage.choice.best().uses_cudnn();
  }
  for (const Layer& layer : region_.layers) allows_overlap_ &= layer.given_weights < 0;
  // Stages share one workspace, and cuDNN's work is captured from one stream.
  if (allows_overlap_ && !uses_cudnn_ && workspace_size == 0) order_ = Order(region_, spans, times);
  plan_ = PlanArena(region_, spans, batch_, order_);
  arena_size_ = plan_.size + workspace_size;
  int64_t bytes = arena_size_;
  for (const Tensor& tensor : region_.tensors) bytes += tensor.is_port() ? tensor.bytes(batch_) : 0;
  is_small_ = allows_overlap_ && !uses_cudnn_ && bytes <= kMostBytesOfSmall;
}

Memory Schedule::MemoryIn(CUdeviceptr arena) const {
  Memory memory(region_, constants_);
  for (size_t i = 0; i < region_.tensors.size(); ++i) {
    if (region_.tensors[i].in_arena()) memory.tensors[i] = arena + plan_.offsets[i];
  }
  memory.workspace = arena + plan_.size;
  return memory;
}

void Schedule::Bind(const std::vector<CUdeviceptr>& arguments, Memory& memory) const {
  auto argument = arguments.begin();
  for (const Port& port : region_.inputs) memory.tensors[port.tensor] = *argument++;
  for (const Port& port : region_.outputs) memory.tensors[port.tensor] = *argument++;
}

void Schedule::Launch(size_t index, Memory& memory, Queue& queue) const {
  const Stage& stage = stages_.all[index];
  std::unique_lock lock(cudnn_mutex_, std::defer_lock);
  if (stage.choice.best().uses_cudnn()) lock.lock();
  memory.backwards = index % 2;
  memory.upcoming = stages_.all[(index + 1) % stages_.all.size()].runner->Constants(memory);
  stage.runner->Launch(memory, queue);
}

void Schedule::LaunchAll(Memory& memory, CUstream stream) const {
  StreamQueue queue(stream);
  for (size_t i = 0; i < stages_.all.size(); ++i) Launch(i, memory, queue);
}

nlohmann::json Schedule::Profile() const {
  using Json = nlohmann::json;
  const cuda::Gpu& gpu = toolchain_.gpu();
  Json stages = Json::array();
  for (const Stage& stage : stages_.all) {
    const Task& task = stage.task;
    const Choice& choice = stage.choice;
    Json names = Json::array();
    for (int i = 0; i < task.span.count; ++i) names.push_back(task.layer(i).name);
    Json candidates = Json::parse(choice.ToJson());
    for (Json& candidate : candidates) {
      for (const char* for_cache : {"revision", "failures", "retry_at", "differs"})
        candidate.erase(for_cache);
    }
    const double floor = std::max(task.Bytes() / gpu.bytes_per_second,
                                  task.Operations() / gpu.int8_operations_per_second);
    stages.push_back({{"layers", names},
                      {"op", TraitsOf(task.main().op).name},
                      {"signature", task.Signature()},
                      {"tactic", choice.best().tactic},
                      {"microseconds", choice.best().microseconds},
                      {"floor_microseconds", 1e6 * floor},
                      {"candidates", candidates}});
    if (order_.has_branches()) stages.back()["after"] = order_.Awaited(stages.size() - 1);
  }
  return Json{{"environment", toolchain_.Environment()},
              {"batch", batch_},
              {"tuned", stages_.tuned},
              {"arena_bytes", arena_size_},
              {"stages", stages}};
}

}  // namespace ci8
