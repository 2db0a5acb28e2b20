from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored, reshape
from ..ir.layers import BYTE_RANGES, Join, Pointwise
from ..ir.op_graph import NHWC, Constant, Node, Op
from ..ir.steps import Affine
from .base import layout_with_channels, require, require_rearrangeable


def _as_int8(builder: Builder, name: str, part: Stored) -> Stored:
    if part.tensor.dtype == "int8":
        return part
    steps = [Affine(bias=-128)]
    tensor = builder.add(name, Pointwise(), part.tensor, part.tensor.like("int8"), steps)
    return dataclasses.replace(part, tensor=tensor, zero_point=part.zero_point - 128)


def _join(builder: Builder, name: str, parts: list[Stored], dtype: str) -> Stored:
    """Along the channels. Bytes are joined as they are, and scaled afterwards if they differ."""
    types = {part.tensor.dtype for part in parts}
    if types == set(BYTE_RANGES):
        parts = [_as_int8(builder, name, part) for part in parts]
    elif len(types) > 1:
        parts = [builder.widened(name, part, dtype) for part in parts]
    first, counts = parts[0], [part.tensor.channels for part in parts]
    join = Join(tuple(part.tensor for part in parts[1:]))
    if len({(part.scale, part.zero_point) for part in parts}) == 1:
        return builder.move(name, join, first, (*first.tensor.hwc[:2], sum(counts)))
    zero_points = np.repeat([float(part.zero_point) for part in parts], counts)
    scales = np.repeat([part.scale for part in parts], counts)
    steps = [Affine(bias=-zero_points if zero_points.any() else 0), Affine(scales)]
    return builder.compute(name, join, first, first.tensor.like(dtype, sum(counts)), steps)


@dataclass
class Concat(Op):
    axis: int
    is_elementwise = True

    def fold(self, node: Node) -> Constant | None:
        parts = [value.constant for value in node.inputs if value.constant]
        arrays = [part.values if part.scale is None else part.real() for part in parts]
        return Constant(np.concatenate(arrays, self.axis))

    def check(self, node: Node) -> None:
        require(len(node.activations()) == len(node.inputs), "one of its parts is a constant")
        require(self.axis % node.output.rank, "it is along the batch axis", Cause.BATCH_AXIS)
        if layout_with_channels(self.axis, node.output) is None:
            require_rearrangeable(node.output)

    def lower(self, node: Node, builder: Builder) -> Stored:
        output, layout = node.output, layout_with_channels(self.axis, node.output)
        if len(node.inputs) == 1:
            return builder.read(node.inputs[0])
        if layout:
            parts = [builder.read(value, layout) for value in node.inputs]
            return _join(builder, node.name, parts, output.dtype)
        # This axis and those after it become the channels.
        cut, parts = self.axis % output.rank - 1, []
        for value in node.inputs:
            hwc = 1, math.prod(value.image_shape[:cut]), math.prod(value.image_shape[cut:])
            parts.append(reshape(builder, node.name, builder.read(value), hwc, NHWC))
        joined = _join(builder, node.name, parts, output.dtype)
        return reshape(builder, node.name, joined, output.hwc(), output.layout)
