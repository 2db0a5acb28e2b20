#include "reference/image.h"

namespace ci8::reference {
namespace {

int64_t ChannelStride(const Tensor& tensor) {
  return tensor.storage == Storage::kNchw ? tensor.pixels() : 1;
}

}  // namespace

Values Image::Load(int index, int64_t pixel, int first_channel, int count) const {
  const Tensor& source = tensor(index);
  return Values::Load(source.dtype, Address(index, pixel, first_channel), ChannelStride(source),
                      count);
}

Values Image::LoadBroadcast(int index, const Tensor& output, int64_t pixel) const {
  const Tensor& source = tensor(index);
  const int64_t y = pixel / output.width % source.height, x = pixel % output.width % source.width;
  return Values::Load(source.dtype, Address(index, y * source.width + x, 0),
                      source.channels == 1 ? 0 : ChannelStride(source), output.channels);
}

void Image::Finish(const Layer& layer, int64_t pixel, Values values) const {
  const Tensor& output = tensor(layer.output);
  Values registers[kRegisters];
  auto saved = [&](int index) { return index < 0 ? Values() : registers[index]; };
  for (const Step& step : layer.epilogue) {
    if (step.kind == Step::Kind::kSave) {
      registers[step.saved] = values;
      continue;
    }
    values.Apply(step, region_,
                 step.tensor >= 0 ? LoadBroadcast(step.tensor, output, pixel) : saved(step.saved),
                 saved(step.condition));
  }
  values.Store(output.dtype, Address(layer.output, pixel, 0), ChannelStride(output));
}

}  // namespace ci8::reference
