"""Ops that list indices, and the one that picks by such a list.

A list whose length depends on the data has room for the most that it can be, and ends with its
count. importers/counted builds on that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import layers
from ..ir.op_graph import NHWC, Node, Op, Value
from ..ir.places import Places
from ..ir.symbolic.expr import smallest
from ..ir.tensors import Tensor
from ..ir.views import View
from .base import Opaque, origin, require, require_float, require_rearrangeable, require_size
from .product import place_result
from .reduction import batch_axis_beside

_MOST_SORTING = 2**31  # a block reads its line a few times for every thousand results


def _view(builder: Builder, node: Node, value: Value, axes: Sequence[Sequence[int]]) -> View:
    data = builder.read(value)
    if data.tensor.dtype == "int32":
        data = builder.widened(node.name, data, "int32")
    return builder.view(value, axes, data=data)


def _listed(node: Node, builder: Builder, op: layers.LayerOp, axis: int) -> Stored:
    """The layer gives one pixel for each line along that axis."""
    assert isinstance(op, layers.ViewOp)
    shape = node.output.one_image
    others = [at for at in range(len(shape)) if at != axis]
    result = Tensor("int32", 1, math.prod(shape[at] for at in others), shape[axis])
    builder.add(node.name, op, op.views[0].tensor, result)
    return place_result(builder, node, result, Places.of(result), [*others, axis])


def _require_narrow(value: Value) -> None:
    """A region holds int64 in 32 bits, which would change the caller's own ids or hashes."""
    maker = origin(value).producer
    is_ours = maker and not isinstance(maker.op, Opaque)
    require(value.dtype != "int64" or is_ours, "it works on int64", Cause.DTYPE)


@dataclass
class TopK(Op):
    """Gives the indices, best first, and of equals the first."""

    axis: int  # not negative
    largest: bool
    is_anchor = True

    def natural_layout(self, node: Node) -> str | None:
        return NHWC if self.axis == node.output.rank - 1 else None

    def batch_axis(self, node: Node) -> int:
        return batch_axis_beside([self.axis], node.inputs[0])

    def check(self, node: Node) -> None:
        data, output = node.inputs[0], node.output
        require(data.dtype not in ("bool", "int64"), f"it works on {data.dtype}", Cause.DTYPE)
        require(output.dtype in ("int32", "int64"), f"its indices are {output.dtype}", Cause.DTYPE)
        require_rearrangeable(data)
        length, wanted = data.one_image[self.axis], output.one_image[self.axis]
        require_size(1, math.prod(data.one_image) // length, length)
        is_short = smallest(length) * smallest(wanted) <= _MOST_SORTING
        require(is_short, "it sorts too many elements", Cause.LIMIT)

    def lower(self, node: Node, builder: Builder) -> Stored:
        others = [axis for axis in range(node.output.rank) if axis != self.axis]
        view = _view(builder, node, node.inputs[0], [others, [self.axis]])
        return _listed(node, builder, layers.TopK((view,), self.largest), self.axis)


class _ByImage(Op):
    """The first axis of each operand is the batch, and the last of the result its channels."""

    insists_on_batch_first = True

    def natural_layout(self, node: Node) -> str | None:
        return NHWC

    def reads(self, node: Node) -> list[Value]:
        return node.inputs

    def check(self, node: Node) -> None:
        for value in node.inputs:
            require_rearrangeable(value)


class Find(_ByImage):
    """From flags [images, length] to [images, length + 1]."""

    is_anchor = True

    def lower(self, node: Node, builder: Builder) -> Stored:
        view = _view(builder, node, node.inputs[0], [[0], [1]])
        return _listed(node, builder, layers.Find((view,)), 1)


@dataclass
class Suppress(_ByImage):
    """Takes scores [images, classes, boxes], boxes [images, boxes, 4] and perhaps the number of
    real ones [images, 1]. Gives [images, classes, room + 1].
    """

    centered: bool
    most_overlap: float
    least_score: float | None
    is_anchor = True

    def check(self, node: Node) -> None:
        super().check(node)
        for value in node.inputs[:2]:
            require_float(value)

    def lower(self, node: Node, builder: Builder) -> Stored:
        views = [_view(builder, node, value, [[0, 1], [2]]) for value in node.inputs[:2]]
        for count in node.inputs[2:]:
            data = builder.widened(node.name, builder.read(count), "int32")
            views.append(builder.view(count, [[0, 1]], data=data))
        op = layers.Suppress(tuple(views), self.centered, self.most_overlap, self.least_score)
        return _listed(node, builder, op, 2)


class PickRows(_ByImage):
    """From data [images, rows, width] and indices [images, count] to [images, count, width]."""

    def check(self, node: Node) -> None:
        super().check(node)
        _require_narrow(node.inputs[0])
        require_size(1, *node.output.image_shape)

    def lower(self, node: Node, builder: Builder) -> Stored:
        table, indices = node.inputs
        data, picks = builder.read(table), builder.read(indices)
        if picks.zero_point:
            picks = builder.widened(node.name, picks, "int32")
        views = builder.view(indices, [[0, 1]], data=picks), builder.view(table, [[0, 1], [2]])
        count, width = node.output.image_shape
        result = Tensor(views[1].tensor.dtype, 1, count, width)
        builder.add(node.name, layers.Embedding(views), views[0].tensor, result)
        placed = builder.placed(result, None, node)
        return data.held_in(placed.tensor).read_as(placed.layout)
