// Convolution, a few unrolled patches at a time. Bytes are widened to int16, which the compiler
// multiplies and sums sixteen at once, and the sums are exact.
#include <algorithm>
#include <cstring>

#include "program/weights.h"
#include "reference/image.h"
#include "support/parallel.h"

namespace ci8::reference {
namespace {

constexpr int kTilePixels = 16;
constexpr int kBlockPixels = 4, kBlockChannels = 2;

struct IntegerMath {
  using Input = int16_t;
  using Weight = int8_t;
  using Sum = int32_t;
};

struct FloatMath {
  using Input = float;
  using Weight = float;
  using Sum = float;
};

// Sums wrap as they do on the GPU. The compiler has declined layers whose result could overflow.
CI8_ALSO_FOR("avx2")
void MultiplyBlock(const int16_t* patches, const int8_t* const (&filters)[kBlockChannels],
                   int64_t depth, int32_t (&result)[kBlockPixels][kBlockChannels]) {
  uint32_t sums[kBlockPixels][kBlockChannels] = {};
  for (int64_t k = 0; k < depth; ++k) {
    for (int p = 0; p < kBlockPixels; ++p) {
      for (int c = 0; c < kBlockChannels; ++c) {
        sums[p][c] += patches[p * depth + k] * int16_t{filters[c][k]};
      }
    }
  }
  std::memcpy(result, sums, sizeof sums);
}

// The compiler may not reorder a float sum, so the lanes are spelled out.
CI8_ALSO_FOR("avx2")
void MultiplyBlock(const float* patches, const float* const (&filters)[kBlockChannels],
                   int64_t depth, float (&result)[kBlockPixels][kBlockChannels]) {
  constexpr int kLanes = 8;
  using Lanes = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  const int64_t whole = depth / kLanes * kLanes;
  Lanes sums[kBlockPixels][kBlockChannels] = {};
  for (int64_t k = 0; k < whole; k += kLanes) {
    for (int p = 0; p < kBlockPixels; ++p) {
      for (int c = 0; c < kBlockChannels; ++c) {
        sums[p][c] += *reinterpret_cast<const Lanes*>(patches + p * depth + k) *
                      *reinterpret_cast<const Lanes*>(filters[c] + k);
      }
    }
  }
  for (int p = 0; p < kBlockPixels; ++p) {
    for (int c = 0; c < kBlockChannels; ++c) {
      float sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += sums[p][c][lane];
      for (int64_t k = whole; k < depth; ++k) sum += patches[p * depth + k] * filters[c][k];
      result[p][c] = sum;
    }
  }
}

template <class Wide>
void Widen(DType dtype, const char* source, int64_t count, Wide* result) {
  if (dtype == DType::kInt8) std::copy_n(reinterpret_cast<const int8_t*>(source), count, result);
  if (dtype == DType::kUInt8) std::copy_n(reinterpret_cast<const uint8_t*>(source), count, result);
  if (dtype == DType::kFloat32) std::copy_n(reinterpret_cast<const float*>(source), count, result);
  if (dtype == DType::kFloat16) {
    std::copy_n(reinterpret_cast<const Float16*>(source), count, result);
  }
}

// Leaves the padded channels alone: in the arena they hold anything, and in `patch` zeros.
template <class Input>
void GatherPatch(const Layer& layer, const Image& image, int64_t pixel, int group, Input* patch) {
  const Tensor& input = image.tensor(layer.input);
  const auto& [wy, wx] = layer.window;
  const int width = image.tensor(layer.output).width, channels = input.channels / layer.groups;
  for (int tap = 0; tap < layer.window.taps(); ++tap, patch += GroupDepth(layer, input)) {
    const int64_t y = pixel / width * wy.stride - wy.pad_before + tap / wx.size * wy.dilation;
    const int64_t x = pixel % width * wx.stride - wx.pad_before + tap % wx.size * wx.dilation;
    if (y < 0 || y >= input.height || x < 0 || x >= input.width) {
      std::fill_n(patch, channels, layer.zero_point);
    } else {
      Widen(input.dtype, image.Address(layer.input, y * input.width + x, group * channels),
            channels, patch);
    }
  }
}

// Returns [pixel][channel].
template <class Math>
std::vector<typename Math::Sum> SumTile(const Layer& layer, const Image& image,
                                        const typename Math::Weight* weights, int64_t first,
                                        int pixels) {
  const int channels = image.tensor(layer.output).channels, per_group = channels / layer.groups;
  const int64_t depth = layer.window.taps() * GroupDepth(layer, image.tensor(layer.input));
  const int rows = RoundUp(pixels, kBlockPixels);
  std::vector<typename Math::Input> patches(rows * depth);
  std::vector<typename Math::Sum> sums(rows * channels);
  for (int group = 0; group < layer.groups; ++group) {
    for (int p = 0; p < pixels; ++p)
      GatherPatch(layer, image, first + p, group, &patches[p * depth]);
    const int last = (group + 1) * per_group - 1;
    for (int channel = group * per_group; channel <= last; channel += kBlockChannels) {
      const int pair[kBlockChannels] = {channel, std::min(channel + 1, last)};
      for (int row = 0; row < rows; row += kBlockPixels) {
        typename Math::Sum block[kBlockPixels][kBlockChannels];
        MultiplyBlock(&patches[row * depth], {weights + pair[0] * depth, weights + pair[1] * depth},
                      depth, block);
        for (int p = 0; p < kBlockPixels; ++p) {
          for (int c = 0; c < kBlockChannels; ++c)
            sums[(row + p) * channels + pair[c]] = block[p][c];
        }
      }
    }
  }
  return sums;
}

template <class Math>
void Convolve(const Layer& layer, const Image& image, const void* weights) {
  using Sum = typename Math::Sum;
  const Tensor& output = image.tensor(layer.output);
  const uint32_t* corrections = image.region().Data<uint32_t>(layer.corrections);
  ParallelFor(CeilDiv(output.pixels(), kTilePixels), [&](int64_t tile) {
    const int64_t first = tile * kTilePixels;
    const int pixels = std::min<int64_t>(kTilePixels, output.pixels() - first);
    const std::vector<Sum> sums = SumTile<Math>(
        layer, image, static_cast<const typename Math::Weight*>(weights), first, pixels);
    for (int p = 0; p < pixels; ++p) {
      const Sum* begin = &sums[p * output.channels];
      std::vector<Sum> row(begin, begin + output.channels);
      for (int c = 0; layer.corrections && c < output.channels; ++c) row[c] += corrections[c];
      image.Finish(layer, first + p, Values(std::move(row)));
    }
  });
}

}  // namespace

void RunConv(const Layer& layer, const Image& image) {
  const Region& region = image.region();
  const WeightLayout layout = SavedLayout(region, layer);
  const char* weights = region.Data<char>(layer.weights);
  std::vector<char> packed;
  if (layer.given_weights >= 0) {
    packed = PackWeights(region, layer, layout, image.Address(layer.given_weights, 0, 0));
    weights = packed.data();
  }
  const DType dtype = image.tensor(layer.input).dtype;
  if (!IsFloat(dtype)) return Convolve<IntegerMath>(layer, image, weights);
  if (dtype == DType::kFloat32) return Convolve<FloatMath>(layer, image, weights);
  std::vector<float> widened(layout.Count());
  Widen(dtype, weights, widened.size(), widened.data());
  Convolve<FloatMath>(layer, image, widened.data());
}

}  // namespace ci8::reference
