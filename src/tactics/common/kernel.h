// A kernel of our own, from its description to its arguments.
#pragma once

#include <functional>
#include <optional>

#include "tactics/common/tactic.h"

namespace ci8 {

struct KernelSpec {
  static constexpr int kAllThatFit = INT16_MAX;

  std::string file;  // in kernels/, without ".cu"; also the kernel's name
  SourceBuilder definitions;
  int64_t blocks = 0;
  int threads = 0, shared_bytes = 0;
  // If set, blocks loop over tiles, and the grid is cut to what the GPU holds at once, to at
  // most `most_resident` a multiprocessor, and to a multiple of `grid_unit`.
  int most_resident = 0, grid_unit = 1;
  int cluster = 1;  // see UseClusters
  // Kernels that run first with the same arguments, and leave their results in the workspace.
  std::vector<KernelSpec> earlier;
  int64_t workspace_bytes = 0;

  // The rest is for convolutions.
  std::optional<WeightLayout> layout;
  std::function<std::vector<char>()> make_weights;         // for a kernel that has no layout
  std::function<std::vector<int32_t>()> make_corrections;  // to use in place of the layer's
  std::function<void(const Memory&, KernelCall&)> encode_maps;

  // A kernel whose threads each handle one of `count` items.
  static KernelSpec Flat(std::string file, int64_t count, const cuda::Gpu& gpu);

  // A digest of the kernel's code and of how it is launched.
  std::string Revision(const cuda::Gpu& gpu) const;

  // For a kernel that is declared with CLUSTER. Its grid is never cut.
  void UseClusters(int blocks_each) {
    cluster = blocks_each;
    definitions.Append(cluster > 1 ? "#define CLUSTER __cluster_dims__(knob::cluster)"
                                   : "#define CLUSTER");
  }

  void ReadWeightsAs(const WeightLayout& wanted) {
    layout = wanted;
    definitions.Define(wanted);
  }
};

// A spec, compiled and loaded.
class Kernel {
 public:
  Kernel(const KernelSpec& spec, Toolchain& toolchain);

  // Complete but for its arguments, of which it has only the sizes.
  const KernelCall& call() const { return call_; }

 private:
  std::shared_ptr<const cuda::Module> module_;
  KernelCall call_{};
};

// Fills in the fields of a layer's op, but for its weights.
void SetOp(KernelParams& params, const Region& region, const Layer& layer, const Memory& memory);

// Fills params.steps from `index` on, and returns the index after them.
int SetSteps(KernelParams& params, int index, const std::vector<Step>& steps, const Memory& memory);

}  // namespace ci8
