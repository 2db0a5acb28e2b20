"""Builds the ONNX graph: dequantizes what an op reads, quantizes what it writes, tracks layouts.

TFLite has channels last, and ONNX's convolutions have them first, which is called planar here.
A tensor stays planar until some op needs it otherwise, so a CNN is transposed only at its ends.

Shapes are inferred as the nodes are added. The interpreter also works them out afresh, and the
converter leaves many a size open that follows from the inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..simplify import simplify
from .schema import OpenSize, Tensor

_OPSET = 18
_MOST_SIZES = 64  # a larger constant says nothing about shapes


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


def real_type(tensor: Tensor) -> str:
    return "float32" if tensor.scales.size else tensor.dtype


class Builder:
    def __init__(self, inputs: Sequence[Tensor], names: Sequence[str]) -> None:
        self.node_name = "input"
        self._graph = onnx.GraphProto(name="main", input=list(map(_describe, inputs, names)))
        # By tensor and by whether it is planar. The first entry is what was written.
        self._stored = {tensor: {False: name} for tensor, name in zip(inputs, names, strict=True)}
        self._dequantized: dict[tuple[Tensor, str], str] = {}
        self._weights: dict[tuple[Tensor, tuple[int, ...]], str] = {}
        self._types = {value.name: value.type for value in self._graph.input}
        self._small: dict[str, onnx.TensorProto] = {}

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name, array = f"constant::{len(self._graph.initializer)}", np.asarray(value, dtype)
        stored = numpy_helper.from_array(array, name)
        self._graph.initializer.append(stored)
        self._types[name] = helper.make_tensor_type_proto(stored.data_type, array.shape)
        if array.size <= _MOST_SIZES:
            self._small[name] = stored
        return name

    def emit_several(self, count: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        name = f"{self.node_name}::{len(self._graph.node)}"
        outputs = [name, *(f"{name}:{index}" for index in range(1, count))]
        node = helper.make_node(op, inputs, outputs, name, **attributes)
        self._graph.node.append(node)
        self._types |= onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op, _OPSET),
            node,
            {name: self._types[name] for name in inputs if name},
            {name: self._small[name] for name in inputs if name in self._small},
        )
        return outputs

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.emit_several(1, op, *inputs, **attributes)[0]

    def cast(self, value: str, dtype: str) -> str:
        is_same = self._types[value].tensor_type.elem_type == onnx_type(dtype)
        return value if is_same else self.emit("Cast", value, to=onnx_type(dtype))

    def is_planar(self, tensor: Tensor) -> bool:
        return next(iter(self._stored.get(tensor, [False])))

    def _scaled(self, op: str, value: str, tensor: Tensor, order: Sequence[int]) -> str:
        """Quantizes or dequantizes a value that holds the tensor's axes in `order`."""
        if tensor.dtype not in ("int8", "uint8", "int32"):
            raise ValueError(f"{tensor.name!r} is quantized to {tensor.dtype}, not to 8 bits")
        scale = self.constant(tensor.scales.squeeze(), np.float32)
        zero_point = self.constant(tensor.zero_points.squeeze(), tensor.dtype)
        if tensor.scales.size == 1:
            return self.emit(op, value, scale, zero_point)
        if tensor.shape[tensor.axis] != tensor.scales.size:
            raise ValueError(f"{tensor.name!r} has not one scale for each index of its axis")
        axis = list(order).index(tensor.axis + len(order) - tensor.rank)
        return self.emit(op, value, scale, zero_point, axis=axis)

    def _as_stored(self, tensor: Tensor, planar: bool) -> str:
        if tensor.data is not None:
            return self.constant(tensor.data, tensor.dtype)
        if tensor not in self._stored:
            raise ValueError(f"{tensor.name!r} has no data, and no earlier op computes it")
        forms, planar = self._stored[tensor], planar and tensor.rank > 2
        if planar not in forms:
            order = axis_order(tensor.rank, True)
            permutation = order if planar else np.argsort(order).tolist()
            forms[planar] = self.emit("Transpose", forms[not planar], perm=permutation)
        return forms[planar]

    def weights(self, tensor: Tensor, order: Sequence[int]) -> str:
        """A constant's real values, with its axes in `order`. Leading axes are added to suit."""
        tensor = tensor.integers or tensor
        if tensor.data is None:
            return self.emit("Transpose", self.read(tensor), perm=order)
        key = tensor, tuple(order)
        if key not in self._weights:
            array = tensor.data.reshape([1] * (len(order) - tensor.rank) + tensor.shape)
            value = self.constant(array.transpose(order), tensor.dtype)
            if tensor.scales.size:
                value = self._scaled("DequantizeLinear", value, tensor, order)
            self._weights[key] = value
        return self._weights[key]

    def read(self, tensor: Tensor, planar: bool = False, rank: int | None = None) -> str:
        """Its real values. With `rank`, they broadcast against a tensor of that rank."""
        if tensor.data is not None:
            return self.weights(tensor, axis_order(tensor.rank and (rank or tensor.rank), planar))
        stored = self._as_stored(tensor, planar)
        if not tensor.scales.size:
            return stored
        if (tensor, stored) not in self._dequantized:
            value = self._scaled(
                "DequantizeLinear", stored, tensor, axis_order(tensor.rank, planar)
            )
            self._dequantized[tensor, stored] = value
        return self._dequantized[tensor, stored]

    def read_sizes(self, tensor: Tensor) -> str:
        """As int64. Open sizes come straight from their tensors, so that TVM keeps their names."""
        if tensor.data is not None:
            return self.constant(tensor.data.ravel())
        if tensor.sizes is None or None in tensor.sizes:
            return self.cast(self.read(tensor), "int64")
        return self.emit("Concat", *map(self.size, tensor.sizes.ravel()), axis=0)

    def size(self, size: int | OpenSize) -> str:
        """As a vector of one element."""
        if not isinstance(size, OpenSize):
            return self.constant([size])
        planar = self.is_planar(size.tensor)
        axis = axis_order(size.tensor.rank, planar).index(size.axis)
        return self.emit("Shape", self.read(size.tensor, planar), start=axis, end=axis + 1)

    def _agree_on_shape(self, tensor: Tensor, value: str, planar: bool) -> None:
        """What was inferred stands, and the file fills in the rest."""
        inferred = self._types[value].tensor_type
        if not inferred.HasField("shape"):
            inferred.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in tensor.shape)
        rank = len(inferred.shape.dim)
        signature = tensor.signature.copy() if rank == tensor.rank else [-1] * rank
        for axis, dim in zip(axis_order(rank, planar), inferred.shape.dim, strict=True):
            if dim.HasField("dim_value"):
                signature[axis] = dim.dim_value
            elif dim.dim_param:
                signature[axis] = -1
            elif signature[axis] >= 0:
                dim.dim_value = signature[axis]
        tensor.resize(signature)

    def write(self, tensor: Tensor, value: str, planar: bool = False) -> None:
        self._agree_on_shape(tensor, value, planar)
        if tensor.scales.size:
            if tensor.dtype == "int32":
                raise ValueError(f"{tensor.name!r} is quantized to int32, not to 8 bits")
            value = self._scaled("QuantizeLinear", value, tensor, axis_order(tensor.rank, planar))
        elif self._types[value].tensor_type.elem_type != onnx_type(tensor.dtype):
            raise ValueError(
                f"{tensor.name!r} is {tensor.dtype} with no scale, unlike its operands"
            )
        self._stored[tensor] = {planar and tensor.rank > 2: value}

    def alias(self, tensor: Tensor, source: Tensor) -> None:
        """Gives it the same stored values, whatever the scales of the two."""
        tensor.resize(source.signature)
        tensor.data, tensor.integers, tensor.sizes = source.data, source.integers, source.sizes
        if source.data is None:
            self._as_stored(source, self.is_planar(source))
            self._stored[tensor] = self._stored[source]

    def finish(self, outputs: Sequence[Tensor], names: Sequence[str]) -> onnx.ModelProto:
        for tensor, name in zip(outputs, names, strict=True):
            value = self._as_stored(tensor, False)
            self._graph.node.append(helper.make_node("Identity", [value], [name]))
            unsized = [None] * tensor.rank  # they follow the inputs' sizes, which may be overridden
            described = helper.make_tensor_value_info(name, onnx_type(tensor.dtype), unsized)
            self._graph.output.append(described)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=8)
        simplify(model)
        return model
