#include <algorithm>
#include <stdexcept>

#include "program/int64.h"
#include "support/error.h"
#include "tactics/common/kernel_tactic.h"

namespace ci8 {
namespace {

constexpr int kBusyThreads = 512;  // on a multiprocessor

const char* FunctionFor(Layer::Op op) {
  switch (op) {
    case Layer::Op::kPointwise:
      return "Copy";
    case Layer::Op::kReshape:
      return "Reshape";
    case Layer::Op::kGather:
      return "Gather";
    case Layer::Op::kInterpolate:
      return "Interpolate";
    case Layer::Op::kBatchMax:
      return "BatchMax";
    default:
      throw std::logic_error(Concat("the pointwise kernel cannot run ", TraitsOf(op).name));
  }
}

// What one thread takes.
struct Share {
  int vector, rows;
};

// Sixteen bytes of the arena's tensor. Constants by channel outweigh those bytes many times, so
// there a thread takes fewer channels, and as many rows as still leaves the GPU full.
Share ShareOf(const Tensor& input, const Tensor& output, const Layer& layer, int64_t elements,
              const cuda::Gpu& gpu) {
  const bool by_channel = std::any_of(layer.epilogue.begin(), layer.epilogue.end(),
                                      [](const Step& step) { return step.scales.size > 0; });
  if (!by_channel || !input.aligned() || !output.aligned()) {
    return {std::max(4, 16 / SizeOf((output.in_arena() ? output : input).dtype)), 1};
  }
  const int64_t each = output.open.pixels() || output.open.channels
                           ? 8
                           : elements / (kBusyThreads * gpu.multiprocessors);
  if (each >= 32 && layer.op == Layer::Op::kPointwise && SizeOf(input.dtype) == 1)
    return {8, each >= 64 ? 8 : 4};
  return {4, each >= 16 ? 4 : each >= 8 ? 2 : 1};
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
  const int64_t all_rows = batch * output.pixels(), channels = output.padded_channels();
  const auto [vector, rows] = ShareOf(input, output, layer, all_rows * channels, gpu);
  KernelSpec spec = KernelSpec::Flat("pointwise", CeilDiv(all_rows, rows) * channels / vector, gpu);
  if (ReadsInt64AsFloat(layer, input, output)) {
    spec.definitions.Define("Wide", input).Append("using Input = Wide::AsFloats;");
  } else {
    spec.definitions.Define("Input", input);
  }
  spec.definitions.Define("Output", output)
      .Define("Epilogue", {region, layer.epilogue, input.dtype, output})
      .Define("kVector", vector)
      .Define("kRows", rows)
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
