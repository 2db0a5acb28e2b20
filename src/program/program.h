// What the compiler hands to the runtime. docs/program-format.md defines the saved form.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "program/operators.h"
#include "program/traits.h"
#include "program/weight_layout.h"
#include "support/arithmetic.h"
#include "support/float16.h"

namespace ci8 {

constexpr uint32_t kFormatVersion = 3;
constexpr int kChannelAlignment = 16;
constexpr size_t kMaxLayerSteps = 24;
constexpr size_t kMaxViews = 8, kMaxBiases = 3, kMaxModes = 16;
constexpr int kMaxTableSize = 256;
constexpr int kRegisters = 6;
// Kernels count pixels (batch x height x width) in 32 bits, with room for a ragged last tile.
constexpr int64_t kMaxPixels = 2'000'000'000;

// Only a port is int64, and only a pointwise layer reads or writes it.
enum class DType { kInt8, kUInt8, kInt32, kFloat32, kFloat16, kInt64 };
inline constexpr const char* kDTypeNames[] = {"int8",    "uint8",   "int32",
                                              "float32", "float16", "int64"};

inline const char* NameOf(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }
inline bool IsFloat(DType dtype) { return dtype == DType::kFloat32 || dtype == DType::kFloat16; }
inline int SizeOf(DType dtype) {
  constexpr int kSizes[] = {1, 1, 4, 4, 2, 8};
  return kSizes[static_cast<int>(dtype)];
}

// A range of a region's constants.
struct Constant {
  int64_t offset = 0, size = 0;
  bool made = false;  // it lies in the tables that were made for the region's sizes
  explicit operator bool() const { return size != 0; }
};

// Arena tensors are NHWC with padded channels. The others are dense, and two are the caller's.
enum class Storage { kArena, kNhwc, kNchw, kConstant };
inline constexpr const char* kStorageNames[] = {"arena", "nhwc", "nchw", "constant"};

// In a region's twin for any size, the numbers that follow from open sizes have marks. A mark is 0
// for a fixed number, and equal marks mean equal numbers.
using Mark = int;

struct Tensor {
  DType dtype;
  Storage storage;
  int height, width, channels;
  bool batched = true;
  // A slice is some of the channels of another arena tensor, its host.
  int host = -1, first_channel = 0, host_channels = 0;
  Constant data = {};
  bool is_bool = false;  // for the caller; to layers it is uint8
  struct {
    Mark height, width, channels, pitch;
    bool pixels() const { return height || width; }
  } open = {};

  bool empty() const { return height == 0 || width == 0 || channels == 0; }
  bool in_arena() const { return storage == Storage::kArena; }
  bool is_port() const { return storage == Storage::kNhwc || storage == Storage::kNchw; }
  bool is_slice() const { return host >= 0; }
  bool ends_host() const { return first_channel + channels == host_channels; }
  // Whether its padded channels can move in vectors.
  bool aligned() const {
    return in_arena() && first_channel % kChannelAlignment == 0 &&
           (!is_slice() || channels % kChannelAlignment == 0 || ends_host());
  }
  int padded_channels() const { return RoundUp(channels, kChannelAlignment); }
  // Elements from one pixel to the next.
  int pitch() const {
    return in_arena() ? RoundUp(is_slice() ? host_channels : channels, kChannelAlignment)
                      : channels;
  }
  int64_t pixels() const { return int64_t{height} * width; }
  // For a slice, these are its host's.
  int64_t image_bytes() const { return pixels() * pitch() * SizeOf(dtype); }
  int64_t bytes(int64_t batch) const { return image_bytes() * (batched ? batch : 1); }
  int64_t offset_in_host() const { return first_channel * SizeOf(dtype); }

  // An arena tensor of this shape that is no slice.
  Tensor Whole(DType type) const {
    Tensor whole{type, Storage::kArena, height, width, channels};
    whole.open = {open.height, open.width, open.channels, -open.channels};
    return whole;
  }
  bool SameShape(const Tensor& other) const {
    return height == other.height && width == other.width && channels == other.channels;
  }
};

// One operation on each value that a layer produces.
struct Step {
  using Kind = StepKind;

  Kind kind;
  // Each holds a float32 or an int32, as the step does its work.
  double scale = 1, bias = 0, low = 0, high = 0;
  Constant scales, biases, table;
  bool signed_table = false;
  int tensor = -1, zero_point = 0, bits = 0;
  int saved = -1;  // the register that it writes or reads
  MathFunction function = MathFunction::kAbs;
  // A combine step's operand is `tensor`, `saved`, `scales` by channel, or else the number `scale`.
  Operator op = Operator::kReplace;
  bool swapped = false;
  int condition = -1;  // a select's register

  bool combines() const { return kind == Kind::kCombine || kind == Kind::kIntegerCombine; }
  bool jumps() const {
    return combines() ? op >= Operator::kLess && op <= Operator::kNotEqual
                      : kind == Kind::kFunction && function <= MathFunction::kRoundEven;
  }
  StepTraits traits() const {
    StepTraits traits = TraitsOf(kind);
    if (jumps()) traits.error = StepTraits::kLooksUp;
    return traits;
  }
  const char* name() const {
    if (kind == Kind::kFunction) return kFunctionNames[static_cast<int>(function)];
    return combines() ? kOperatorNames[static_cast<int>(op)] : traits().name;
  }
  bool is_integer() const { return traits().arithmetic == StepTraits::kInteger; }
};

// How a window moves along one axis.
struct Axis {
  int size = 1, stride = 1, dilation = 1, pad_before = 0, pad_after = 0;
  struct {
    Mark size, pad_before, pad_after;
  } open = {};

  int extent() const { return (size - 1) * dilation + 1; }
  bool padded() const { return pad_before || pad_after || open.pad_before || open.pad_after; }
};

struct Window {
  Axis y, x;

  int taps() const { return y.size * x.size; }
  bool padded() const { return y.padded() || x.padded(); }
};

// One digit of an index. It moves a place by its strides, or by an entry of its view's tables.
struct Mode {
  int size = 1, pixel = 0, channel = 0;
  int table = -1;  // its first entry
  struct {
    Mark size, pixel, channel, table;
  } open = {};

  bool varies() const { return size > 1 || open.size; }
};

// A tensor, read as an array with other axes. An element is (stored - zero_point) * scale.
struct View {
  int tensor = -1, pixel = 0, channel = 0, zero_point = 0;
  float scale = 1;
  std::vector<std::vector<Mode>> axes;  // the last mode of each is the fastest
  Constant tables;                      // int32 pairs of pixel and channel; pixel -1 is outside
  // If it has a table, the sum of the pixel offsets is an index into that, which gives the pixel.
  Mode pixel_table;
  struct {
    Mark pixel, channel;
  } open = {};

  bool looks_up_pixels() const { return pixel_table.table >= 0; }

  int64_t size(int axis) const {
    int64_t count = 1;
    for (const Mode& mode : axes[axis]) count *= mode.size;
    return count;
  }
  bool is_open(int axis) const {
    for (const Mode& mode : axes[axis]) {
      if (mode.open.size) return true;
    }
    return false;
  }
};

enum class Reduction { kSum, kSumSquares, kMax, kMin, kArgMax, kArgMin };
inline constexpr const char* kReductionNames[] = {"sum", "sum_squares", "max",
                                                  "min", "argmax",      "argmin"};

inline bool FindsIndex(Reduction kind) {
  return kind == Reduction::kArgMax || kind == Reduction::kArgMin;
}

struct Layer {
  using Op = LayerOp;

  std::string name;
  Op op;
  int input, output;
  std::vector<Step> epilogue;

  Window window;
  int zero_point = 0;  // of the input; padding holds it

  int groups = 1;
  Constant weights;        // [padded output channels][y][x][GroupDepth]
  int given_weights = -1;  // in their place, a tensor of the caller's
  WeightStrides weight_strides{};
  Constant corrections;  // int32 per output channel, added to the sums when zero_point != 0

  bool count_padding = false;  // an average's divisor includes padding

  // A reshape keeps each element's place in these two orders: CHW if set, else HWC.
  bool source_planar = false, result_planar = false;

  // Where a gather or an interpolation reads each row and column of its output.
  Constant rows, columns, row_fractions, column_fractions;
  // A gather may read each pixel of its input as this many, which lie one after another in its
  // channels.
  int phase_rows = 1, phase_columns = 1;
  double fill = 0;  // the value of a gather or a rearrangement outside its input

  float scale = 1;  // of a softmax's or a norm's input, or of attention's scores

  std::vector<View> views;  // if there are any, the first is of `input`
  View result;              // where attention puts its results in `output`
  Reduction reduction = Reduction::kSum;

  // A norm's, beside `groups`.
  bool over_pixels = false, centered = false;
  float epsilon = 0;

  bool largest = true;  // a top-k's
  // A suppression's, beside `centered`. A NaN stands for no least score.
  float most_overlap = 0, least_score = std::numeric_limits<float>::quiet_NaN();
};

// A tensor that the caller passes, with its shape after any batch axis as the model has it.
struct Port {
  int tensor;
  std::vector<int64_t> shape;
};

// Layers in the order that they run.
struct Region {
  std::string name;
  int batch = 0;  // 0 for any
  std::vector<Tensor> tensors;
  std::vector<Layer> layers;
  std::vector<Port> inputs, outputs;
  const char* constants = nullptr;
  int64_t constants_size = 0;
  // The tables that depend on open sizes, and where the engine has put them on its device.
  std::shared_ptr<std::vector<char>> made;
  uint64_t made_on_device = 0;
  // If it has open sizes, none of them 0: the same region with marks, for kernels that serve any
  // size.
  std::shared_ptr<const Region> any_size;

  // The tensor that owns this one's memory.
  int HostOf(int tensor) const {
    return tensors[tensor].is_slice() ? tensors[tensor].host : tensor;
  }

  template <class T>
  const T* Data(Constant constant) const {
    return reinterpret_cast<const T*>((constant.made ? made->data() : constants) + constant.offset);
  }
};

// A value of a type, repeated to fill four bytes.
inline uint32_t FillWord(DType dtype, double value) {
  const float single = value;
  if (dtype == DType::kFloat16) return Float16::From(single).bits * 0x10001u;
  if (dtype == DType::kFloat32) return BitCast<uint32_t>(single);
  const int32_t integer = value;
  return dtype == DType::kInt32 ? integer : (integer & 0xFF) * 0x01010101u;
}

// Weights per tap of one output channel.
inline int GroupDepth(const Layer& conv, const Tensor& input) {
  return conv.groups == 1 ? input.padded_channels() : input.channels / conv.groups;
}

// The tensors that a layer reads: its input, any given weights, and those of its views and steps.
inline std::vector<int> ReadsOf(const Layer& layer) {
  std::vector<int> reads{layer.input};
  if (layer.given_weights >= 0) reads.push_back(layer.given_weights);
  for (size_t i = 1; i < layer.views.size(); ++i) reads.push_back(layer.views[i].tensor);
  for (const Step& step : layer.epilogue) {
    if (step.tensor >= 0) reads.push_back(step.tensor);
  }
  return reads;
}

// A value for each of a program's open sizes.
using Sizes = std::vector<int64_t>;
class OpenSizes;
class OpenRegion;

// A validated program. Its regions point into the bytes that it owns.
class Program {
 public:
  explicit Program(std::string bytes);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  const std::string& bytes() const { return bytes_; }
  // One that has open sizes is here as it is for an example of them.
  const std::vector<Region>& regions() const { return regions_; }
  // Null unless the program, or that region, has open sizes.
  const OpenSizes* open_sizes() const { return open_sizes_.get(); }
  const OpenRegion* open_region(size_t index) const { return open_regions_[index].get(); }
  const std::string& executor() const { return executor_; }
  // JSON that the compiler attached, such as the offload report.
  const std::string& metadata() const { return metadata_; }

 private:
  std::string bytes_, executor_, metadata_;
  std::vector<Region> regions_;
  std::shared_ptr<const OpenSizes> open_sizes_;
  std::vector<std::shared_ptr<const OpenRegion>> open_regions_;
};

}  // namespace ci8
