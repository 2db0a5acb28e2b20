"""ResNet50 v1.5 as a float ONNX model, for the demo, the tests and the benchmark."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Gives a layer's weights and bias, from its name in `microsoft/resnet-50` and its weights' shape.
Parameters = Callable[[str, Sequence[int]], tuple[np.ndarray, np.ndarray]]

_BLOCKS = (3, 4, 6, 3)
_BATCH_NORM_EPSILON = 1e-5


def seeded_parameters() -> Parameters:
    random = np.random.default_rng(0)

    def parameters(name: str, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        # Weak last convolutions keep the sum over 16 blocks from growing.
        gain = 0.3 if name.endswith("layer.2") else 1.0
        deviation = gain * (2 / float(np.prod(shape[1:]))) ** 0.5
        weights = random.standard_normal(shape, np.float32) * deviation
        return weights, random.normal(0, 0.05, shape[0])

    return parameters


def checkpoint_parameters(checkpoint: Mapping[str, np.ndarray]) -> Parameters:
    """With each batch norm folded into its convolution."""

    def parameters(name: str, _shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        if f"{name}.weight" in checkpoint:
            return checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"]
        gain, shift, mean, variance = (
            checkpoint[f"{name}.normalization.{part}"].astype(np.float64)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        factor = gain / np.sqrt(variance + _BATCH_NORM_EPSILON)
        weights = checkpoint[f"{name}.convolution.weight"] * factor[:, None, None, None]
        return weights, shift - mean * factor

    return parameters


def build_resnet50(parameters: Parameters) -> onnx.ModelProto:
    """From "images", float32 [batch, 3, 224, 224], to "logits", float32 [batch, 1000]."""
    nodes: list[onnx.NodeProto] = []
    initializers: list[onnx.TensorProto] = []

    def node(op: str, name: str, inputs: list[str], **attributes: int | list[int]) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name, None, None, None, **attributes))
        return name

    def weights(name: str, *shape: int) -> list[str]:
        for part, values in zip(("weight", "bias"), parameters(name, shape), strict=True):
            initializers.append(
                numpy_helper.from_array(values.astype(np.float32), f"{name}.{part}")
            )
        return [f"{name}.weight", f"{name}.bias"]

    def conv(name: str, x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        inputs = [x, *weights(name, filters, channels, size, size)]
        return node("Conv", name, inputs, strides=[stride] * 2, pads=[size // 2] * 4)

    def relu(x: str) -> str:
        return node("Relu", f"{x}.relu", [x])

    x = relu(conv("resnet.embedder.embedder", "images", 3, 64, 7, 2))
    x = node("MaxPool", "resnet.pool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, blocks in enumerate(_BLOCKS):
        width = 64 << stage
        for block in range(blocks):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            skip = x if block else conv(f"{name}.shortcut", x, channels, 4 * width, 1, stride)
            x = relu(conv(f"{name}.layer.0", x, channels, width, 1))
            x = relu(conv(f"{name}.layer.1", x, width, width, 3, stride))
            x = conv(f"{name}.layer.2", x, width, 4 * width, 1)
            x = relu(node("Add", f"{name}.add", [x, skip]))
            channels = 4 * width
    x = node("Flatten", "features", [node("GlobalAveragePool", "resnet.mean", [x])])
    node("Gemm", "logits", [x, *weights("classifier.1", 1000, channels)], transB=1)

    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(nodes, "resnet50", [images], [logits], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
