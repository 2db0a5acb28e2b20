#include <algorithm>
#include <numeric>

#include "tactics/common/kernel_tactic.h"
#include "tactics/common/row_teams.h"

namespace ci8 {
namespace {

constexpr int kBusyThreads = 512;  // on a multiprocessor
constexpr int kWidestTile = 128, kMomentsBytes = 16;
// Every block of the second kernel merges the slices of its channels again.
constexpr int kMostSlices = 128;

int VectorOf(const Task& task) { return 16 / SizeOf(task.input().dtype); }
int64_t PlaneOf(const Task& task) { return task.layer().over_pixels ? task.input().pixels() : 1; }
bool HasOpenPlane(const Task& task) {
  return task.layer().over_pixels && task.input().open.pixels();
}

std::vector<Knobs> ProposeRows(const Task& task, const cuda::Gpu& gpu) {
  const int groups = task.layer().groups, channels = task.input().channels;
  const int span = task.input().padded_channels() / groups;
  if (PlaneOf(task) > 1 || HasOpenPlane(task) ||
      (groups > 1 && (channels % kChannelAlignment || span % 4)))
    return {};
  const Rows rows{task.output_rows() * groups, span, std::gcd(span, VectorOf(task))};
  std::vector<Knobs> proposed = ProposeTeams(rows, 4, 4, gpu);
  // Blocks that stay fetch their constants once, and many short blocks are slow to start.
  for (Knobs& knobs : proposed) {
    const int64_t threads = CeilDiv(rows.count, knobs.at("rows")) * knobs.at("lanes");
    knobs["loops"] = threads > kBusyThreads * gpu.multiprocessors;
  }
  return proposed;
}

std::vector<Knobs> ProposePlanes(const Task& task, const cuda::Gpu& gpu) {
  const int vector = VectorOf(task), channels = task.input().padded_channels();
  const int64_t plane = PlaneOf(task), planes = task.output_rows() / plane;
  std::vector<Knobs> proposed;
  auto propose = [&](int tile, int threads, int blocks_each) {
    while (tile > kChannelAlignment && RoundUp(channels, tile) * 4 > channels * 5) tile /= 2;
    const int lanes = tile / vector;
    while (threads > 32 && threads / lanes >= 2 * plane) threads /= 2;
    const int64_t wanted = blocks_each * gpu.multiprocessors / (planes * CeilDiv(channels, tile));
    const int64_t most = std::min<int64_t>(plane * lanes / (2 * threads), kMostSlices);
    int64_t slices = 1;
    while (2 * slices <= std::min(wanted, most)) slices *= 2;
    const Knobs knobs{
        {"vector", vector}, {"lanes", lanes}, {"threads", threads}, {"slices", slices}};
    if (!std::count(proposed.begin(), proposed.end(), knobs)) proposed.push_back(knobs);
  };
  propose(32, 256, 4);
  propose(kWidestTile, 256, 8);
  propose(32, 512, 1);
  // With few planes, a narrow tile leaves fewer slices to merge. A small plane needs one kernel.
  const bool is_small = plane * kChannelAlignment / vector <= 512 * 8;
  if (planes < 8) propose(kChannelAlignment, 512, !is_small);
  return proposed;
}

SourceBuilder& DefineNorm(SourceBuilder& definitions, const Task& task) {
  const Layer& layer = task.layer();
  return definitions.Define("Input", task.input())
      .Define("Output", task.output())
      .Define("Epilogue", {*task.region, layer.epilogue, DType::kFloat32, task.output()})
      .Define("kGroups", layer.groups)
      .Define("kCentered", layer.centered);
}

KernelSpec SpecifyRows(const Task& task, const Knobs& knobs) {
  const int64_t teams = CeilDiv(task.output_rows(), knobs.at("rows")) * task.layer().groups;
  KernelSpec spec = SpecifyTeams("normalize_rows", teams, knobs);
  DefineNorm(spec.definitions, task);
  if (knobs.at("loops")) {
    spec.most_resident = KernelSpec::kAllThatFit;
    spec.grid_unit = task.layer().groups;
  }
  return spec;
}

KernelSpec SpecifyPlanes(const Task& task, const Knobs& knobs) {
  const int channels = task.input().channels, group = channels / task.layer().groups;
  const int tile = knobs.at("lanes") * knobs.at("vector");
  const int64_t tiles = CeilDiv(task.input().padded_channels(), tile);
  const int64_t slices = task.output_rows() / PlaneOf(task) * knobs.at("slices");
  const int segment = tiles == 1 ? group : std::gcd(tile, group);
  auto kernel = [&](bool measures, bool applies) {
    KernelSpec spec;
    spec.file = "normalize_planes";
    spec.blocks = slices * tiles;
    spec.threads = knobs.at("threads");
    DefineNorm(spec.definitions, task)
        .Define(knobs)
        .DefineSize("kPlane", PlaneOf(task), HasOpenPlane(task))
        .Define("kSegment", segment)
        .Define("kMeasures", measures)
        .Define("kApplies", applies);
    return spec;
  };
  if (knobs.at("slices") == 1 && segment == group) return kernel(true, true);
  KernelSpec spec = kernel(false, true);
  spec.earlier = {kernel(true, false)};
  spec.workspace_bytes = slices * (channels / segment) * kMomentsBytes;
  return spec;
}

class Normalize final : public KernelTactic {
 public:
  const char* name() const override { return "normalize"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  // What does not suit the kernel for rows is a plane of one pixel.
  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const std::vector<Knobs> for_rows = ProposeRows(task, gpu);
    return for_rows.empty() ? ProposePlanes(task, gpu) : for_rows;
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    return knobs.count("rows") ? SpecifyRows(task, knobs) : SpecifyPlanes(task, knobs);
  }
};

}  // namespace

const Tactic& NormalizeTactic() {
  static const Normalize tactic;
  return tactic;
}

}  // namespace ci8
