#include "tactics/common/device_weights.h"

#include "program/weights.h"
#include "support/error.h"
#include "tactics/common/tensor_maps.h"

namespace ci8 {

KernelSpec SpecifyPacking(const Region& region, const Layer& conv, const WeightLayout& layout,
                          const cuda::Gpu& gpu) {
  const auto& [offset, group, filter, y, x, channel] = conv.weight_strides;
  KernelSpec spec = KernelSpec::Flat("pack_weights", layout.Count(), gpu);
  spec.definitions.Define(layout)
      .Append(Concat("using Element = ", NameOf(region.tensors[conv.given_weights].dtype), ";"))
      .Append(Concat("constexpr WeightStrides Strides() { return {", offset, ", ", group, ", ",
                     filter, ", ", y, ", ", x, ", ", channel, "}; }"));
  return spec;
}

DeviceWeights::DeviceWeights(const Region& region, const Layer& conv, const WeightLayout& layout,
                             Toolchain& toolchain)
    : conv_(conv) {
  const int64_t bytes = layout.Count() * SizeOf(region.tensors[conv.input].dtype);
  const int64_t spare = bytes / layout.padded_filters * kWeightOverreadRows;
  if (conv.given_weights >= 0) {
    packed_ = cuda::Allocate(bytes + spare);
    packer_.emplace(SpecifyPacking(region, conv, layout, toolchain.gpu()), toolchain);
  } else if (layout.order != WeightLayout::kGroups) {
    const auto packed = PackWeights(region, conv, layout, region.Data<char>(conv.weights));
    packed_ = cuda::Upload(packed.data(), bytes, spare);
  }
}

CUdeviceptr DeviceWeights::Prepare(const Memory& memory, Queue& queue) const {
  if (packer_) {
    KernelCall call = packer_->call();
    call.params.input = cuda::Pointer(memory.tensors[conv_.given_weights]);
    call.params.output = cuda::Pointer(packed_.get());
    queue.Kernel(call);
  }
  return Address(memory);
}

}  // namespace ci8
