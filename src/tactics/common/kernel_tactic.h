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
  // Specify, for knobs that may have kAnySize.
  KernelSpec SpecOf(Task task, Knobs knobs, const cuda::Gpu& gpu) const;

  std::vector<Knobs> Candidates(const Task& task, Toolchain& toolchain) const final {
    return Propose(task, toolchain.gpu());
  }
  std::string Revision(const Task& task, const Knobs& knobs, const cuda::Gpu& gpu) const final;
  std::unique_ptr<Runner> Build(const Task& task, const Knobs& knobs,
                                Toolchain& toolchain) const final;
};

// A convolution with one channel a group and a window that fits in registers.
bool IsDepthwise(const Region& region, const Layer& layer);

// An 8-bit convolution that is not: it is a matrix product, or one for each band.
bool SuitsTensorCores(const Region& region, const Layer& layer);

// Such a convolution with one group and constant weights, which is 1x1 at stride 1.
bool IsPlainProduct(const Region& region, const Layer& layer);

// One that suits tensor cores, or one of float16 with one group: a band's zeros would turn an
// infinity in one group into NaNs in the others.
bool SuitsMma(const Region& region, const Layer& layer);

// The bytes of one row of the product's left side.
int64_t DepthBytes(const Task& task);

// The most channels that a tile of the product may have.
int WidestTile(const Layer& conv);

int64_t Tiles(const Task& task, int rows, int channels);

// How many registers a thread may have if a multiprocessor is to hold so many threads.
int64_t MostRegisters(int64_t threads);

// How many clusters run at once if a multiprocessor holds `resident` blocks, roughly.
int ClustersAtOnce(int cluster, int resident, const cuda::Gpu& gpu);

// The `most` candidates with the lowest estimated cost.
std::vector<Knobs> Cheapest(std::vector<std::pair<double, Knobs>> estimates, size_t most);

}  // namespace ci8
