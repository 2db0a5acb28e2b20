#include "reference/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "program/arena.h"
#include "program/int64.h"
#include "reference/image.h"
#include "reference/views.h"

namespace ci8 {
namespace reference {
namespace {

// The part of a window that lies on the input, and how many places an average counts.
struct Overlap {
  int begin, end, counted;

  Overlap(const Axis& axis, int position, int size, bool count_padding) {
    const int start = position * axis.stride - axis.pad_before;
    begin = std::max(start, 0);
    end = std::min(start + axis.size, size);
    counted = count_padding ? std::min(axis.size, size + axis.pad_after - start) : end - begin;
  }
};

Values Pool(const Layer& layer, const Image& image, int64_t pixel) {
  const Tensor &input = image.tensor(layer.input), &output = image.tensor(layer.output);
  const bool average = layer.op == Layer::Op::kAveragePool;
  const Overlap rows(layer.window.y, pixel / output.width, input.height, layer.count_padding);
  const Overlap columns(layer.window.x, pixel % output.width, input.width, layer.count_padding);
  std::vector<double> totals(input.channels, average ? 0 : -INFINITY);
  for (int64_t y = rows.begin; y < rows.end; ++y) {
    for (int x = columns.begin; x < columns.end; ++x) {
      Values loaded = image.Load(layer.input, y * input.width + x);
      const float* tap = loaded.floats();
      for (int c = 0; c < input.channels; ++c) {
        totals[c] =
            average ? totals[c] + (tap[c] - layer.zero_point) : std::max<double>(totals[c], tap[c]);
      }
    }
  }
  const float divisor = average ? rows.counted * columns.counted : 1;
  std::vector<float> values(totals.begin(), totals.end());
  for (float& value : values) value /= divisor;
  return Values(std::move(values));
}

Values Reshape(const Layer& layer, const Image& image, int64_t pixel) {
  const Tensor &input = image.tensor(layer.input), &output = image.tensor(layer.output);
  const int size = SizeOf(input.dtype);
  std::vector<char> elements(output.channels * size);
  for (int c = 0; c < output.channels; ++c) {
    const int64_t place =
        layer.result_planar ? c * output.pixels() + pixel : pixel * output.channels + c;
    const int64_t from = layer.source_planar ? place % input.pixels() : place / input.channels;
    const int channel = layer.source_planar ? place / input.pixels() : place % input.channels;
    std::memcpy(&elements[c * size], image.Address(layer.input, from, channel), size);
  }
  return Values::Load(input.dtype, elements.data(), 1, output.channels);
}

Values Gather(const Layer& layer, const Image& image, int64_t pixel) {
  const Tensor &input = image.tensor(layer.input), &output = image.tensor(layer.output);
  const int64_t y = image.region().Data<int32_t>(layer.rows)[pixel / output.width];
  const int64_t x = image.region().Data<int32_t>(layer.columns)[pixel % output.width];
  if (y < 0 || x < 0) {
    const uint32_t word = FillWord(input.dtype, layer.fill);
    return Values::Load(input.dtype, reinterpret_cast<const char*>(&word), 0, output.channels);
  }
  const int phase = y % layer.phase_rows * layer.phase_columns + x % layer.phase_columns;
  return image.Load(layer.input, y / layer.phase_rows * input.width + x / layer.phase_columns,
                    phase * output.padded_channels(), output.channels);
}

Values Interpolate(const Layer& layer, const Image& image, int64_t pixel) {
  const Region& region = image.region();
  const Tensor& input = image.tensor(layer.input);
  const int width = image.tensor(layer.output).width;
  auto blend = [&](Values first, Values second, float fraction) {
    float *a = first.floats(), *b = second.floats();
    for (int c = 0; c < input.channels; ++c) a[c] = std::fma(b[c] - a[c], fraction, a[c]);
    return first;
  };
  auto load = [&](int y, int x) {
    const int64_t row = std::min(y, input.height - 1);
    Values values = image.Load(layer.input, row * input.width + std::min(x, input.width - 1));
    std::for_each_n(values.floats(), input.channels, [&](float& v) { v -= layer.zero_point; });
    return values;
  };
  const int y = region.Data<int32_t>(layer.rows)[pixel / width];
  const int x = region.Data<int32_t>(layer.columns)[pixel % width];
  const float across = region.Data<float>(layer.column_fractions)[pixel % width];
  return blend(blend(load(y, x), load(y, x + 1), across),
               blend(load(y + 1, x), load(y + 1, x + 1), across),
               region.Data<float>(layer.row_fractions)[pixel / width]);
}

Values Softmax(const Layer& layer, const Image& image, int64_t pixel) {
  Values values = image.Load(layer.input, pixel);
  float *begin = values.floats(), *end = begin + values.count();
  const float largest = *std::max_element(begin, end);
  double total = 0;
  std::for_each(begin, end, [&](float& v) { total += v = std::exp((v - largest) * layer.scale); });
  std::for_each(begin, end, [&](float& v) { v /= total; });
  return values;
}

Values Copy(const Layer& layer, const Image& image, int64_t pixel) {
  const Tensor& input = image.tensor(layer.input);
  if (!ReadsInt64AsFloat(layer, input, image.tensor(layer.output))) {
    return image.Load(layer.input, pixel);
  }
  std::vector<float> values(input.channels);
  for (int c = 0; c < input.channels; ++c) {
    values[c] = *reinterpret_cast<const int64_t*>(image.Address(layer.input, pixel, c));
  }
  return Values(std::move(values));
}

Values BatchMax(const Layer& layer, const std::vector<Image>& batch, int64_t pixel) {
  std::vector<float> largest(batch[0].tensor(layer.input).channels, NAN);
  for (const Image& image : batch) {
    Values values = image.Load(layer.input, pixel);
    const float* own = values.floats();
    for (float& value : largest) value = std::fmax(value, *own++);
  }
  return Values(std::move(largest));
}

void RunLayer(const Layer& layer, const Image& image, const std::vector<Image>& batch) {
  using Op = Layer::Op;
  auto by_pixel = [&](auto compute) {
    for (int64_t pixel = 0; pixel < image.tensor(layer.output).pixels(); ++pixel) {
      image.Finish(layer, pixel, compute(layer, image, pixel));
    }
  };
  switch (layer.op) {
    case Op::kConv:
      return RunConv(layer, image);
    case Op::kMaxPool:
    case Op::kAveragePool:
      return by_pixel(Pool);
    case Op::kPointwise:
      return by_pixel(Copy);
    case Op::kReshape:
      return by_pixel(Reshape);
    case Op::kGather:
      return by_pixel(Gather);
    case Op::kInterpolate:
      return by_pixel(Interpolate);
    case Op::kSoftmax:
      return by_pixel(Softmax);
    case Op::kBatchMax:
      return by_pixel([&](auto&, auto&, int64_t pixel) { return BatchMax(layer, batch, pixel); });
    case Op::kRearrange:
      return RunRearrange(layer, image);
    case Op::kEmbedding:
      return RunEmbedding(layer, image);
    case Op::kReduce:
      return RunReduce(layer, image);
    case Op::kNormalize:
      return RunNormalize(layer, image);
    case Op::kProduct:
      return RunProduct(layer, image);
    case Op::kAttention:
      return RunAttention(layer, image);
    case Op::kTopK:
      return RunTopK(layer, image);
    case Op::kFind:
      return RunFind(layer, image);
    case Op::kSuppress:
      return RunSuppress(layer, image);
  }
}

Image ImageAt(const Region& region, int64_t index, const std::vector<void*>& arguments, char* arena,
              const ArenaPlan& plan) {
  std::vector<char*> data;
  for (size_t i = 0; i < region.tensors.size(); ++i) {
    const Constant constant = region.tensors[i].data;  // never written
    data.push_back(constant ? const_cast<char*>(region.Data<char>(constant))
                            : arena + plan.offsets[i]);
  }
  auto argument = arguments.begin();
  for (const auto* ports : {&region.inputs, &region.outputs}) {
    for (const Port& port : *ports) {
      const Tensor& tensor = region.tensors[port.tensor];
      data[port.tensor] = static_cast<char*>(*argument++) + tensor.batched * tensor.bytes(index);
    }
  }
  return Image(region, std::move(data));
}

}  // namespace
}  // namespace reference

void RunReference(const Region& region, int64_t batch, const std::vector<void*>& arguments) {
  const ArenaPlan plan = PlanArena(region, 1);
  const bool mixes_images =
      std::any_of(region.layers.begin(), region.layers.end(),
                  [](const Layer& layer) { return layer.op == Layer::Op::kBatchMax; });
  const int64_t at_once = mixes_images ? batch : 1;
  std::vector<char> arenas(at_once * plan.size);
  for (int64_t first = 0; first < batch; first += at_once) {
    std::vector<reference::Image> images;
    for (int64_t i = 0; i < at_once; ++i) {
      images.push_back(
          reference::ImageAt(region, first + i, arguments, arenas.data() + i * plan.size, plan));
    }
    for (const Layer& layer : region.layers) {
      for (const reference::Image& image : images) reference::RunLayer(layer, image, images);
    }
  }
}

}  // namespace ci8
