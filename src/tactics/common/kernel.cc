#include "tactics/common/kernel.h"

#include <algorithm>

#include "jit/revision.h"
#include "support/checksum.h"
#include "support/error.h"

namespace ci8 {
namespace {

static_assert(kRegisters <= kMaxRegisters);
static_assert(kMaxTableSize <= kMaxTableBytes && kMaxLayerSteps <= kMaxKernelSteps &&
              kMaxViews < kMaxKernelViews);

// A kernel that starts early fills the multiprocessors that fall free first. If more than their
// share of persistent blocks fitted there, others would stay idle for the whole layer.
int SharedBytesOf(const KernelSpec& spec, const cuda::Gpu& gpu) {
  if (!gpu.card().starts_early || !spec.most_resident ||
      spec.blocks <= spec.most_resident * gpu.multiprocessors)
    return spec.shared_bytes;
  return std::max(spec.shared_bytes, gpu.shared_per_multiprocessor / (spec.most_resident + 1));
}

// More than a kernel needs, so that a stand-in holds no more of its blocks than the older card.
int SharedBytesOnStandIn(const KernelCall& call, int static_bytes, const cuda::Gpu& gpu,
                         const cuda::Gpu& real) {
  if (call.shared_bytes + static_bytes == 0) return 0;
  const int reserved = gpu.feature_level >= 80 ? 1024 : 0;
  const int resident =
      std::min(gpu.shared_per_multiprocessor / (call.shared_bytes + static_bytes + reserved),
               gpu.card().threads / call.threads);
  return std::max<int>(call.shared_bytes,
                       real.shared_per_multiprocessor / (resident + 1) - static_bytes);
}

int64_t GridOf(const KernelSpec& spec, CUfunction function, int shared_bytes,
               const cuda::Gpu& gpu) {
  if (spec.cluster > 1) return spec.blocks;
  int resident;
  CI8_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident, function, spec.threads,
           shared_bytes);
  if (resident == 0) throw Unsupported("a block does not fit on a multiprocessor");
  if (!spec.most_resident) return spec.blocks;
  const int slots = std::min(resident, spec.most_resident) * gpu.multiprocessors;
  return std::min<int64_t>(spec.blocks, std::max(slots / spec.grid_unit, 1) * spec.grid_unit);
}

// The two numbers of StepParams.
std::pair<double, double> NumbersOf(const Step& step) {
  switch (step.traits().numbers) {
    case StepTraits::kScaleAndBias:
      return {step.scale, step.bias};
    case StepTraits::kScaleAndZeroPoint:
      return {step.scale, step.zero_point};
    case StepTraits::kBounds:
      return {step.low, step.high};
    case StepTraits::kBits:
      return {step.bits, 0};
    case StepTraits::kNoNumbers:
      break;
  }
  return {1, 0};
}

}  // namespace

KernelSpec KernelSpec::Flat(std::string file, int64_t count, const cuda::Gpu& gpu) {
  KernelSpec spec;
  spec.file = std::move(file);
  spec.threads = count < 256 * gpu.multiprocessors ? 64 : 256;
  spec.blocks = CeilDiv(count, spec.threads);
  return spec;
}

std::string KernelSpec::Revision(const cuda::Gpu& gpu) const {
  std::string before;
  for (const KernelSpec& kernel : earlier) before += kernel.Revision(gpu);
  return Digest(
      Concat(before, CubinKey(definitions.Build(file, gpu.feature_level), gpu.architecture), blocks,
             " ", threads, " ", shared_bytes, " ", most_resident, " ", grid_unit));
}

Kernel::Kernel(const KernelSpec& spec, Toolchain& toolchain) {
  const cuda::Gpu& gpu = toolchain.gpu();
  if (spec.blocks > INT32_MAX) throw Unsupported("too many blocks");
  module_ = toolchain.Kernels(spec.definitions.Build(spec.file, gpu.feature_level));
  CUfunction function;
  CI8_CUDA(cuModuleGetFunction, &function, module_->get(), spec.file.c_str());
  // Layers of different sizes share the function, so it is allowed all that there is.
  int static_bytes;
  CI8_CUDA(cuFuncGetAttribute, &static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
  if (spec.shared_bytes + static_bytes > gpu.shared_per_block)
    throw Unsupported("a block does not fit on a multiprocessor");
  const cuda::Gpu& real = toolchain.device().gpu();
  CI8_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
           real.shared_per_block - static_bytes);
  call_.function = function;
  const std::vector<int>& sizes = spec.definitions.sizes();
  std::copy(sizes.begin(), sizes.end(), call_.params.sizes);
  call_.threads = spec.threads;
  call_.shared_bytes = SharedBytesOf(spec, gpu);
  if (gpu.stands_in()) call_.shared_bytes = SharedBytesOnStandIn(call_, static_bytes, gpu, real);
  call_.blocks = GridOf(spec, function, call_.shared_bytes, gpu);
  call_.overlaps = gpu.card().starts_early && cuda::GraphsHaveEdgeData();
}

void SetOp(KernelParams& params, const Region& region, const Layer& layer, const Memory& memory) {
  params.corrections = memory.Data<int>(layer.corrections);
  params.indices[0] = memory.Data<int>(layer.rows);
  params.indices[1] = memory.Data<int>(layer.columns);
  params.fractions[0] = memory.Data<float>(layer.row_fractions);
  params.fractions[1] = memory.Data<float>(layer.column_fractions);
  params.zero_point = layer.zero_point;
  params.fill =
      FillWord(region.tensors[layer.input].dtype,
               TraitsOf(layer.op).outside == LayerTraits::kFill ? layer.fill : layer.zero_point);
  params.scale = layer.scale;
  params.epsilon = layer.epsilon;
  auto of = [&](const View& view) -> ViewParams {
    return {cuda::Pointer(memory.tensors[view.tensor]), memory.Data<int>(view.tables),
            static_cast<float>(view.zero_point), view.scale};
  };
  std::transform(layer.views.begin(), layer.views.end(), params.views, of);
  if (layer.result.tensor >= 0) params.views[kMaxViews] = of(layer.result);
}

int SetSteps(KernelParams& params, int index, const std::vector<Step>& steps,
             const Memory& memory) {
  for (const Step& step : steps) {
    auto slot = [&](double number) {
      return step.is_integer() ? BitCast<float>(static_cast<int32_t>(number))
                               : static_cast<float>(number);
    };
    const auto [first, second] = NumbersOf(step);
    const CUdeviceptr array = step.tensor >= 0
                                  ? memory.tensors[step.tensor]
                                  : memory.AddressOf(step.table ? step.table : step.scales);
    params.steps[index++] = {cuda::Pointer(array), memory.Data<void>(step.biases), slot(first),
                             slot(second)};
  }
  return index;
}

}  // namespace ci8
