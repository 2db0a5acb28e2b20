#pragma once

#include <vector>

#include "program/program.h"
#include "reference/values.h"

namespace ci8::reference {

// The tensors of a region for one image of the batch.
class Image {
 public:
  Image(const Region& region, std::vector<char*> data) : region_(region), data_(std::move(data)) {}

  const Region& region() const { return region_; }
  const Tensor& tensor(int index) const { return region_.tensors[index]; }

  char* Address(int index, int64_t pixel, int channel) const {
    const Tensor& shape = tensor(index);
    const int64_t element = shape.storage == Storage::kNchw ? channel * shape.pixels() + pixel
                                                            : pixel * shape.pitch() + channel;
    return data_[index] + element * SizeOf(shape.dtype);
  }

  Values Load(int index, int64_t pixel, int first_channel, int count) const;
  Values Load(int index, int64_t pixel) const {
    return Load(index, pixel, 0, tensor(index).channels);
  }

  // Applies the layer's epilogue to one pixel's channels, and stores them.
  void Finish(const Layer& layer, int64_t pixel, Values values) const;

 private:
  Values LoadBroadcast(int index, const Tensor& output, int64_t pixel) const;

  const Region& region_;
  std::vector<char*> data_;
};

void RunConv(const Layer& layer, const Image& image);

}  // namespace ci8::reference
