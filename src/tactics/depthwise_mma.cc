#include "program/weights.h"
#include "tactics/common/staged_tactic.h"

namespace ci8 {
namespace {

// conv_depthwise_mma.cu explains these.
struct Shape {
  int rows, pairs, down, across, channels;

  static Shape From(const Knobs& knobs) {
    auto knob = [&](const char* name) { return static_cast<int>(knobs.at(name)); };
    return {knob("rows"), knob("pairs"), knob("down"), knob("across"), knob("channels")};
  }
  Knobs ToKnobs() const {
    return {{"rows", rows},
            {"pairs", pairs},
            {"down", down},
            {"across", across},
            {"channels", channels}};
  }
  int height() const { return 16 / pairs * rows * down; }
  int width() const { return 2 * pairs * across; }
  int warps() const { return channels / 16 * down * across; }
};

// Tiles of 14, 16 and 8 pixels a side, with less and less work for a warp.
constexpr Shape kShapes[] = {{7, 7, 1, 1, 64}, {7, 7, 1, 1, 32}, {4, 7, 2, 1, 32}, {4, 8, 2, 1, 32},
                             {2, 4, 1, 1, 64}, {1, 4, 2, 1, 32}, {1, 4, 2, 1, 16}};

class DepthwiseMma final : public StagedTactic {
 public:
  const char* name() const override { return "depthwise_mma"; }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const int taps = task.main().window.y.size;
    std::vector<std::pair<double, Knobs>> estimates;
    for (const Shape& shape : kShapes) {
      if (!Fits(SharedBytes(task, shape), gpu)) continue;
      // A warp's instructions, roughly.
      const double staging = (task.span.count > 1 ? 3.0 : 1.0) *
                             PatchPixels(task, shape.height(), shape.width()) /
                             (shape.down * shape.across);
      const double instructions = 150 + staging + 28 * taps + shape.rows * (8 * taps + 70);
      const double warps = CeilDiv(Blocks(task, shape), gpu.multiprocessors) * shape.warps() / 4.0;
      // A scheduler needs a few warps to hide their waits.
      estimates.push_back({instructions * (warps + 2), shape.ToKnobs()});
    }
    return Cheapest(std::move(estimates), 5);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    const Shape shape = Shape::From(knobs);
    KernelSpec spec = SpecifyStaged("conv_depthwise_mma", task, knobs);
    spec.ReadWeightsAs(QuadLayout(*task.region, task.main()));
    spec.blocks = Blocks(task, shape);
    spec.threads = 32 * shape.warps();
    spec.shared_bytes = SharedBytes(task, shape);
    return spec;
  }

 private:
  bool Suits(const Region& region, const Layer& conv, bool) const override {
    return IsLargeByteDepthwise(region, conv);
  }

  static int64_t Blocks(const Task& task, const Shape& shape) {
    return ImageTiles(task, shape.height(), shape.width()) *
           CeilDiv(task.output().padded_channels(), shape.channels);
  }

  // The size of Staged in conv_depthwise_mma.cu.
  static int64_t SharedBytes(const Task& task, const Shape& shape) {
    const int64_t pixels = RoundUp(PatchPixels(task, shape.height(), shape.width()), 8) + 8;
    return shape.channels * (8 * task.main().window.y.size + pixels) + 128;
  }
};

}  // namespace

const Tactic& DepthwiseMmaTactic() {
  static const DepthwiseMma tactic;
  return tactic;
}

}  // namespace ci8
