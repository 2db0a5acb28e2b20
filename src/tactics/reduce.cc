#include "support/error.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Reduce final : public KernelTactic {
 public:
  const char* name() const override { return "reduce"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task&, const Knobs&, const cuda::Gpu&) const override {
    throw Unsupported("this op has no kernel yet");
  }
};

}  // namespace

const Tactic& ReduceTactic() {
  static const Reduce tactic;
  return tactic;
}

}  // namespace ci8
