from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored, reshape
from ..ir.op_graph import NCHW, NHWC, Constant, Node, Op, axis_order
from .base import require, require_rearrangeable
from .rearrange import permute


class Reshape(Op):
    """To the output's shape: also a flatten, a squeeze and their like."""

    keeps_quantization = True

    def fold(self, node: Node) -> Constant | None:
        constant, shape = node.inputs[0].constant, node.output.shape
        if constant is None or shape is None or any(isinstance(size, str) for size in shape):
            return None
        sizes = [int(size) for size in shape]
        scale = constant.scale
        if scale is not None:
            scale = np.broadcast_to(scale, constant.values.shape).reshape(sizes)
        return Constant(constant.values.reshape(sizes), scale)

    def lower(self, node: Node, builder: Builder) -> Stored:
        data, layout = builder.read(node.inputs[0]), node.output.layout
        return reshape(builder, node.name, data, node.output.hwc(), layout)


@dataclass
class Transpose(Op):
    """Between NCHW and NHWC it costs nothing: the arena's layout is the same for both."""

    axes: tuple[int, ...]  # not negative
    keeps_quantization = True

    def _source_order(self, layout: str) -> tuple[int, ...]:
        """The order of the input's axes in a result with this layout."""
        return tuple(self.axes[axis] for axis in axis_order(len(self.axes), layout))

    def _free_changes(self) -> list[tuple[str, str]]:
        return [
            (source, result)
            for source in (NCHW, NHWC)
            for result in (NCHW, NHWC)
            if axis_order(len(self.axes), source) == self._source_order(result)
        ]

    def layouts(self, node: Node) -> tuple[str, str] | None:
        changes = self._free_changes() if len(self.axes) > 1 else []
        return changes[0] if len(changes) == 1 else None

    def fold(self, node: Node) -> Constant | None:
        assert node.inputs[0].constant
        return node.inputs[0].constant.transpose(list(self.axes))

    def check(self, node: Node) -> None:
        require(self.axes[0] == 0, "it moves the batch axis", Cause.BATCH_AXIS)
        if not self._free_changes():
            require_rearrangeable(node.output)

    def lower(self, node: Node, builder: Builder) -> Stored:
        value, changes = node.inputs[0], dict(self._free_changes())
        data = builder.read(value)
        if changes and data.layout not in changes:
            data = builder.read(value, next(iter(changes)))
        layout = changes.get(data.layout, node.output.layout)
        orders = axis_order(value.rank, data.layout), self._source_order(layout)
        return permute(builder, node.name, data, value, *orders).read_as(layout)
