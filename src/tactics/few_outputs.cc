#include "program/weights.h"
#include "tactics/common/staged_tactic.h"

namespace ci8 {
namespace {

// A warp takes `rows` x 16 outputs, and a block has `down` x `across` warps.
struct Shape {
  int rows, down, across;

  int height() const { return rows * down; }
  int width() const { return 16 * across; }
};

constexpr Shape kShapes[] = {{16, 2, 2}, {16, 1, 4}, {8, 4, 2}, {8, 2, 2}, {4, 2, 2}, {2, 4, 1}};

class FewOutputs final : public StagedTactic {
 public:
  const char* name() const override { return "few_outputs"; }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const auto& [y, x] = task.main().window;
    std::vector<std::pair<double, Knobs>> estimates;
    for (const Shape& shape : kShapes) {
      if (!Fits(SharedBytes(task, shape), gpu)) continue;
      // Clocks of shared memory.
      const double multiply = shape.down * shape.across * x.size * (4 * shape.rows + 6 * y.size);
      const double tile = multiply + SharedBytes(task, shape) / 32.0;
      const double waves =
          CeilDiv(ImageTiles(task, shape.height(), shape.width()), gpu.multiprocessors);
      estimates.push_back({(waves + 1) * tile,
                           {{"rows", shape.rows}, {"down", shape.down}, {"across", shape.across}}});
    }
    return Cheapest(std::move(estimates), 3);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    auto knob = [&](const char* name) { return static_cast<int>(knobs.at(name)); };
    const Shape shape{knob("rows"), knob("down"), knob("across")};
    KernelSpec spec = SpecifyStaged("conv_few_outputs", task, knobs);
    spec.ReadWeightsAs(SavedLayout(*task.region, task.main()));
    spec.blocks = ImageTiles(task, shape.height(), shape.width());
    spec.threads = 32 * shape.down * shape.across;
    spec.shared_bytes = SharedBytes(task, shape);
    return spec;
  }

 private:
  bool Suits(const Region& region, const Layer& conv, bool) const override {
    auto suits = [](const Axis& axis) {
      return axis.size >= 3 && axis.size <= 15 && axis.stride == 1 && axis.dilation == 1;
    };
    return SuitsMma(region, conv) && conv.groups == 1 &&
           region.tensors[conv.output].channels <= 4 && suits(conv.window.y) &&
           suits(conv.window.x);
  }

  // The size of Staged in conv_few_outputs.cu.
  static int64_t SharedBytes(const Task& task, const Shape& shape) {
    const auto& [y, x] = task.main().window;
    const int64_t plane = RoundUp(PatchPixels(task, shape.height(), shape.width()), 8) + 4;
    return 32 * (plane + 4 * x.size * (y.size / 2 * 2 + 3));
  }
};

}  // namespace

const Tactic& FewOutputsTactic() {
  static const FewOutputs tactic;
  return tactic;
}

}  // namespace ci8
