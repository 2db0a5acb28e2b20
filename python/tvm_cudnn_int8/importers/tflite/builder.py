"""Builds the ONNX graph: dequantizes what an op reads, quantizes what it writes, tracks layouts.

TFLite has channels last, and ONNX's convolutions have them first, which is called planar here.
A tensor stays planar until some op needs it otherwise, so a CNN is transposed only at its ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .schema import Tensor

_OPSET = 18


def axis_order(rank: int, planar: bool) -> list[int]:
    """TFLite's axes, in the order in which they are held."""
    return [0, rank - 1, *range(1, rank - 1)] if planar and rank > 2 else list(range(rank))


def onnx_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _describe(tensor: Tensor, name: str) -> onnx.ValueInfoProto:
    shape = [
        size if size >= 0 else f"{name}_{axis}" if axis else "batch"
        for axis, size in enumerate(tensor.signature)
    ]
    return helper.make_tensor_value_info(name, onnx_type(tensor.dtype), shape)


class Builder:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.node_name = "input"
        self._graph = onnx.GraphProto(name="main", input=[_describe(t, t.name) for t in inputs])
        # By tensor and by whether it is planar. The first entry is what was written.
        self._stored = {tensor: {False: tensor.name} for tensor in inputs}
        self._dequantized: dict[str, str] = {}

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"constant::{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.node_name}::{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def is_planar(self, tensor: Tensor) -> bool:
        return next(iter(self._stored.get(tensor, [False])))

    def _scale_and_zero_point(self, tensor: Tensor) -> tuple[str, str]:
        if tensor.dtype not in ("int8", "uint8", "int32"):
            raise ValueError(f"{tensor.name!r} is quantized to {tensor.dtype}, not to 8 bits")
        zero_points = np.resize(tensor.zero_points, tensor.scales.shape)
        return (
            self.constant(tensor.scales.squeeze(), np.float32),
            self.constant(zero_points.squeeze(), tensor.dtype),
        )

    def _as_stored(self, tensor: Tensor, planar: bool) -> str:
        if tensor not in self._stored:
            raise ValueError(f"{tensor.name!r} is a variable, or is sparse or {tensor.dtype}")
        forms, planar = self._stored[tensor], planar and tensor.rank > 2
        if planar not in forms:
            order = axis_order(tensor.rank, True)
            permutation = order if planar else np.argsort(order).tolist()
            forms[planar] = self.emit("Transpose", forms[not planar], perm=permutation)
        return forms[planar]

    def weights(self, tensor: Tensor, order: Sequence[int]) -> str:
        """A constant's real values, with its axes in `order`. Leading axes are added to suit."""
        if tensor.data is None:
            return self.emit("Transpose", self.read(tensor), perm=order)
        added = len(order) - tensor.rank
        array = tensor.data.reshape([1] * added + tensor.shape).transpose(order)
        stored = self.constant(array, tensor.dtype)
        if not tensor.scales.size:
            return stored
        axis = list(order).index(tensor.axis + added) if tensor.scales.size > 1 else 0
        return self.emit("DequantizeLinear", stored, *self._scale_and_zero_point(tensor), axis=axis)

    def read(self, tensor: Tensor, planar: bool = False, rank: int | None = None) -> str:
        """Its real values. With `rank`, they broadcast against a tensor of that rank."""
        if tensor.data is not None:
            return self.weights(tensor, axis_order(tensor.rank and (rank or tensor.rank), planar))
        stored = self._as_stored(tensor, planar)
        if not tensor.scales.size:
            return stored
        if stored not in self._dequantized:
            quantization = self._scale_and_zero_point(tensor)
            self._dequantized[stored] = self.emit("DequantizeLinear", stored, *quantization)
        return self._dequantized[stored]

    def write(self, tensor: Tensor, value: str, planar: bool = False) -> None:
        if tensor.scales.size:
            value = self.emit("QuantizeLinear", value, *self._scale_and_zero_point(tensor))
        self._stored[tensor] = {planar and tensor.rank > 2: value}

    def finish(self, outputs: Sequence[Tensor]) -> onnx.ModelProto:
        for tensor in outputs:
            is_constant = tensor.data is not None
            value = self.read(tensor) if is_constant else self._as_stored(tensor, False)
            if value != tensor.name:
                self._graph.node.append(helper.make_node("Identity", [value], [tensor.name]))
            unsized = [None] * tensor.rank  # they follow the inputs' sizes, which may be overridden
            described = helper.make_tensor_value_info(tensor.name, onnx_type(tensor.dtype), unsized)
            self._graph.output.append(described)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=8)
