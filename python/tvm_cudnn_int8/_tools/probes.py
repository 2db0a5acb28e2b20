"""Small networks that between them give every tactic a layer to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..quantize import quantize


class _Network:
    """A float ONNX graph with seeded weights, from "x" to its last node."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, op: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape: int, summed: float = 1) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) / np.float32(summed**0.5)

    def conv(
        self, x: str, channels: int, filters: int, size: int = 1, stride: int = 1, group: int = 1
    ) -> str:
        depth = channels // group
        weights = self.weights(filters, depth, size, size, summed=depth * size * size)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
        return self.node("Conv", x, weights, self.weights(filters, summed=16), **window)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self.node("MatMul", x, self.weights(inputs, outputs, summed=inputs))

    def relu(self, x: str) -> str:
        return self.node("Relu", x)


def _residual(net: _Network) -> None:
    x = net.relu(net.conv("x", 3, 64, 7, 2))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.conv(net.relu(net.conv(x, 64, 64, 3)), 64, 256)
    x = net.relu(net.node("Add", y, net.conv(x, 64, 256)))
    net.conv(net.relu(net.conv(x, 256, 64)), 64, 136, 3, 2)


def _image(net: _Network) -> None:
    x = net.relu(net.conv("x", 3, 32, 9))
    x = net.relu(net.conv(x, 32, 32, 7, group=32))
    net.conv(net.relu(net.conv(x, 32, 32, 3, group=32)), 32, 3, 3)


def _floats(net: _Network) -> None:
    x = net.conv(net.conv("x", 8, 32, 3), 32, 32, 7, group=32)
    x = net.node("Transpose", net.node("DepthToSpace", x, blocksize=2), perm=[0, 2, 1, 3])
    x = net.node("MaxPool", x, kernel_shape=[2, 2])
    net.node("Softmax", net.node("ReduceMax", x, axes=[3], keepdims=0), axis=1)


def _transformer(net: _Network) -> None:
    def norm(x: str) -> str:
        return net.node("LayerNormalization", x, net.weights(64), net.weights(64))

    def turned(x: str) -> str:
        return net.node("Transpose", x, perm=[0, 2, 1])

    stream = net.dense("x", 32, 64)
    x = norm(stream)
    queries, keys, values = (net.dense(x, 64, 64) for _ in range(3))
    scores = net.node("Mul", net.node("MatMul", queries, turned(keys)), np.float32(1 / 8)[...])
    attended = net.node("MatMul", net.node("Softmax", scores, axis=-1), values)
    stream = net.node("Add", stream, net.dense(attended, 64, 64))
    stream = net.node("Add", stream, net.dense(stream, 64, 64))
    x = norm(stream)
    net.node("MatMul", net.dense(x, 64, 32), turned(net.dense(x, 64, 32)))


@dataclass(frozen=True)
class Probe:
    build: Callable[[_Network], None]
    shape: tuple[int, ...]
    quantized: bool
    tactics: tuple[str, ...]
    # The largest error allowed, as a share of the largest output. Integer layers get none.
    tolerance: float = 0

    def make(self) -> tuple[onnx.ModelProto, np.ndarray]:
        """The model and an input."""
        net = _Network()
        self.build(net)
        graph = helper.make_graph(
            net.nodes,
            "probe",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info(net.nodes[-1].name, onnx.TensorProto.FLOAT, None)],
            net.constants,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        model, x = onnx.shape_inference.infer_shapes(model), net.weights(*self.shape)
        return quantize(model, [{"x": x}]) if self.quantized else model, x


PROBES = (
    Probe(
        _residual,
        (6, 3, 201, 187),
        True,
        (
            "wgmma",
            "persistent",
            "mma",
            "dp4a",
            "direct",
            "stem",
            "chain",
            "pool",
            "pointwise",
        ),
    ),
    Probe(_residual, (2, 3, 61, 47), True, ("split_k",)),
    Probe(_residual, (2, 3, 61, 47), True, ("cudnn",), 0.03),  # it rounds in its own way
    Probe(
        _image, (2, 3, 45, 39), True, ("few_inputs", "few_outputs", "depthwise", "depthwise_mma")
    ),
    Probe(
        _floats,
        (2, 8, 21, 19),
        False,
        ("fma", "depthwise_staged", "rearrange", "reduce", "softmax"),
        1e-4,
    ),
    Probe(
        _transformer,
        (2, 50, 32),
        True,
        ("attention", "attention_mma", "product", "product_mma", "normalize", "dual"),
        0.03,
    ),
)
