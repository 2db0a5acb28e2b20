#include "engine/kernel_tactic.h"

namespace ci8 {
namespace {

const char* FunctionFor(Layer::Op op) {
  if (op == Layer::Op::kGather) return "Gather";
  if (op == Layer::Op::kInterpolate) return "Interpolate";
  return op == Layer::Op::kReshape ? "Reshape" : "Copy";
}

class Pointwise final : public KernelTactic {
 public:
  const char* name() const override { return "pointwise"; }

  int Takes(const Region& region, int first, const cuda::Gpu&) const override {
    return &BaselineTactic(region.layers[first]) == this;
  }

  KernelSpec Specify(const Task& task, const Knobs&, const cuda::Gpu& gpu) const override {
    return SpecifyPointwise(*task.region, task.input(), task.output(), task.layer(), task.batch,
                            gpu);
  }
};

}  // namespace

KernelSpec SpecifyPointwise(const Region& region, const Tensor& input, const Tensor& output,
                            const Layer& layer, int batch, const cuda::Gpu& gpu) {
  // Sixteen bytes of the arena's tensor for each thread.
  const int vector = 16 / SizeOf((output.in_arena() ? output : input).dtype);
  KernelSpec spec = KernelSpec::Flat(
      "pointwise", batch * output.pixels() * output.padded_channels() / vector, gpu);
  spec.definitions.Define("Input", input)
      .Define("Output", output)
      .Define("Epilogue", {region, layer.epilogue, input.dtype, output})
      .Define("kVector", vector)
      .Define("kPhaseRows", layer.phase_rows)
      .Define("kPhaseColumns", layer.phase_columns)
      .Define("kSourcePlanar", layer.source_planar)
      .Define("kResultPlanar", layer.result_planar)
      .Append(std::string("#define COMPUTE ") + FunctionFor(layer.op));
  return spec;
}

const Tactic& PointwiseTactic() {
  static const Pointwise tactic;
  return tactic;
}

}  // namespace ci8
