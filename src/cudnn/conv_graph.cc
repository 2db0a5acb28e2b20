#include "cudnn/conv_graph.h"

#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "support/error.h"

namespace ci8::cudnn {
namespace {

using Role = GraphTensor::Role;
using Kind = GraphOp::Kind;
using Vector = std::vector<double>;

// cuDNN rounds and saturates wherever a tensor, even a virtual one, has a byte type.
std::optional<DType> ByteTypeHolding(const Step& round) {
  if (round.low >= -128 && round.high <= 127) return DType::kInt8;
  if (round.low >= 0 && round.high <= 255) return DType::kUInt8;
  return std::nullopt;
}

bool CanTake(const Region& region, const Step& step, const Tensor& output) {
  switch (step.kind) {
    case Step::Kind::kAffine:
    case Step::Kind::kChannelAffine:
    case Step::Kind::kClamp:
    case Step::Kind::kRoundFloat16:
      return true;
    case Step::Kind::kRound:
      return ByteTypeHolding(step).has_value();
    case Step::Kind::kAddTensor: {
      const Tensor& added = region.tensors[step.tensor];
      return added.aligned() && added.SameShape(output) && added.dtype != DType::kInt32;
    }
    default:
      return false;
  }
}

void SetPitch(GraphTensor& tensor, int64_t pitch) {
  const auto [n, c, h, w] = tensor.dimensions;
  tensor.strides = {h * w * pitch, 1, w * pitch, pitch};
}

class Builder {
 public:
  Builder(const Region& region, const Layer& layer, int batch)
      : region_(region), layer_(layer), batch_(batch) {}

  ConvGraph Build(bool fuse) {
    const std::vector<Step>& steps = layer_.epilogue;
    size_t taken = 0;
    while (taken < steps.size() && CanTake(region_, steps[taken], region_.tensors[layer_.output]) &&
           (fuse || (taken == 0 && steps[0].kind == Step::Kind::kRoundFloat16))) {
      ++taken;
    }
    ChooseOutput(taken);
    Vector offsets = AddConvolution();
    for (size_t i = 0; i < taken; ++i) {
      const Step& step = steps[i];
      if (step.kind == Step::Kind::kAffine || step.kind == Step::Kind::kChannelAffine) {
        AddAffine(step, std::exchange(offsets, {}));
      } else {
        if (!offsets.empty()) Apply(Kind::kAdd, AddVector(std::exchange(offsets, {})));
        AddOther(step, i + 1 == steps.size() && !graph_.leaves_tail);
      }
    }
    if (!offsets.empty()) Apply(Kind::kAdd, AddVector(offsets));
    Retype(graph_.output.dtype);
    graph_.tensors[value_].role = Role::kOutput;
    SetPitch(graph_.tensors[value_], graph_.output.pitch());
    return graph_;
  }

 private:
  void ChooseOutput(size_t taken) {
    const std::vector<Step>& steps = layer_.epilogue;
    const Tensor& output = graph_.output = region_.tensors[layer_.output];
    const bool sums_integers = taken == 0 && !IsFloat(region_.tensors[layer_.input].dtype);
    graph_.tail.assign(steps.begin() + taken, steps.end());
    graph_.leaves_tail = !graph_.tail.empty() || !output.aligned() ||
                         (output.dtype == DType::kInt32 && !sums_integers);
    if (!graph_.leaves_tail) return;
    const bool wants_integers = steps.empty()
                                    ? output.dtype == DType::kInt32
                                    : steps[0].is_integer() || steps[0].kind == Step::Kind::kSave;
    const bool halves = taken == steps.size()
                            ? output.dtype == DType::kFloat16
                            : taken > 0 && steps[taken - 1].kind == Step::Kind::kRoundFloat16;
    graph_.output = output.Whole(sums_integers && wants_integers ? DType::kInt32
                                 : halves                        ? DType::kFloat16
                                                                 : DType::kFloat32);
  }

  bool exact() const { return graph_.output.dtype == DType::kInt32; }

  // Returns what must be added to each channel's sum for the input's zero point, if anything.
  Vector AddConvolution() {
    Tensor& input = graph_.input = region_.tensors[layer_.input];
    if (layer_.groups != 1 &&
        (input.channels % kChannelAlignment || graph_.output.channels % kChannelAlignment)) {
      throw Unsupported("groups with padded channels");
    }
    const int zero_point = layer_.zero_point - (input.dtype == DType::kUInt8 ? 128 : 0);
    if (zero_point != 0 && exact()) throw Unsupported("an int32 output with a zero point");
    Window& window = graph_.window = layer_.window;
    graph_.copies_input = input.dtype == DType::kUInt8 || (zero_point != 0 && window.padded());
    if (graph_.copies_input) {
      input = input.Whole(DType::kInt8);
      input.height += std::exchange(window.y.pad_before, 0) + std::exchange(window.y.pad_after, 0);
      input.width += std::exchange(window.x.pad_before, 0) + std::exchange(window.x.pad_after, 0);
    }
    if (batch_ * input.pixels() > kMaxPixels) throw Unsupported("the padded input is too large");
    const int filters = graph_.output.padded_channels(), depth = GroupDepth(layer_, input);
    const int data = AddActivation(Role::kInput, input);
    const int weights =
        AddTensor(Role::kWeights, input.dtype, {filters, depth, window.y.size, window.x.size});
    // Typed int32, this tensor crashes cuDNN 9.19 when a scaled tensor is added before a bias.
    value_ = AddVirtual(exact() ? DType::kInt32 : DType::kFloat32);
    graph_.ops.push_back({Kind::kConv, IsFloat(input.dtype) ? DType::kFloat32 : DType::kInt32, data,
                          weights, value_});

    Vector offsets;
    const int8_t* filter = region_.Data<int8_t>(layer_.weights);
    const int64_t length = int64_t{depth} * window.taps();
    for (int k = 0; zero_point != 0 && k < filters; ++k, filter += length) {
      offsets.push_back(-zero_point * std::accumulate(filter, filter + length, 0.0));
    }
    return offsets;
  }

  void AddAffine(const Step& step, const Vector& offsets) {
    Vector scales = Uniform(step.scale), biases = Uniform(step.bias);
    for (size_t c = 0; c < scales.size(); ++c) {
      if (step.scales) scales[c] = region_.Data<float>(step.scales)[c];
      if (step.biases) biases[c] = region_.Data<float>(step.biases)[c];
      if (!offsets.empty()) biases[c] += offsets[c] * scales[c];
    }
    Apply(Kind::kMultiply, AddVector(scales));
    Apply(Kind::kAdd, AddVector(biases));
  }

  void AddOther(const Step& step, bool stored) {
    if (step.kind == Step::Kind::kClamp) return AddClamp(step.low, step.high);
    if (step.kind == Step::Kind::kRoundFloat16) return Retype(DType::kFloat16);
    if (step.kind == Step::Kind::kRound) {
      const bool to_output = stored && SizeOf(graph_.output.dtype) == 1;
      const DType dtype = to_output ? graph_.output.dtype : *ByteTypeHolding(step);
      const float lowest = dtype == DType::kInt8 ? -128 : 0;
      AddClamp(step.low > lowest ? step.low : -INFINITY,
               step.high < lowest + 255 ? step.high : INFINITY);
      return Retype(dtype);
    }
    if (step.zero_point != 0) {
      Apply(Kind::kAdd, AddVector(Uniform(-double{step.scale} * step.zero_point)));
    }
    const int added = AddActivation(Role::kRegionTensor, region_.tensors[step.tensor]);
    graph_.tensors[added].index = step.tensor;
    const int scale = AddVector(Uniform(step.scale)), scaled = AddVirtual(DType::kFloat32);
    graph_.ops.push_back({Kind::kMultiply, DType::kFloat32, added, scale, scaled});
    Apply(Kind::kAdd, scaled);
  }

  void AddClamp(float low, float high) {
    if (low == 0) {
      Apply(Kind::kRelu, -1);
    } else if (!std::isinf(low)) {
      Apply(Kind::kMax, AddVector(Uniform(low)));
    }
    if (!std::isinf(high)) Apply(Kind::kMin, AddVector(Uniform(high)));
  }

  // Gives the current value a type. One that is already rounded to another type needs an op in
  // between, and so does the convolution's own result, unless it is a float like the input.
  void Retype(DType dtype) {
    const DType current = graph_.tensors[value_].dtype;
    const bool native = IsFloat(dtype) && dtype == graph_.input.dtype;
    if ((graph_.ops.size() == 1 && !native) || (SizeOf(current) < 4 && current != dtype)) {
      Apply(Kind::kIdentity, -1);
    }
    graph_.tensors[value_].dtype = dtype;
  }

  // The convolution's result must be the first operand all the way.
  void Apply(Kind kind, int operand) {
    const int result = AddVirtual(DType::kFloat32);
    graph_.ops.push_back({kind, exact() ? DType::kInt32 : DType::kFloat32,
                          std::exchange(value_, result), operand, result});
  }

  Vector Uniform(double value) const { return Vector(graph_.output.padded_channels(), value); }

  int AddVector(const Vector& values) {
    const int id =
        AddTensor(Role::kVector, DType::kFloat32, {1, graph_.output.padded_channels(), 1, 1});
    graph_.tensors[id].index = graph_.vectors.size();
    graph_.vectors.insert(graph_.vectors.end(), values.begin(), values.end());
    return id;
  }

  int AddVirtual(DType dtype) { return AddActivation(Role::kVirtual, graph_.output.Whole(dtype)); }

  int AddActivation(Role role, const Tensor& tensor) {
    const int id = AddTensor(role, tensor.dtype,
                             {batch_, tensor.padded_channels(), tensor.height, tensor.width});
    SetPitch(graph_.tensors[id], tensor.pitch());
    return id;
  }

  int AddTensor(Role role, DType dtype, std::array<int64_t, 4> dimensions) {
    SetPitch(graph_.tensors.emplace_back(GraphTensor{role, -1, dtype, dimensions, {}}),
             dimensions[1]);
    return graph_.tensors.size() - 1;
  }

  const Region& region_;
  const Layer& layer_;
  const int batch_;
  ConvGraph graph_;
  int value_ = -1;
};

std::string Array(const std::array<int64_t, 4>& v) {
  return Concat("[", v[0], ",", v[1], ",", v[2], ",", v[3], "]");
}

}  // namespace

std::string ConvGraph::Describe() const {
  constexpr const char* kRoles[] = {"virtual", "input", "weights", "output", "added", "vector"};
  constexpr const char* kKinds[] = {"conv", "multiply", "add", "max", "min", "relu", "identity"};
  std::string tensor_list, op_list;
  for (const GraphTensor& tensor : tensors) {
    tensor_list += Concat(tensor_list.empty() ? "" : ",", R"({"role":")",
                          kRoles[static_cast<int>(tensor.role)], R"(","dtype":")",
                          NameOf(tensor.dtype), R"(","dimensions":)", Array(tensor.dimensions),
                          R"(,"strides":)", Array(tensor.strides), "}");
  }
  for (const GraphOp& op : ops) {
    op_list += Concat(op_list.empty() ? "" : ",", R"({"kind":")", kKinds[static_cast<int>(op.kind)],
                      R"(","compute":")", NameOf(op.compute), R"(","first":)", op.first,
                      R"(,"second":)", op.second, R"(,"result":)", op.result, "}");
  }
  const auto& [y, x] = window;
  return Concat(R"({"tensors":[)", tensor_list, R"(],"ops":[)", op_list, R"(],"padding":)",
                Array({y.pad_before, x.pad_before, y.pad_after, x.pad_after}), R"(,"stride":[)",
                y.stride, ",", x.stride, R"(],"dilation":[)", y.dilation, ",", x.dilation, "]}");
}

ConvGraph MakeConvGraph(const Region& region, const Layer& layer, int batch, bool fuse) {
  return Builder(region, layer, batch).Build(fuse);
}

}  // namespace ci8::cudnn
