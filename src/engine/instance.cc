#include "engine/instance.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace ci8 {

Instance::Instance(const Region& region, int batch, Toolchain& toolchain, CUdeviceptr constants,
                   const Settings& settings)
    : region_(region),
      batch_(batch),
      toolchain_(toolchain),
      stages_(Tune(region, batch, toolchain, constants, settings)),
      memory_(region, constants) {
  std::vector<Span> spans;
  int64_t workspace_size = 0;
  for (const Stage& stage : stages_) {
    Edge edge{spans.size(), stage.task.Reads(), {}, {}};
    edge.tensors.push_back(stage.task.last().output);
    edge.tensors.erase(
        std::remove_if(edge.tensors.begin(), edge.tensors.end(),
                       [&](int tensor) { return !region.tensors[tensor].is_port(); }),
        edge.tensors.end());
    if (!edge.tensors.empty()) edges_.push_back(std::move(edge));
    spans.push_back(stage.task.span);
    workspace_size = std::max(workspace_size, stage.runner->workspace_size());
  }
  plan_ = PlanArena(region, spans, batch);
  arena_size_ = plan_.size + workspace_size;
  arena_ = cuda::Allocate(arena_size_);
}

Instance::~Instance() {
  try {
    const cuda::Device::Scope scope(toolchain_.device());
    cuda::Driver().cuEventSynchronize(finished_.get());
  } catch (const std::runtime_error&) {
    // At exit the driver may be gone already.
  }
}

void Instance::Bind(const std::vector<CUdeviceptr>& arguments, CUdeviceptr arena) {
  for (size_t i = 0; i < region_.tensors.size(); ++i) {
    if (region_.tensors[i].in_arena()) memory_.tensors[i] = arena + plan_.offsets[i];
  }
  memory_.workspace = arena + plan_.size;
  auto argument = arguments.begin();
  for (const Port& port : region_.inputs) memory_.tensors[port.tensor] = *argument++;
  for (const Port& port : region_.outputs) memory_.tensors[port.tensor] = *argument++;
}

void Instance::LaunchStage(size_t index, Queue& queue) {
  memory_.backwards = index % 2;
  stages_[index].runner->Launch(memory_, queue);
}

void Instance::LaunchAll(CUstream stream) {
  StreamQueue queue(stream);
  for (size_t i = 0; i < stages_.size(); ++i) LaunchStage(i, queue);
}

std::vector<CUdeviceptr> Instance::AddressesOf(const Edge& edge) const {
  std::vector<CUdeviceptr> addresses;
  for (int tensor : edge.tensors) addresses.push_back(memory_.tensors[tensor]);
  return addresses;
}

void Instance::Capture() {
  graph_ = CapturedGraph([&](StreamQueue& queue) {
    auto edge = edges_.begin();
    for (size_t i = 0; i < stages_.size(); ++i) {
      queue.RecordNodes(nullptr);
      if (edge != edges_.end() && edge->stage == i) {
        edge->addresses = AddressesOf(*edge);
        edge->nodes.clear();
        queue.RecordNodes(&edge++->nodes);
      }
      LaunchStage(i, queue);
    }
  });
}

void Instance::Repoint() {
  for (Edge& edge : edges_) {
    const bool unchanged = std::equal(
        edge.tensors.begin(), edge.tensors.end(), edge.addresses.begin(), edge.addresses.end(),
        [&](int tensor, CUdeviceptr address) { return memory_.tensors[tensor] == address; });
    if (unchanged) continue;
    edge.addresses.clear();  // unknown, if an update fails
    UpdateQueue queue(graph_.executable.get(), edge.nodes);
    LaunchStage(edge.stage, queue);
    edge.addresses = AddressesOf(edge);
  }
}

void Instance::Run(const std::vector<CUdeviceptr>& arguments, CUstream stream, bool capturing) {
  if (capturing) {
    captured_by_caller_ = true;
    const auto arena = captured_arenas_.Take(arena_size_, toolchain_.device().ordinal(), stream);
    Bind(arguments, arena->address);
    return LaunchAll(stream);
  }
  if (captured_by_caller_) captured_arenas_.FreeIdle();
  Bind(arguments, arena_.get());
  CI8_CUDA(cuStreamWaitEvent, stream, finished_.get(), 0);
  try {
    if (graph_.executable.get()) {
      Repoint();
      graph_.Launch(stream);
    } else {
      // Outside a capture first, in case cuDNN loads or allocates on a first launch.
      LaunchAll(stream);
      Capture();
    }
  } catch (...) {
    cuda::Driver().cuEventRecord(finished_.get(), stream);  // some layers may be running
    throw;
  }
  CI8_CUDA(cuEventRecord, finished_.get(), stream);
}

std::string Instance::Profile() const {
  using Json = nlohmann::json;
  const cuda::Gpu& gpu = toolchain_.gpu();
  Json stages = Json::array();
  for (const auto& [task, choice, runner] : stages_) {
    Json names = Json::array();
    for (int i = 0; i < task.span.count; ++i) names.push_back(task.layer(i).name);
    Json candidates = Json::parse(choice.ToJson());
    for (Json& candidate : candidates) {
      for (const char* for_cache : {"revision", "failures", "retry_at"}) candidate.erase(for_cache);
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
  }
  return Json{{"environment", toolchain_.Environment()},
              {"batch", batch_},
              {"arena_bytes", arena_size_},
              {"stages", stages}}
      .dump();
}

}  // namespace ci8
