#include <algorithm>
#include <numeric>

#include "program/view.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kThreads = 256;
constexpr int kBusyThreads = 1024;                  // on a multiprocessor
constexpr int kFewestLoads = 4, kMostLoads = 1024;  // of a thread; the most bounds a sum's error

// How the kernel walks a view, in the terms of reduce.cu.
struct Walk {
  bool split_is_fastest;
  int along = 1, across = 1;
  int64_t slots, length;
  bool is_open;  // the length

  explicit Walk(const Task& task) {
    View view = task.layer().views[0];
    const int channels = task.output().channels, widest = 16 / SizeOf(task.input().dtype);
    length = view.size(1), is_open = view.is_open(1);
    auto distance = [&](int axis) {
      const Mode& fastest = view.axes[axis].back();
      const bool moves = fastest.table < 0 ? fastest.varies() : fastest.size > 1;
      const Place step = OffsetOf(*task.region, view, fastest, moves);
      const int64_t pixel = task.input().storage == Storage::kNchw ? 1 : task.input().pitch();
      const int64_t channel = task.input().storage == Storage::kNchw ? task.input().pixels() : 1;
      return moves ? std::abs(step.pixel * pixel + step.channel * channel) : INT64_MAX;
    };
    split_is_fastest = distance(1) <= distance(0);
    // A ragged last load stays within the padded channels.
    if (view.axes[1].size() == 1 && view.axes[1][0].table < 0 && split_is_fastest) {
      view.axes[1][0].size = RoundUp(length, kChannelAlignment);
      view.axes[1][0].open.size = 0;
    }
    const int run = std::gcd(RunLength(*task.region, view, split_is_fastest),
                             split_is_fastest ? widest : std::gcd(widest, channels));
    if (run >= 4 && task.input().aligned()) (split_is_fastest ? along : across) = run;
    slots = channels <= 2 ? channels : RoundUp(channels, 4);
  }

  // A block's results are whole quads, and its loads whole sectors.
  int WidestSplit() const {
    if (split_is_fastest) return kThreads / std::min<int64_t>(slots, 4);
    return kThreads / (across > 1 ? 4 : 16);
  }

  int64_t FewestSlices(int split) const {
    return CeilDiv(CeilDiv(length, along), split * kMostLoads);
  }

  // The walk of a second kernel over the partial results.
  Walk Resumed(int64_t slices) const {
    Walk walk = *this;
    walk.split_is_fastest = true, walk.along = walk.across = 1, walk.length = slices;
    walk.is_open = false;
    return walk;
  }
};

bool OfIntegers(const Task& task) { return task.input().dtype == DType::kInt32; }

int SplitFor(int64_t wanted, int64_t most) {
  int split = 1;
  while (split < wanted && 2 * split <= most) split *= 2;
  return split;
}

KernelSpec SpecifyWalk(const Task& task, const Walk& walk, int split, int64_t slices,
                       bool resumes) {
  const Layer& layer = task.layer();
  const Reduction kind = layer.reduction;
  const DType result = FindsIndex(kind) || OfIntegers(task) ? DType::kInt32 : DType::kFloat32;
  KernelSpec spec;
  spec.file = "reduce";
  spec.threads = kThreads;
  spec.blocks = CeilDiv(task.output_rows() * walk.slots, kThreads / split * walk.across) * slices;
  spec.definitions.DefineViews(*task.region, layer)
      .Define("Output", task.output())
      .Define("Epilogue", {*task.region, layer.epilogue, result, task.output()})
      .Define("kSums", kind == Reduction::kSum || kind == Reduction::kSumSquares)
      .Define("kSquares", kind == Reduction::kSumSquares)
      .Define("kNegates", kind == Reduction::kMin || kind == Reduction::kArgMin)
      .Define("kFindsIndex", FindsIndex(kind))
      .Define("kThreads", kThreads)
      .Define("kSplit", split)
      .Define("kSplitIsFastest", walk.split_is_fastest)
      .Define("kAlong", walk.along)
      .Define("kAcross", walk.across)
      .Define("kSlots", walk.slots)
      .DefineSize("kLength", walk.length, walk.is_open)
      .Define("kSlices", slices)
      .Define("kResumes", resumes);
  return spec;
}

class Reduce final : public KernelTactic {
 public:
  const char* name() const override { return "reduce"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const Walk walk(task);
    const int64_t items = task.output_rows() * walk.slots / walk.across;
    const int64_t loads = CeilDiv(walk.length, walk.along);
    const int64_t idle = CeilDiv(kBusyThreads * gpu.multiprocessors, items);
    const int64_t wanted = std::max(std::min(idle, CeilDiv(loads, kFewestLoads)),
                                    walk.split_is_fastest ? std::min<int64_t>(loads, 4) : 1);
    std::vector<Knobs> proposed;
    auto propose = [&](int split, int64_t slices) {
      slices = std::max(slices, walk.FewestSlices(split));
      const Knobs knobs{{"split", split}, {"slices", slices}};
      if (!std::count(proposed.begin(), proposed.end(), knobs)) proposed.push_back(knobs);
    };
    const int split = SplitFor(wanted, walk.WidestSplit()), narrow = std::max(split / 4, 1);
    // A second kernel costs as much as a few batches of loads.
    const int64_t each = CeilDiv(loads, split);
    if (each > 16) propose(split, wanted / split);
    if (each <= 128) propose(split, 1);
    propose(narrow, each > 16 ? wanted / narrow : 1);
    propose(SplitFor(std::min(4 * wanted, loads), walk.WidestSplit()),
            each > 16 ? wanted / split : 1);
    return proposed;
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const Walk walk(task);
    // The knobs may have been made for another size.
    const int first_split = SplitFor(knobs.at("split"), walk.WidestSplit());
    const int64_t slices = std::max(knobs.at("slices"), walk.FewestSlices(first_split));
    const KernelSpec first = SpecifyWalk(task, walk, first_split, slices, false);
    if (slices == 1) return first;
    const Walk resumed = walk.Resumed(slices);
    const int split = SplitFor(CeilDiv(slices, kFewestLoads), resumed.WidestSplit());
    KernelSpec spec = SpecifyWalk(task, resumed, split, 1, true);
    spec.earlier = {first};
    const int partial_bytes = OfIntegers(task) ? 16 : 8;
    spec.workspace_bytes = task.output_rows() * walk.slots * slices * partial_bytes;
    return spec;
  }
};

}  // namespace

const Tactic& ReduceTactic() {
  static const Reduce tactic;
  return tactic;
}

}  // namespace ci8
