"""Small networks that between them give every tactic a layer to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_BYTES_DEVIATION = 73  # of numbers drawn evenly from -127 to 127


class _Network:
    """An ONNX graph with seeded weights, from "x" to its last node. Its values stay near 1."""

    def __init__(self, quantized: bool) -> None:
        self.quantized = quantized
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def _constant(self, values: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def floats(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def weights(self, *shape: int, summed: int) -> Any:
        integers = self.random.integers(-127, 128, shape, np.int8)
        scale = np.float32(1 / (_BYTES_DEVIATION * summed**0.5))
        if self.quantized:
            return self.node("DequantizeLinear", integers, scale, np.int8(0))
        return integers * scale

    def as_bytes(self, x: str, zero_point: int = 0) -> str:
        levels = np.float32(0.03), np.int8(zero_point)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *levels), *levels)

    def as_halves(self, x: str) -> str:
        return self.node("Cast", self.node("Cast", x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)

    def relu(self, x: str) -> str:
        return self.as_bytes(self.node("Relu", x), -128)

    def conv(
        self, x: str, channels: int, filters: int, size: int = 1, stride: int = 1, group: int = 1
    ) -> str:
        depth = channels // group
        weights = self.weights(filters, depth, size, size, summed=depth * size * size)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4, "group": group}
        return self.node("Conv", x, weights, self.floats(filters) / 4, **window)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self.node("MatMul", x, self.weights(inputs, outputs, summed=inputs))


def _residual(net: _Network) -> None:
    x = net.relu(net.conv(net.as_bytes("x", 3), 3, 64, 7, 2))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.as_bytes(x, -128)
    y = net.conv(net.relu(net.conv(x, 64, 64, 3)), 64, 256)
    x = net.relu(net.node("Add", y, net.as_bytes(net.conv(x, 64, 256))))
    net.conv(net.relu(net.conv(x, 256, 64)), 64, 136, 3, 2)


def _image(net: _Network) -> None:
    x = net.relu(net.conv(net.as_bytes("x"), 3, 32, 9))
    x = net.relu(net.conv(x, 32, 32, 7, group=32))
    net.conv(net.relu(net.conv(x, 32, 32, 3, group=32)), 32, 3, 3)


def _mobile(net: _Network) -> None:
    x = net.relu(net.conv(net.as_bytes("x"), 3, 24, 3, 2))
    x = net.relu(net.conv(net.relu(net.conv(x, 24, 144)), 144, 144, 3, 2, group=144))
    squeezed = net.relu(net.conv(net.as_bytes(net.node("GlobalAveragePool", x)), 144, 6))
    gate = net.as_bytes(net.node("HardSigmoid", net.conv(squeezed, 6, 144)))
    net.conv(net.as_bytes(net.node("Mul", x, gate)), 144, 40)


def _ranking(net: _Network) -> None:
    scores = net.node("Flatten", net.conv(net.as_bytes("x"), 3, 4, 3, 2))
    net.node("TopK", scores, np.array([100]))
    net.nodes[-1].output.append("places")


def _floats(net: _Network) -> None:
    x = net.conv(net.conv("x", 4, 32, 3), 32, 32, 7, group=32)
    x = net.node("Transpose", net.node("DepthToSpace", x, blocksize=2), perm=[0, 2, 1, 3])
    x = net.node("Resize", x, "", np.array([1, 1, 2, 2], np.float32), mode="linear")
    net.node("Softmax", net.node("ReduceMax", x, axes=[3], keepdims=0), axis=1)


def _transformer(net: _Network) -> None:
    def norm(x: str) -> str:
        return net.as_bytes(net.node("LayerNormalization", x, net.floats(64), net.floats(64)))

    def projected(x: str) -> str:
        return net.as_bytes(net.dense(x, 64, 64))

    def pairs(x: str) -> str:
        turned = net.node("Transpose", projected(x), perm=[0, 2, 1])
        return net.node("Mul", net.node("MatMul", projected(x), turned), np.float32(1 / 8))

    stream = net.as_halves(net.dense(net.as_bytes("x"), 32, 64))
    x = norm(stream)
    x = net.node("MatMul", net.node("Softmax", pairs(x), axis=-1), projected(x))
    stream = net.as_halves(net.node("Add", stream, net.dense(net.as_bytes(x), 64, 64)))
    stream = net.as_halves(net.node("Add", stream, net.dense(net.as_bytes(stream), 64, 64)))
    pairs(norm(stream))


@dataclass(frozen=True)
class Probe:
    build: Callable[[_Network], None]
    shape: tuple[int, ...]
    tactics: tuple[str, ...]
    # The largest error allowed, as a share of the largest output. Integer layers get none.
    tolerance: float = 0
    quantized: bool = True

    def make(self) -> tuple[onnx.ModelProto, np.ndarray]:
        """The model and an input."""
        net = _Network(self.quantized)
        self.build(net)
        graph = helper.make_graph(
            net.nodes,
            "probe",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info(net.nodes[-1].name, TensorProto.FLOAT, None)],
            net.constants,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return onnx.shape_inference.infer_shapes(model), net.floats(*self.shape)


_LARGE, _SMALL = (6, 3, 201, 187), (2, 3, 61, 47)
PROBES = (
    Probe(
        _residual,
        _LARGE,
        ("wgmma", "persistent", "stationary", "mma", "dp4a", "direct", "stem", "chain"),
    ),
    Probe(_residual, _SMALL, ("split_k", "pool", "pointwise", "stack", "shortcut")),
    Probe(_residual, _SMALL, ("cudnn",), 0.03),  # it rounds in its own way
    Probe(_image, _SMALL, ("few_inputs", "few_outputs", "depthwise", "depthwise_mma")),
    Probe(_mobile, _SMALL, ("expand", "excite")),
    Probe(_ranking, _SMALL, ("select",)),
    Probe(
        _floats,
        (2, 4, 21, 19),
        ("fma", "fma_staged", "depthwise_staged", "rearrange", "upsample", "reduce", "softmax"),
        1e-4,
        quantized=False,
    ),
    Probe(
        _transformer,
        (2, 50, 32),
        ("attention", "attention_mma", "product", "product_mma", "normalize", "dual"),
        0.03,
    ),
)
