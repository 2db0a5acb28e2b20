#include <algorithm>

#include "program/weights.h"
#include "tactics/common/staged_tactic.h"

namespace ci8 {
namespace {

bool ReadsOperands(const Layer& layer) {
  return std::any_of(layer.epilogue.begin(), layer.epilogue.end(),
                     [](const Step& step) { return step.tensor >= 0; });
}

bool IsStemConv(const Region& region, const Layer& layer) {
  auto fits = [](const Axis& axis) {
    return axis.size <= 8 && axis.stride <= 4 && axis.dilation == 1;
  };
  return SuitsTensorCores(region, layer) && layer.groups == 1 &&
         region.tensors[layer.input].channels <= 4 && fits(layer.window.y) &&
         fits(layer.window.x) && !ReadsOperands(layer);
}

bool NeverDecreases(const Region& region, const Step& step) {
  if (step.traits().order != StepTraits::kMonotonic) return false;
  const float* scales = region.Data<float>(step.scales);
  return step.scale >= 0 && std::all_of(scales, scales + step.scales.size / sizeof(float),
                                        [](float scale) { return scale >= 0; });
}

bool CanPoolSums(const Region& region, const Layer& conv, const Layer& pool) {
  auto fits = [](const Axis& axis) { return axis.size == 3 && axis.stride == 2; };
  return pool.op == Layer::Op::kMaxPool && fits(pool.window.y) && fits(pool.window.x) &&
         !ReadsOperands(pool) && region.tensors[conv.output].dtype != DType::kFloat16 &&
         std::all_of(conv.epilogue.begin(), conv.epilogue.end(),
                     [&](const Step& step) { return NeverDecreases(region, step); });
}

// The layers of a task, by their part.
struct Parts {
  const Layer *prologue, *conv, *pool;

  explicit Parts(const Task& task) {
    prologue = task.layer().op == Layer::Op::kConv ? nullptr : &task.layer();
    conv = &task.layer(prologue ? 1 : 0);
    pool = conv == &task.last() ? nullptr : &task.last();
  }
};

int64_t Tiles(const Task& task, const Knobs& knobs) {
  const int columns = knobs.at("strips") * (Parts(task).pool ? 7 : 16);
  return task.batch * CeilDiv(task.output().height, knobs.at("rows")) *
         CeilDiv(task.output().width, columns);
}

class Stem final : public KernelTactic {
 public:
  const char* name() const override { return "stem"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    const std::vector<Layer>& layers = region.layers;
    const size_t conv = first + (layers[first].op == Layer::Op::kPointwise);
    if (!gpu.has_mma() || conv == layers.size() || !IsStemConv(region, layers[conv])) return 0;
    if (layers[first].op == Layer::Op::kPointwise &&
        (ReadsOperands(layers[first]) || !FeedsOnlyNext(region, first))) {
      return 0;
    }
    const bool pools =
        FeedsOnlyNext(region, conv) && CanPoolSums(region, layers[conv], layers[conv + 1]);
    const int count = conv - first + 1 + pools;
    size_t steps = 0;
    for (int i = 0; i < count; ++i) steps += layers[first + i].epilogue.size();
    return steps <= kMaxKernelSteps ? count : 0;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const Parts parts(task);
    const Window& window = parts.conv->window;
    std::vector<std::pair<double, Knobs>> estimates;
    for (bool wgmma : {false, true}) {
      const int needed = task.output().padded_channels();
      if (wgmma && (!gpu.has_wgmma() || needed <= 32)) continue;
      const int channels = needed > 32 ? 64 : needed;
      const int strips = wgmma || channels <= 32 ? 4 : 2;  // four warps
      for (int rows : {1, 2, 4, 7}) {
        const int conv_rows = parts.pool ? 2 * rows + 1 : rows;
        const int patch = (conv_rows * window.y.stride + 8) * (16 * strips * window.x.stride + 8);
        if (4 * patch > 30 * 1024) continue;
        const Knobs knobs{
            {"strips", strips}, {"rows", rows}, {"channels", channels}, {"wgmma", wgmma}};
        const double waves = CeilDiv(Tiles(task, knobs), gpu.multiprocessors);
        estimates.push_back({waves * (4 * conv_rows + patch / 128.0), knobs});
      }
    }
    std::vector<Knobs> candidates = Cheapest(std::move(estimates), 4), ahead;
    for (Knobs knobs : candidates) {
      const bool suits = parts.pool ? knobs.at("wgmma") : knobs.at("channels") <= 32;
      if (!gpu.has_wgmma() || !suits || ahead.size() == 2 ||
          Tiles(task, knobs) <= gpu.multiprocessors)
        continue;
      knobs["ahead"] = 1;
      ahead.push_back(knobs);
    }
    candidates.insert(candidates.end(), ahead.begin(), ahead.end());
    return candidates;
  }

  KernelSpec Specify(const Task& task, const Knobs& given, const cuda::Gpu&) const override {
    Knobs knobs = given;
    knobs.insert({"ahead", 0});
    const Region& region = *task.region;
    const auto [prologue, conv, pool] = Parts(task);
    const Tensor& unpooled = region.tensors[conv->output];
    const Window pooling = pool ? pool->window : Window{};
    KernelSpec spec = SpecifyStaged("stem", task, knobs);
    spec.definitions.Define("kPooled", pool != nullptr)
        .DefineSize("kPoolTop", pooling.y.pad_before, pooling.y.open.pad_before)
        .DefineSize("kPoolLeft", pooling.x.pad_before, pooling.x.open.pad_before)
        .DefineSize("kConvHeight", unpooled.height, unpooled.open.height)
        .DefineSize("kConvWidth", unpooled.width, unpooled.open.width)
        .Append(knobs.at("wgmma") ? "#define USE_WGMMA 1" : "#define USE_WGMMA 0");
    spec.ReadWeightsAs(SavedLayout(region, *conv));
    spec.grid_unit = CeilDiv(task.output().padded_channels(), knobs.at("channels"));
    spec.blocks = Tiles(task, knobs) * spec.grid_unit;
    spec.threads = 128;
    spec.most_resident = KernelSpec::kAllThatFit;
    return spec;
  }
};

}  // namespace

const Tactic& StemTactic() {
  static const Stem tactic;
  return tactic;
}

}  // namespace ci8
