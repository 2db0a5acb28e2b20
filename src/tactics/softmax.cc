#include "tactics/common/kernel_tactic.h"
#include "tactics/common/row_teams.h"

namespace ci8 {
namespace {

class Softmax final : public KernelTactic {
 public:
  const char* name() const override { return "softmax"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  std::vector<Knobs> Propose(const Task& task, const cuda::Gpu& gpu) const override {
    const Rows rows{task.output_rows(), task.output().padded_channels(),
                    16 / SizeOf(task.input().dtype)};
    if (task.input().open.channels) return {{{"vector", rows.vector}, {"lanes", 32}}};
    std::vector<Knobs> proposed = ProposeTeams(rows, 1, 2, gpu);
    if (proposed.empty()) proposed.push_back({{"vector", rows.vector}, {"lanes", 1024}});
    return proposed;
  }

  KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu&) const override {
    KernelSpec spec = SpecifyTeams("softmax", task.output_rows(), knobs);
    spec.definitions.DefineLayer(*task.region, task.layer());
    return spec;
  }
};

}  // namespace

const Tactic& SoftmaxTactic() {
  static const Softmax tactic;
  return tactic;
}

}  // namespace ci8
