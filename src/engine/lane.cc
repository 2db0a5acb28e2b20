#include "engine/lane.h"

#include <algorithm>

#include "tactics/common/graph_queue.h"

namespace ci8 {

Lane::Lane(const Schedule& schedule, const cuda::Device& device, bool may_capture)
    : schedule_(schedule),
      may_capture_(may_capture),
      arena_(cuda::Allocate(schedule.arena_size())),
      memory_(schedule.MemoryIn(arena_.get())),
      runs_(device) {}

std::vector<CUdeviceptr> Lane::AddressesOf(size_t stage) const {
  std::vector<CUdeviceptr> addresses;
  for (int tensor : schedule_.PortsOf(stage)) addresses.push_back(memory_.tensors[tensor]);
  return addresses;
}

template <class RecordingQueue>
void Lane::Record(size_t stage, RecordingQueue& queue) {
  if (stage == 0) edges_.clear();
  queue.RecordNodes(nullptr);
  if (!schedule_.PortsOf(stage).empty()) {
    edges_.push_back({stage, AddressesOf(stage), {}});
    queue.RecordNodes(&edges_.back().nodes);
  }
  schedule_.Launch(stage, memory_, queue);
}

CapturedGraph Lane::BuildGraph() {
  GraphQueue queue;
  std::vector<CUgraphNode> ends;  // by stage
  for (size_t stage = 0; stage < schedule_.stages().all.size(); ++stage) {
    if (schedule_.order().has_branches()) {
      std::vector<CUgraphNode> awaited;
      for (int earlier : schedule_.order().Awaited(stage)) awaited.push_back(ends[earlier]);
      queue.Follow(std::move(awaited));
    }
    Record(stage, queue);
    ends.push_back(queue.newest());
  }
  return queue.Finish();
}

void Lane::Repoint() {
  for (Edge& edge : edges_) {
    const std::vector<int>& ports = schedule_.PortsOf(edge.stage);
    const bool unchanged = std::equal(
        ports.begin(), ports.end(), edge.addresses.begin(), edge.addresses.end(),
        [&](int tensor, CUdeviceptr address) { return memory_.tensors[tensor] == address; });
    if (unchanged) continue;
    edge.addresses.clear();  // unknown, if an update fails
    UpdateQueue queue(graph_.executable.get(), edge.nodes);
    schedule_.Launch(edge.stage, memory_, queue);
    edge.addresses = AddressesOf(edge.stage);
  }
}

void Lane::Enqueue(CUstream stream) {
  if (graph_.executable.get()) return graph_.Launch(stream);
  // Outside a capture first, in case cuDNN loads or allocates on a first launch.
  schedule_.LaunchAll(memory_, stream);
  if (!may_capture_) return;
  graph_ = CapturedGraph([&](StreamQueue& queue) {
    for (size_t stage = 0; stage < schedule_.stages().all.size(); ++stage) Record(stage, queue);
  });
}

void Lane::Run(const std::vector<CUdeviceptr>& arguments, CUstream stream) {
  std::lock_guard lock(mutex_);
  schedule_.Bind(arguments, memory_);
  if (graph_.executable.get()) {
    Repoint();
  } else if (!schedule_.uses_cudnn()) {
    graph_ = BuildGraph();
  }
  runs_.Enqueue(stream, [&] { Enqueue(stream); });
}

}  // namespace ci8
