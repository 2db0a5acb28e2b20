#include "tactics/common/staged_tactic.h"

namespace ci8 {

bool IsLargeByteDepthwise(const Region& region, const Layer& conv) {
  auto suits = [](const Axis& axis) {
    return axis.size > 5 && axis.stride == 1 && axis.dilation == 1;
  };
  return IsDepthwise(region, conv) && !IsFloat(region.tensors[conv.input].dtype) &&
         suits(conv.window.y) && suits(conv.window.x) && conv.window.x.size <= 7;
}

int StagedTactic::Takes(const Region& region, int first, const cuda::Gpu& gpu) const {
  if (UsesMma() && !gpu.has_mma()) return 0;
  const Layer& layer = region.layers[first];
  if (layer.op == Layer::Op::kConv) return Suits(region, layer, false);
  // Elements that are read one by one pay only where a pixel has few.
  const Tensor& source = region.tensors[layer.input];
  const bool is_prologue = layer.op == Layer::Op::kPointwise && ReadsOf(layer).size() == 1 &&
                           source.batched && (source.aligned() || source.channels <= 4) &&
                           FeedsOnlyNext(region, first);
  if (!is_prologue) return 0;
  const Layer& next = region.layers[first + 1];
  const bool fits = layer.epilogue.size() + next.epilogue.size() <= kMaxKernelSteps;
  return fits && next.op == Layer::Op::kConv && Suits(region, next, true) ? 2 : 0;
}

KernelSpec SpecifyStaged(const char* file, const Task& task, const Knobs& knobs) {
  const Region& region = *task.region;
  const Layer& conv = task.main();
  const Tensor& input = region.tensors[conv.input];
  std::vector<Step> before, after;
  for (const Layer* layer = &task.layer(); layer <= &task.last(); ++layer) {
    std::vector<Step>& steps = layer < &conv ? before : after;
    steps.insert(steps.end(), layer->epilogue.begin(), layer->epilogue.end());
  }
  KernelSpec spec;
  spec.file = file;
  spec.definitions.Define("Source", task.input())
      .Define("Input", input)
      .Define("Output", task.output())
      .Define(conv.window)
      .Define("kHasZeroPoint", conv.zero_point != 0)
      .Define("Prologue", {region, before, task.input().dtype, input})
      .Define("Epilogue",
              {region, after, input.dtype, task.output(), static_cast<int>(before.size())})
      .Define(knobs);
  return spec;
}

bool StagedTactic::Fits(int64_t shared_bytes, const cuda::Gpu& gpu) {
  return shared_bytes + kMaxKernelSteps * kMaxTableBytes <= gpu.shared_per_block;
}

int StagedTactic::ElementBytes(const Task& task) {
  return SizeOf(task.region->tensors[task.main().input].dtype);
}

int64_t StagedTactic::PatchPixels(const Task& task, int rows, int columns) {
  auto seen = [](const Axis& axis, int64_t outputs) {
    return (outputs - 1) * axis.stride + axis.extent();
  };
  return seen(task.main().window.y, rows) * seen(task.main().window.x, columns);
}

int64_t StagedTactic::ImageTiles(const Task& task, int rows, int columns) {
  return task.batch * CeilDiv(task.output().height, rows) * CeilDiv(task.output().width, columns);
}

}  // namespace ci8
