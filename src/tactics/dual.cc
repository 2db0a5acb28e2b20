// Runs a layer that writes float16, and the pointwise layer after it, as one kernel with two
// outputs. That is a residual stream and its int8 form, which the next product reads.
#include <algorithm>
#include <array>

#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

// The tactics whose kernels store through output.cuh. Saved knobs hold a place in this list.
constexpr std::array kInner = {"normalize", "wgmma", "mma", "split_k", "persistent", "dp4a"};
constexpr size_t kMostOfEach = 2;

const KernelTactic& Inner(int64_t place) {
  return dynamic_cast<const KernelTactic&>(FindTactic(kInner.at(place)));
}

Task FirstOf(const Task& task) { return {task.region, {task.span.first, 1}, task.batch}; }

bool NeedsOnlyItsInput(const Layer& layer) {
  return layer.op == Layer::Op::kPointwise &&
         std::none_of(layer.epilogue.begin(), layer.epilogue.end(),
                      [](const Step& step) { return step.tensor >= 0 || step.table; });
}

class Dual final : public KernelTactic {
 public:
  const char* name() const override { return "dual"; }

  int Takes(const Region& region, int first, const cuda::Gpu& gpu) const override {
    if (first + 1 == static_cast<int>(region.layers.size())) return 0;
    const Layer &layer = region.layers[first], &next = region.layers[first + 1];
    const Tensor& stream = region.tensors[layer.output];
    if (stream.dtype != DType::kFloat16 || !stream.in_arena() || stream.is_slice() ||
        next.input != layer.output || !NeedsOnlyItsInput(next) || FeedsOnlyNext(region, first) ||
        !region.tensors[next.output].aligned() ||
        layer.epilogue.size() + next.epilogue.size() > kMaxKernelSteps) {
      return 0;
    }
    auto takes = [&](const char* inner) {
      return FindTactic(inner).Takes(region, first, gpu) == 1;
    };
    return std::any_of(kInner.begin(), kInner.end(), takes) ? 2 : 0;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const Task first = FirstOf(task);
    std::vector<Knobs> proposed;
    for (size_t place = 0; place < kInner.size(); ++place) {
      const KernelTactic& inner = Inner(place);
      if (inner.Takes(*task.region, task.span.first, gpu) != 1) continue;
      std::vector<Knobs> own = inner.Propose(first, gpu);
      own.resize(std::min(own.size(), inner.RarelyWins(first, gpu) ? 1 : kMostOfEach));
      for (Knobs& knobs : own) {
        knobs["inner"] = place;
        proposed.push_back(std::move(knobs));
      }
    }
    return proposed;
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const override {
    KernelSpec spec = Inner(knobs.at("inner")).Specify(FirstOf(task), knobs, gpu);
    const int first_param = task.layer().epilogue.size();
    spec.definitions.Append("#define HAS_SECOND_OUTPUT")
        .Define("SecondOutput", task.output())
        .Define("SecondEpilogue",
                {*task.region, task.last().epilogue, DType::kFloat16, task.output(), first_param});
    return spec;
  }
};

}  // namespace

const Tactic& DualTactic() {
  static const Dual tactic;
  return tactic;
}

}  // namespace ci8
