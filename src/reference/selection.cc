// The layers that list indices.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/lines.h"
#include "reference/views.h"

namespace ci8::reference {
namespace {

// Exact for int32 too.
std::vector<double> LineOf(const Layer& layer, const Image& image, const Lines& lines, int64_t at) {
  if (image.tensor(layer.input).dtype == DType::kInt32) {
    Values stored = lines.Stored({at});
    return {stored.integers(), stored.integers() + stored.count()};
  }
  const std::vector<float> values = lines.Read({at});
  return {values.begin(), values.end()};
}

// A NaN is larger than any number, and equals keep their order.
void SortIndices(std::vector<int32_t>& indices, const std::vector<double>& values, bool largest) {
  auto exceeds = [](double a, double b) { return a > b || (std::isnan(a) && !std::isnan(b)); };
  std::stable_sort(indices.begin(), indices.end(), [&](int32_t a, int32_t b) {
    return largest ? exceeds(values[a], values[b]) : exceeds(values[b], values[a]);
  });
}

void FinishWithCount(const Layer& layer, const Image& image, int64_t line,
                     std::vector<int32_t> indices) {
  const size_t room = image.tensor(layer.output).channels - 1;
  const int32_t count = std::min(indices.size(), room);
  indices.resize(room + 1);
  indices.back() = count;
  image.Finish(layer, line, Values(std::move(indices)));
}

struct Box {
  float low[2], high[2];

  Box(const std::vector<float>& given, bool centered) {
    for (int axis = 0; axis < 2; ++axis) {
      const float a = given[axis], b = given[axis + 2];
      low[axis] = centered ? a - b / 2 : a < b ? a : b;
      high[axis] = centered ? a + b / 2 : a < b ? b : a;
    }
  }

  float Area() const { return (high[0] - low[0]) * (high[1] - low[1]); }

  bool Overlaps(const Box& other, float most) const {
    const float height = std::fmin(high[0], other.high[0]) - std::fmax(low[0], other.low[0]);
    const float width = std::fmin(high[1], other.high[1]) - std::fmax(low[1], other.low[1]);
    const float shared = height * width;
    return height > 0 && width > 0 && shared / (Area() + other.Area() - shared) > most;
  }
};

}  // namespace

void RunTopK(const Layer& layer, const Image& image) {
  const Tensor& output = image.tensor(layer.output);
  const Lines lines(image, layer.views[0]);
  for (int64_t line = 0; line < output.pixels(); ++line) {
    const std::vector<double> values = LineOf(layer, image, lines, line);
    std::vector<int32_t> indices(values.size());
    std::iota(indices.begin(), indices.end(), 0);
    SortIndices(indices, values, layer.largest);
    indices.resize(output.channels);
    image.Finish(layer, line, Values(std::move(indices)));
  }
}

void RunFind(const Layer& layer, const Image& image) {
  const Lines lines(image, layer.views[0]);
  for (int64_t line = 0; line < image.tensor(layer.output).pixels(); ++line) {
    const std::vector<float> values = lines.Read({line});
    std::vector<int32_t> found;
    for (size_t index = 0; index < values.size(); ++index) {
      if (values[index] != 0) found.push_back(index);
    }
    FinishWithCount(layer, image, line, std::move(found));
  }
}

void RunSuppress(const Layer& layer, const Image& image) {
  const Tensor& output = image.tensor(layer.output);
  const Lines lines(image, layer.views[0]), corners(image, layer.views[1]);
  int32_t count = layer.views[0].size(1);
  if (layer.views.size() == 3) {
    count = std::min(count, Lines(image, layer.views[2]).Stored({}).integers()[0]);
  }
  std::vector<Box> boxes;
  for (int index = 0; index < count; ++index) {
    boxes.emplace_back(corners.Read({index}), layer.centered);
  }
  for (int64_t line = 0; line < output.pixels(); ++line) {
    const std::vector<float> scores = lines.Read({line});
    std::vector<int32_t> candidates, kept;
    for (int index = 0; index < count; ++index) {
      const float score = scores[index];
      if (!std::isnan(score) && !(score <= layer.least_score)) candidates.push_back(index);
    }
    SortIndices(candidates, {scores.begin(), scores.end()}, true);
    for (int32_t index : candidates) {
      if (static_cast<int>(kept.size()) == output.channels - 1) break;
      auto beats = [&](int32_t other) {
        return boxes[index].Overlaps(boxes[other], layer.most_overlap);
      };
      if (std::none_of(kept.begin(), kept.end(), beats)) kept.push_back(index);
    }
    FinishWithCount(layer, image, line, std::move(kept));
  }
}

}  // namespace ci8::reference
