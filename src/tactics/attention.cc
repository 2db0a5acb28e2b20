#include "support/error.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

class Attention final : public KernelTactic {
 public:
  const char* name() const override { return "attention"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task&, const Knobs&, const cuda::Gpu&) const override {
    throw Unsupported("this op has no kernel yet");
  }
};

}  // namespace

const Tactic& AttentionTactic() {
  static const Attention tactic;
  return tactic;
}

}  // namespace ci8
