// The layers that read through views.
#include <algorithm>

#include "program/validate.h"
#include "program/view.h"

namespace ci8 {
namespace {

constexpr int64_t kMaxLine = 1 << 24;  // of a selection

// Widens the bounds by what one mode can add. False if all its digits are outside.
bool Reach(const Region& region, const View& view, const Mode& mode, bool may_leave, Place& low,
           Place& high) {
  Require(mode.table < 0 || 8 * (int64_t{mode.table} + mode.size) <= view.tables.size,
          "a view's table is too short");
  Place least{INT64_MAX, INT64_MAX}, most{INT64_MIN, INT64_MIN};
  const int step = mode.table < 0 ? std::max(mode.size - 1, 1) : 1;
  for (int64_t digit = 0; digit < mode.size; digit += step) {
    const Place offset = OffsetOf(region, view, mode, digit);
    Require(offset.inside || (may_leave && offset.pixel == -1 && offset.channel == 0),
            "a view leaves its tensor");
    if (!offset.inside) continue;
    least = {std::min(least.pixel, offset.pixel), std::min(least.channel, offset.channel)};
    most = {std::max(most.pixel, offset.pixel), std::max(most.channel, offset.channel)};
  }
  if (least.pixel > most.pixel) return false;
  // Kernels add offsets in 32 bits.
  Require(std::max({-least.pixel, -least.channel, most.pixel, most.channel}) <= INT32_MAX,
          "a view leaves its tensor");
  low = low + least, high = high + most;
  return true;
}

void ValidateView(const Region& region, const View& view, size_t rank, bool may_leave) {
  const Tensor& tensor = region.tensors[view.tensor];
  Require(view.axes.size() == rank, "a view has a wrong rank");
  Require(Holds(tensor, view.zero_point), "a zero point is outside its type");
  Place low{view.pixel, view.channel}, high = low;
  bool reads = true;
  for (const std::vector<Mode>& modes : view.axes) {
    int64_t size = 1;
    for (const Mode& mode : modes) {
      Require(mode.size > 0, "a view is empty");
      Require((size *= mode.size) <= INT32_MAX, "a view is too large");
      reads &= Reach(region, view, mode, may_leave, low, high);
    }
  }
  if (view.looks_up_pixels()) {
    auto stays = [](const Mode& mode) { return mode.table < 0 && mode.pixel == 0; };
    Require(rank == 3 && std::all_of(view.axes[2].begin(), view.axes[2].end(), stays),
            "a view cannot look up its pixels");
    Require(low.pixel >= 0 && high.pixel < view.pixel_table.size, "a view leaves its table");
    Place least, most;
    Reach(region, view, view.pixel_table, false, least, most);
    low.pixel = least.pixel, high.pixel = most.pixel;
  }
  Require(!reads || (low.pixel >= 0 && low.channel >= 0 && high.pixel < tensor.pixels() &&
                     high.channel < tensor.channels),
          "a view leaves its tensor");
}

void RequireShape(const View& view, std::initializer_list<int64_t> shape) {
  int axis = 0;
  for (int64_t size : shape) Require(view.size(axis++) == size, "a view has a wrong shape");
}

void RequireViews(const Region& region, const Layer& layer, size_t least, size_t most,
                  size_t rank) {
  Require(layer.views.size() >= least && layer.views.size() <= most, "a layer has wrong views");
  for (const View& view : layer.views) {
    ValidateView(region, view, rank, layer.op == Layer::Op::kRearrange);
  }
}

}  // namespace

void ValidateRearrange(const Region& region, const Layer& layer) {
  const Tensor& output = region.tensors[layer.output];
  RequireViews(region, layer, 1, kMaxViews, 1);
  for (const View& part : layer.views) {
    RequireShape(part, {output.pixels() * output.channels});
    Require(region.tensors[part.tensor].dtype == region.tensors[layer.input].dtype,
            "parts differ in type");
  }
}

void ValidateEmbedding(const Region& region, const Layer& layer) {
  const Tensor& output = region.tensors[layer.output];
  Require(layer.views.size() == 2, "a layer has wrong views");
  const View &indices = layer.views[0], &table = layer.views[1];
  ValidateView(region, indices, 1, false);
  ValidateView(region, table, 2, false);
  RequireShape(indices, {output.pixels()});
  RequireShape(table, {table.size(0), output.channels});
  Require(!IsFloat(region.tensors[indices.tensor].dtype), "indices are not integers");
}

void ValidateReduce(const Region& region, const Layer& layer) {
  const Tensor& output = region.tensors[layer.output];
  RequireViews(region, layer, 1, 1, 2);
  RequireShape(layer.views[0], {output.pixels() * output.channels});
  const View& view = layer.views[0];
  const bool is_plain = view.scale == 1 && view.zero_point == 0;
  Require(region.tensors[view.tensor].dtype != DType::kInt32 ||
              (is_plain && layer.reduction != Reduction::kSumSquares),
          "a reduction of int32 scales or squares it");
}

void ValidateProduct(const Region& region, const Layer& layer) {
  const Tensor& output = region.tensors[layer.output];
  RequireViews(region, layer, 2, 2, 3);
  const View &left = layer.views[0], &right = layer.views[1];
  RequireShape(right, {left.size(0), output.channels, left.size(2)});
  Require(left.size(0) * left.size(1) == output.pixels(), "a product has a wrong size");
  const DType a = region.tensors[left.tensor].dtype, b = region.tensors[right.tensor].dtype;
  Require((IsFloat(a) && IsFloat(b)) || (SizeOf(a) == 1 && SizeOf(b) == 1),
          "a product's operands differ in kind");
}

void ValidateAttention(const Region& region, const Layer& layer) {
  const Tensor& output = region.tensors[layer.output];
  RequireViews(region, layer, 3, 3 + kMaxBiases, 3);
  const View &query = layer.views[0], &key = layer.views[1], &value = layer.views[2];
  const int64_t groups = query.size(0), queries = query.size(1), keys = key.size(1);
  RequireShape(key, {groups, keys, query.size(2)});
  RequireShape(value, {groups, keys});
  for (size_t i = 3; i < layer.views.size(); ++i) {
    RequireShape(layer.views[i], {groups, queries, keys});
  }
  Require(layer.result.tensor == layer.output, "a result is not placed in the output");
  ValidateView(region, layer.result, 3, false);
  RequireShape(layer.result, {groups, queries, value.size(2)});
  Require(1.0 * groups * queries * value.size(2) == output.pixels() * output.channels,
          "a result does not cover the output");
}

void ValidateSelection(const Region& region, const Layer& layer) {
  const Tensor& output = region.tensors[layer.output];
  const size_t count = layer.views.size();
  const bool suppresses = layer.op == Layer::Op::kSuppress;
  Require(suppresses ? count == 2 || count == 3 : count == 1, "a layer has wrong views");
  for (size_t i = 0; i < count; ++i) {
    const View& view = layer.views[i];
    ValidateView(region, view, i == 2 ? 1 : 2, false);
    const bool is_wide = region.tensors[view.tensor].dtype == DType::kInt32;
    Require(is_wide ? view.scale == 1 && view.zero_point == 0 : i != 2,
            "a selection scales int32, or has a count of another type");
  }
  RequireShape(layer.views[0], {output.pixels()});
  const int64_t length = layer.views[0].size(1);
  Require(length <= kMaxLine && (layer.op != Layer::Op::kTopK || output.channels <= length),
          "a selection has a wrong size");
  if (suppresses) RequireShape(layer.views[1], {length, 4});
  if (count == 3) RequireShape(layer.views[2], {1});
}

}  // namespace ci8
