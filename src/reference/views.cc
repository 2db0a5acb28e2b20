#include "reference/views.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "reference/lines.h"

namespace ci8::reference {
namespace {

// Exact for bytes.
double Dot(const std::vector<float>& a, const std::vector<float>& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += double{a[i]} * b[i];
  return sum;
}

Values Repeated(DType dtype, double value, int count) {
  const uint32_t word = FillWord(dtype, value);
  return Values::Load(dtype, reinterpret_cast<const char*>(&word), 0, count);
}

// A NaN counts as both the largest and the smallest.
template <class Number>
size_t PlaceOfExtreme(const std::vector<Number>& values, bool largest) {
  size_t best = 0;
  for (size_t i = 1; i < values.size() && !std::isnan(values[best]); ++i) {
    if (largest ? !(values[i] <= values[best]) : !(values[i] >= values[best])) best = i;
  }
  return best;
}

double Reduced(Reduction kind, const std::vector<float>& values) {
  switch (kind) {
    case Reduction::kSum:
      return std::accumulate(values.begin(), values.end(), 0.0);
    case Reduction::kSumSquares:
      return Dot(values, values);
    case Reduction::kMax:
    case Reduction::kMin:
      return values[PlaceOfExtreme(values, kind == Reduction::kMax)];
    case Reduction::kArgMax:
    case Reduction::kArgMin:
      break;
  }
  return PlaceOfExtreme(values, kind == Reduction::kArgMax);
}

// A sum saturates, and a term at either end keeps it there.
double ReducedIntegers(Reduction kind, Values stored) {
  const int32_t* first = stored.integers();
  const std::vector<double> values(first, first + stored.count());
  if (kind != Reduction::kSum) {
    const size_t best =
        PlaceOfExtreme(values, kind == Reduction::kMax || kind == Reduction::kArgMax);
    return FindsIndex(kind) ? best : values[best];
  }
  double sum = 0;
  for (double value : values) sum += std::abs(value) < INT32_MAX ? value : value * INFINITY;
  return std::fmax(std::fmin(sum, INT32_MAX), -INT32_MAX);
}

Values FromSums(const std::vector<double>& sums, bool integers) {
  if (!integers) return Values(std::vector<float>(sums.begin(), sums.end()));
  std::vector<int32_t> wrapped;
  for (double sum : sums) wrapped.push_back(static_cast<int64_t>(sum));
  return Values(std::move(wrapped));
}

}  // namespace

void RunRearrange(const Layer& layer, const Image& image) {
  const Tensor& output = image.tensor(layer.output);
  const DType dtype = image.tensor(layer.input).dtype;
  const int size = SizeOf(dtype);
  const uint32_t fill = FillWord(dtype, layer.fill);
  std::vector<char> elements(output.channels * size);
  auto source_of = [&](int64_t index) -> const void* {
    for (const View& part : layer.views) {
      const Place at = Place{part.pixel, part.channel} + OffsetOf(image.region(), part, 0, index);
      if (at.inside) return image.Address(part.tensor, at.pixel, at.channel);
    }
    return &fill;
  };
  for (int64_t pixel = 0; pixel < output.pixels(); ++pixel) {
    for (int c = 0; c < output.channels; ++c) {
      std::memcpy(&elements[c * size], source_of(pixel * output.channels + c), size);
    }
    image.Finish(layer, pixel, Values::Load(dtype, elements.data(), 1, output.channels));
  }
}

void RunEmbedding(const Layer& layer, const Image& image) {
  const View& table = layer.views[1];
  const Lines rows(image, table);
  const DType dtype = image.tensor(table.tensor).dtype;
  Values indices = Lines(image, layer.views[0]).Stored({});
  for (int pixel = 0; pixel < indices.count(); ++pixel) {
    int64_t row = indices.integers()[pixel];
    if (row < 0) row += table.size(0);
    image.Finish(layer, pixel,
                 row >= 0 && row < table.size(0)
                     ? rows.Stored({row})
                     : Repeated(dtype, IsFloat(dtype) ? NAN : 0, table.size(1)));
  }
}

void RunReduce(const Layer& layer, const Image& image) {
  const Tensor& output = image.tensor(layer.output);
  const Lines lines(image, layer.views[0]);
  const bool of_integers = image.tensor(layer.input).dtype == DType::kInt32;
  std::vector<double> results(output.channels);
  for (int64_t pixel = 0; pixel < output.pixels(); ++pixel) {
    for (int c = 0; c < output.channels; ++c) {
      const int64_t line = pixel * output.channels + c;
      results[c] = of_integers ? ReducedIntegers(layer.reduction, lines.Stored({line}))
                               : Reduced(layer.reduction, lines.Read({line}));
    }
    image.Finish(layer, pixel, FromSums(results, of_integers || FindsIndex(layer.reduction)));
  }
}

void RunNormalize(const Layer& layer, const Image& image) {
  const Tensor& input = image.tensor(layer.input);
  const int64_t pixels = layer.over_pixels ? input.pixels() : 1;
  const int width = input.channels / layer.groups;
  for (int64_t first = 0; first < input.pixels(); first += pixels) {
    std::vector<double> means(layer.groups), variances(layer.groups);
    auto deviations = [&](int64_t pixel) {
      Values stored = image.Load(layer.input, first + pixel);
      std::vector<double> values(stored.floats(), stored.floats() + input.channels);
      for (int c = 0; c < input.channels; ++c) {
        values[c] = (values[c] - layer.zero_point) * layer.scale - means[c / width];
      }
      return values;
    };
    auto average = [&](auto term) {
      std::vector<double> averages(layer.groups);
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        const std::vector<double> values = deviations(pixel);
        for (int c = 0; c < input.channels; ++c) averages[c / width] += term(values[c]);
      }
      for (double& total : averages) total /= pixels * width;
      return averages;
    };
    if (layer.centered) means = average([](double value) { return value; });
    variances = average([](double value) { return value * value; });
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      std::vector<double> values = deviations(pixel);
      for (int c = 0; c < input.channels; ++c) {
        values[c] /= std::sqrt(variances[c / width] + layer.epsilon);
      }
      image.Finish(layer, first + pixel, FromSums(values, false));
    }
  }
}

void RunProduct(const Layer& layer, const Image& image) {
  const Lines left(image, layer.views[0]), right(image, layer.views[1]);
  const int64_t rows = layer.views[0].size(1);
  for (int64_t group = 0; group < layer.views[0].size(0); ++group) {
    const auto columns = right.Matrix(group, 1);
    for (int64_t row = 0; row < rows; ++row) {
      const std::vector<float> line = left.Read({group, row}, 1);
      std::vector<double> sums;
      for (const auto& column : columns) sums.push_back(Dot(line, column));
      image.Finish(layer, group * rows + row,
                   FromSums(sums, !IsFloat(image.tensor(layer.input).dtype)));
    }
  }
}

void RunAttention(const Layer& layer, const Image& image) {
  const Tensor& output = image.tensor(layer.output);
  std::vector<Lines> lines;
  for (const View& view : layer.views) lines.emplace_back(image, view);
  const Lines places(image, layer.result);
  std::vector<std::vector<float>> results(output.pixels(), std::vector<float>(output.channels));
  for (int64_t group = 0; group < layer.result.size(0); ++group) {
    const auto keys = lines[1].Matrix(group, layer.views[1].scale);
    const auto values = lines[2].Matrix(group, layer.views[2].scale);
    for (int64_t row = 0; row < layer.result.size(1); ++row) {
      const std::vector<float> query = lines[0].Read({group, row});
      std::vector<float> scores;
      for (const auto& key : keys) scores.push_back(Dot(query, key) * layer.scale);
      // In float32, where a mask of the lowest number swallows the score.
      for (size_t i = 3; i < lines.size(); ++i) {
        const std::vector<float> bias = lines[i].Read({group, row});
        for (size_t key = 0; key < keys.size(); ++key) scores[key] += bias[key];
      }
      const double largest = *std::max_element(scores.begin(), scores.end());
      std::vector<double> sums(layer.result.size(2));
      double total = 0;
      for (size_t key = 0; key < keys.size(); ++key) {
        const double weight = std::exp(scores[key] - largest);
        total += weight;
        for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * values[key][i];
      }
      const Place start = places.Start({group, row});
      for (size_t i = 0; i < sums.size(); ++i) {
        const Place place = start + places.offsets()[i];
        results[place.pixel][place.channel] = sums[i] / total;
      }
    }
  }
  for (int64_t pixel = 0; pixel < output.pixels(); ++pixel) {
    image.Finish(layer, pixel, Values(std::move(results[pixel])));
  }
}

}  // namespace ci8::reference
