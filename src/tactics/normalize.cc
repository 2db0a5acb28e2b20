#include "support/error.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Normalize final : public KernelTactic {
 public:
  const char* name() const override { return "normalize"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task&, const Knobs&, const cuda::Gpu&) const override {
    throw Unsupported("this op has no kernel yet");
  }
};

}  // namespace

const Tactic& NormalizeTactic() {
  static const Normalize tactic;
  return tactic;
}

}  // namespace ci8
