"""The int8 peer: TensorRT 10 or later, on the same Q/DQ model."""

from collections.abc import Callable

import onnx
import tensorrt as trt
import torch

_MOST_OPTIMIZATION = 5


def tensorrt_engine(
    model: onnx.ModelProto, shape: tuple[int, ...]
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Built for one shape. It runs on PyTorch's current stream, so that a graph can capture it."""
    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString()):
        raise RuntimeError(f"TensorRT cannot read the model: {parser.get_error(0)}")
    network.get_input(0).shape = shape
    config = builder.create_builder_config()
    config.builder_optimization_level = _MOST_OPTIMIZATION
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("TensorRT built no engine")
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    context = engine.create_execution_context()
    source, result = model.graph.input[0].name, model.graph.output[0].name

    def forward(images: torch.Tensor, _keep_alive: object = (runtime, engine)) -> torch.Tensor:
        logits = torch.empty(tuple(context.get_tensor_shape(result)), device=images.device)
        context.set_tensor_address(source, images.data_ptr())
        context.set_tensor_address(result, logits.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT could not run its engine")
        return logits

    return forward
