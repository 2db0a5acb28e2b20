#include "cudnn/plan.h"

#include "support/error.h"

// cuDNN deprecates naming a handle on graphs and plans, but runs no plan that lacks one.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

namespace ci8::cudnn {
namespace {

constexpr int64_t kByteAlignment = 16;
constexpr int kMostFloatProposals = 64;

int64_t UniqueId(size_t tensor) { return tensor + 1; }

cudnnDataType_t ToCudnn(DType dtype) {
  constexpr cudnnDataType_t kTypes[] = {CUDNN_DATA_INT8, CUDNN_DATA_UINT8, CUDNN_DATA_INT32,
                                        CUDNN_DATA_FLOAT, CUDNN_DATA_HALF};
  return kTypes[static_cast<int>(dtype)];
}

cudnnPointwiseMode_t ToCudnn(GraphOp::Kind kind) {
  constexpr cudnnPointwiseMode_t kModes[] = {CUDNN_POINTWISE_MUL,      CUDNN_POINTWISE_ADD,
                                             CUDNN_POINTWISE_MAX,      CUDNN_POINTWISE_MIN,
                                             CUDNN_POINTWISE_RELU_FWD, CUDNN_POINTWISE_IDENTITY};
  return kModes[static_cast<int>(kind) - static_cast<int>(GraphOp::Kind::kMultiply)];
}

Descriptor TensorDescriptor(const GraphTensor& tensor, int64_t id) {
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, ToCudnn(tensor.dtype))
      .SetArray(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, tensor.dimensions.data(), 4)
      .SetArray(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, tensor.strides.data(), 4)
      .SetIntegers(CUDNN_ATTR_TENSOR_UNIQUE_ID, {id})
      .SetIntegers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {kByteAlignment})
      .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN,
           tensor.role == GraphTensor::Role::kVirtual)
      .Finalize();
}

Descriptor ConvOperation(const GraphOp& op, const Window& window,
                         const std::vector<Descriptor>& tensors) {
  const auto& [y, x] = window;
  const Descriptor convolution =
      Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, ToCudnn(op.compute))
          .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
               CUDNN_CROSS_CORRELATION)
          .SetIntegers(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {2})
          .SetIntegers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {y.pad_before, x.pad_before})
          .SetIntegers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {y.pad_after, x.pad_after})
          .SetIntegers(CUDNN_ATTR_CONVOLUTION_DILATIONS, {y.dilation, x.dilation})
          .SetIntegers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {y.stride, x.stride})
          .Finalize();
  // Alpha and beta are floats even for integer data.
  return Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
      .SetChildren(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, {tensors[op.first]})
      .SetChildren(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, {tensors[op.second]})
      .SetChildren(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, {tensors[op.result]})
      .SetChildren(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, {convolution})
      .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.f)
      .Set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.f)
      .Finalize();
}

Descriptor PointwiseOperation(const GraphOp& op, const std::vector<Descriptor>& tensors) {
  const Descriptor pointwise =
      Descriptor(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
          .Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, ToCudnn(op.kind))
          .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, ToCudnn(op.compute))
          .Finalize();
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.SetChildren(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, {pointwise})
      .SetChildren(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, {tensors[op.first]})
      .SetChildren(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, {tensors[op.result]});
  if (op.second >= 0)
    operation.SetChildren(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, {tensors[op.second]});
  return operation.Finalize();
}

Descriptor OperationGraph(const Handle& handle, const ConvGraph& graph) {
  std::vector<Descriptor> tensors, operations;
  for (const GraphTensor& tensor : graph.tensors) {
    tensors.push_back(TensorDescriptor(tensor, UniqueId(tensors.size())));
  }
  for (const GraphOp& op : graph.ops) {
    operations.push_back(op.kind == GraphOp::Kind::kConv ? ConvOperation(op, graph.window, tensors)
                                                         : PointwiseOperation(op, tensors));
  }
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .SetChildren(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations)
      .Set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle.get())
      .Finalize();
}

Descriptor EngineOf(const Descriptor& config) {
  return config.GetChildren(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
}

// Whether an engine sums float products in float32, in the same order on every run.
bool IsPrecise(const Descriptor& engine, DType input, bool allow_tf32) {
  for (cudnnBackendNumericalNote_t note : engine.GetList<cudnnBackendNumericalNote_t>(
           CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
           CUDNN_NUMERICAL_NOTE_TYPE_COUNT)) {
    switch (note) {
      case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
        if (input == DType::kFloat32 && !allow_tf32) return false;
        break;
      case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
      case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
      case CUDNN_NUMERICAL_NOTE_FFT:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD:
      case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
        return false;
      default:
        break;
    }
  }
  return true;
}

EngineChoice ChoiceOf(const Descriptor& config) {
  EngineChoice choice;
  choice.engine = EngineOf(config).Get<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64);
  for (const Descriptor& knob :
       config.GetChildren(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
                          CUDNN_KNOB_TYPE_COUNTS)) {
    const int type = knob.Get<int>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE);
    choice.knobs[type] = knob.Get<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64);
  }
  return choice;
}

Descriptor EngineConfig(const Descriptor& operation_graph, const EngineChoice& choice) {
  const Descriptor engine = Descriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR)
                                .SetChildren(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, {operation_graph})
                                .SetIntegers(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, {choice.engine})
                                .Finalize();
  std::vector<Descriptor> knobs;
  for (const auto& [type, value] : choice.knobs) {
    knobs.push_back(Descriptor(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
                        .Set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, type)
                        .SetIntegers(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, {value})
                        .Finalize());
  }
  Descriptor config(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  config.SetChildren(CUDNN_ATTR_ENGINECFG_ENGINE, {engine});
  if (!knobs.empty()) config.SetChildren(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knobs);
  return config.Finalize();
}

}  // namespace

std::vector<EngineChoice> ProposeEngines(const cuda::Device& device, const ConvGraph& graph,
                                         int most, bool allow_tf32) {
  const bool floats = IsFloat(graph.input.dtype);
  const Handle handle(device);
  std::vector<EngineChoice> choices;
  for (cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    try {
      const Descriptor heuristics =
          Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
              .SetChildren(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {OperationGraph(handle, graph)})
              .Set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
              .Finalize();
      for (const Descriptor& config :
           heuristics.GetChildren(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                                  floats ? kMostFloatProposals : most)) {
        if (static_cast<int>(choices.size()) == most) break;
        if (floats && !IsPrecise(EngineOf(config), graph.input.dtype, allow_tf32)) continue;
        choices.push_back(ChoiceOf(config));
      }
    } catch (const Unsupported&) {
      continue;
    }
    if (!choices.empty()) break;
  }
  return choices;
}

Plan::Plan(const cuda::Device& device, const ConvGraph& graph, const EngineChoice& choice)
    : device_(device) {
  const Handle handle(device);
  plan_
      .SetChildren(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
                   {EngineConfig(OperationGraph(handle, graph), choice)})
      .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle.get())
      .Finalize();
}

Plan::Plan(const cuda::Device& device, const std::string& serialized) : device_(device) {
  const Handle handle(device);
  plan_
      .SetArray(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, serialized.data(),
                serialized.size())
      .Set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle.get())
      .Finalize();
}

std::string Plan::Serialize() const {
  return plan_.GetText(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION);
}

int64_t Plan::workspace_size() const {
  return plan_.Get<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64);
}

void Plan::Execute(const std::vector<void*>& pointers, void* workspace, CUstream stream) const {
  std::vector<int64_t> ids;
  std::vector<void*> real;
  for (size_t i = 0; i < pointers.size(); ++i) {
    if (pointers[i]) ids.push_back(UniqueId(i)), real.push_back(pointers[i]);
  }
  const Descriptor arguments =
      Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
          .SetIntegers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
          .SetArray(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, real.data(),
                    real.size())
          .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
          .Finalize();
  plan_.Execute(Handle(device_), arguments, stream);
}

}  // namespace ci8::cudnn
