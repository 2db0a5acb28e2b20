#pragma once

#include <cstring>
#include <vector>

#include "program/view.h"
#include "reference/image.h"

namespace ci8::reference {

// Reads a view's last axis.
class Lines {
 public:
  Lines(const Image& image, const View& view)
      : image_(image), view_(view), dtype_(image.tensor(view.tensor).dtype) {
    const int last = view.axes.size() - 1;
    for (int64_t i = 0; i < view.size(last); ++i) {
      offsets_.push_back(OffsetOf(image.region(), view, last, i));
    }
  }

  const std::vector<Place>& offsets() const { return offsets_; }

  Place Start(std::initializer_list<int64_t> indices) const {
    Place place{view_.pixel, view_.channel};
    int axis = 0;
    for (int64_t index : indices) place = place + OffsetOf(image_.region(), view_, axis++, index);
    if (view_.looks_up_pixels()) {
      place.pixel = OffsetOf(image_.region(), view_, view_.pixel_table, place.pixel).pixel;
    }
    return place;
  }

  Values Stored(std::initializer_list<int64_t> indices) const {
    const Place start = Start(indices);
    const int size = SizeOf(dtype_);
    std::vector<char> elements(offsets_.size() * size);
    for (size_t i = 0; i < offsets_.size(); ++i) {
      const Place place = start + offsets_[i];
      std::memcpy(&elements[i * size], image_.Address(view_.tensor, place.pixel, place.channel),
                  size);
    }
    return Values::Load(dtype_, elements.data(), 1, offsets_.size());
  }

  // Less the zero point, and times `scale`.
  std::vector<float> Read(std::initializer_list<int64_t> indices, float scale) const {
    Values stored = Stored(indices);
    std::vector<float> values(stored.floats(), stored.floats() + offsets_.size());
    for (float& value : values) value = (value - view_.zero_point) * scale;
    return values;
  }
  std::vector<float> Read(std::initializer_list<int64_t> indices) const {
    return Read(indices, view_.scale);
  }

  std::vector<std::vector<float>> Matrix(int64_t group, float scale) const {
    std::vector<std::vector<float>> rows;
    for (int64_t row = 0; row < view_.size(1); ++row) rows.push_back(Read({group, row}, scale));
    return rows;
  }

 private:
  const Image& image_;
  const View& view_;
  const DType dtype_;
  std::vector<Place> offsets_;
};

}  // namespace ci8::reference
