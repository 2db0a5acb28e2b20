#include "tactics/common/tensor_maps.h"

#include <vector>

namespace ci8 {
namespace {

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));

CUtensorMapSwizzle SwizzleOf(Box box) {
  if (!box.swizzled) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (box.bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  return box.bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

TensorMap MapTiles(CUdeviceptr data, const std::vector<int64_t>& sizes,
                   const std::vector<int64_t>& strides, const std::vector<int>& extents, Box box) {
  const std::vector<cuuint64_t> dimensions(sizes.begin(), sizes.end());
  const std::vector<cuuint64_t> steps(strides.begin(), strides.end());
  const std::vector<cuuint32_t> tile(extents.begin(), extents.end()), ones(sizes.size(), 1);
  TensorMap map;
  CI8_CUDA(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(&map),
           CU_TENSOR_MAP_DATA_TYPE_UINT8, sizes.size(), cuda::Pointer(data), dimensions.data(),
           steps.data(), tile.data(), ones.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, SwizzleOf(box),
           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

int UpperCorner(const Axis& axis) { return axis.pad_after - (axis.extent() - 1); }

}  // namespace

TensorMap MapRows(CUdeviceptr data, const Tensor& tensor, int batch, Box box) {
  const int size = SizeOf(tensor.dtype);
  return MapTiles(data, {size * tensor.padded_channels(), batch * tensor.pixels()},
                  {size * tensor.pitch()}, {box.bytes, box.rows}, box);
}

bool CanMapWindows(const Window& window) {
  auto fits = [](const Axis& axis) {
    return axis.stride <= 8 && axis.extent() <= 128 && axis.pad_before < 128 &&
           axis.pad_after < 128;
  };
  return fits(window.y) && fits(window.x);
}

TensorMap MapWindows(CUdeviceptr data, const Tensor& tensor, int batch, const Window& window,
                     Box box) {
  const auto& [y, x] = window;
  const cuuint64_t size = SizeOf(tensor.dtype), pitch = size * tensor.pitch();
  const cuuint64_t width = tensor.width, height = tensor.height;
  const cuuint64_t sizes[] = {size * tensor.padded_channels(), width, height, cuuint64_t(batch)};
  const cuuint64_t strides[] = {pitch, width * pitch, height * width * pitch};
  const int lower[] = {-x.pad_before, -y.pad_before}, upper[] = {UpperCorner(x), UpperCorner(y)};
  const cuuint32_t steps[] = {1, cuuint32_t(x.stride), cuuint32_t(y.stride), 1};
  TensorMap map;
  CI8_CUDA(cuTensorMapEncodeIm2col, reinterpret_cast<CUtensorMap*>(&map),
           CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, cuda::Pointer(data), sizes, strides, lower, upper,
           box.bytes, box.rows, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, SwizzleOf(box),
           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// Row 8j + 2t + e of a slab in shared memory is channel t slab / 4 + 2j + e. The strides then do
// not grow, as those in CUDA's documentation do. A driver that refused them would only cost this
// tactic.
TensorMap MapWeights(CUdeviceptr data, int filters, int64_t depth, Box box, int slab) {
  return MapTiles(data, {depth, 2, 4, slab / 8, CeilDiv(filters, slab)},
                  {depth, slab / 4 * depth, 2 * depth, slab * depth},
                  {box.bytes, 2, 4, slab / 8, box.rows / slab}, box);
}

}  // namespace ci8
