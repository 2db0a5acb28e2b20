// The part that tactics with a kernel of our own have in common.
#pragma once

#include <utility>

#include "tactics/common/kernel.h"

namespace ci8 {

// A pointwise kernel's spec, which other tactics use for the steps that they leave.
KernelSpec SpecifyPointwise(const Region& region, const Tensor& input, const Tensor& output,
                            const Layer& layer, int batch, const cuda::Gpu& gpu);

class KernelTactic : public Tactic {
 public:
  // Neither needs a GPU, so tests can compile every kernel for every architecture.
  virtual std::vector<Knobs> Propose(const Task&, const cuda::Gpu&) const { return {{}}; }
  virtual KernelSpec Specify(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const = 0;

  std::vector<Knobs> Candidates(const Task& task, Toolchain& toolchain) const final {
    return Propose(task, toolchain.gpu());
  }
  std::string Revision(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const final;
  std::unique_ptr<Runner> Build(const Task& task, const Knobs& knobs,
                                Toolchain& toolchain) const final;
};

// An 8-bit convolution with one channel a group and a window that fits in registers.
bool IsDepthwise(const Region& region, const Layer& layer);

// Any other 8-bit convolution: it is a matrix product, or one for each band.
bool SuitsTensorCores(const Region& region, const Layer& layer);

// The most channels that a tile of the product may have.
int WidestTile(const Layer& conv);

int64_t Tiles(const Task& task, int rows, int channels);

// The `most` candidates with the lowest estimated cost.
std::vector<Knobs> Cheapest(std::vector<std::pair<double, Knobs>> estimates, size_t most);

}  // namespace ci8
