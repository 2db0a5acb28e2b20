#include <algorithm>

#include "program/weights.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr std::pair<int, int> kTiles[] = {{1, 1}, {1, 2}, {2, 2}, {4, 1},
                                          {4, 2}, {4, 4}, {7, 1}, {7, 2}};

int64_t Threads(const Task& task, int rows, int columns) {
  const Tensor& output = task.output();
  return task.batch * CeilDiv(output.height, rows) * CeilDiv(output.width, columns) *
         output.padded_channels() / 4;
}

int InputsSeen(const Axis& axis, int outputs) {
  return std::min(outputs * axis.size, (outputs - 1) * axis.stride + axis.extent());
}

// For four channels.
int FilterRegisters(const Window& window, DType dtype) {
  return window.y.size * RoundUp(window.x.size, 4) * SizeOf(dtype);
}

class Depthwise final : public KernelTactic {
 public:
  const char* name() const override { return "depthwise"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    const Layer& layer = region.layers[first];
    return IsDepthwise(region, layer) &&
           FilterRegisters(layer.window, region.tensors[layer.input].dtype) <= 128;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const auto& [y, x] = task.layer().window;
    const int quads = CeilDiv(x.size, 4), steps = task.layer().epilogue.size();
    const bool floats = IsFloat(task.input().dtype);
    const int filter = FilterRegisters(task.layer().window, task.input().dtype);
    std::vector<std::pair<double, Knobs>> estimates;
    for (const auto& [rows, columns] : kTiles) {
      const int lines = InputsSeen(y, rows), loads = lines * InputsSeen(x, columns);
      const int registers = 4 * rows * columns + filter + loads * SizeOf(task.input().dtype) / 2;
      if (registers > 160 && rows * columns > 1) continue;
      const int unpacking = floats ? 4 * loads : 6 * lines * columns * quads;
      const int products = y.size * (floats ? x.size : quads);
      const double instructions =
          60 + 3 * filter + 5 * loads + unpacking + 4 * rows * columns * (products + 2 + steps);
      // A scheduler needs a few warps to hide their waits.
      const double warps = Threads(task, rows, columns) / (32.0 * 4 * gpu.multiprocessors);
      estimates.push_back({instructions * (warps + 3), {{"rows", rows}, {"columns", columns}}});
    }
    return Cheapest(std::move(estimates), 3);
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const override {
    const int64_t threads = Threads(task, knobs.at("rows"), knobs.at("columns"));
    KernelSpec spec;
    spec.file = "conv_depthwise";
    spec.threads = threads < 256 * gpu.multiprocessors ? 64 : 128;
    spec.blocks = CeilDiv(threads, spec.threads);
    spec.definitions.DefineLayer(*task.region, task.layer()).Define(knobs);
    spec.ReadWeightsAs(QuadLayout(*task.region, task.layer()));
    return spec;
  }
};

}  // namespace

const Tactic& DepthwiseTactic() {
  static const Depthwise tactic;
  return tactic;
}

}  // namespace ci8
