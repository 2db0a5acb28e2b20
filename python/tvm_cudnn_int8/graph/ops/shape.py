"""Ops that give an array other axes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.op_graph import (
    NCHW,
    NHWC,
    Constant,
    Decline,
    Node,
    Op,
    axis_order,
    for_each_image,
    trial_shape,
)
from ..ir.places import Places
from ..ir.symbolic.arrays import broadcast_to
from .base import channel_axis, layout_with_channels, require_rearrangeable


class Rearranging(Op):
    """Each element of the output is one of the first input's. It only changes an index map."""

    keeps_quantization = True

    def is_linear(self, node: Node) -> bool:
        return True

    def rearranged(self, node: Node, places: Places) -> Places:
        """From those of the input to those of the output, for one image."""
        raise NotImplementedError

    def lower(self, node: Node, builder: Builder) -> Stored:
        data, move = builder.elements(node.inputs[0])
        return builder.moved(node, data, move, lambda places: self.rearranged(node, places))


class Reshape(Rearranging):
    """To the output's shape: also a flatten, a squeeze and their like."""

    def fold(self, node: Node) -> Constant | None:
        constant, shape = node.inputs[0].constant, trial_shape(node.output.shape)
        if constant is None or shape is None or math.prod(shape) != constant.values.size:
            return None
        return constant.rearranged(lambda array: array.reshape(shape))

    def natural_layout(self, node: Node) -> str | None:
        data, sizes = node.inputs[0], (node.inputs[0].shape, node.output.shape)
        old, new = (shape[-1] if shape else "" for shape in sizes)
        if not isinstance(old, int) or not isinstance(new, int) or min(old, new) <= 1:
            return None
        is_last = data.layout == NHWC or (data.rank == 2 and old == new)
        return NHWC if is_last and max(old, new) % min(old, new) == 0 else None

    def _batch(self, node: Node) -> tuple[int, int]:
        """The axis and the run. As many elements of one image stay side by side as before."""
        data, shape = node.inputs[0], node.output.shape or ()
        run = data.batch_run * math.prod(data.one_image[data.batch_axis + 1 :])
        for axis, size in reversed(list(enumerate(shape))):
            if (each := for_each_image(size, data.batch)) and each % run == 0:
                return axis, run
            if isinstance(size, str) or not size or run % size:
                break
            run //= size
        raise Decline("it changes the batch axis", Cause.BATCH_AXIS)

    def batch_axis(self, node: Node) -> int:
        return self._batch(node)[0]

    def batch_run(self, node: Node) -> int:
        return self._batch(node)[1]

    def check(self, node: Node) -> None:
        require_rearrangeable(node.output)

    def rearranged(self, node: Node, places: Places) -> Places:
        return places.reshape(node.output.one_image)


@dataclass
class Transpose(Rearranging):
    """Between NCHW and NHWC it costs nothing: the arena's layout is the same for both."""

    axes: tuple[int, ...]  # not negative

    def layouts(self, node: Node) -> tuple[str, str] | None:
        rank = len(self.axes)
        free = [
            (source, result)
            for source in (NCHW, NHWC)
            for result in (NCHW, NHWC)
            if axis_order(rank, source) == tuple(self.axes[a] for a in axis_order(rank, result))
        ]
        return free[0] if len(free) == 1 else None

    def natural_layout(self, node: Node) -> str | None:
        data = node.inputs[0]
        if data.rank <= 2:
            return None
        return layout_with_channels(self.axes.index(channel_axis(data)), node.output) or data.layout

    def fold(self, node: Node) -> Constant | None:
        assert node.inputs[0].constant
        return node.inputs[0].constant.transpose(list(self.axes))

    def batch_axis(self, node: Node) -> int:
        return self.axes.index(node.inputs[0].batch_axis)

    def check(self, node: Node) -> None:
        if not self.layouts(node):
            require_rearrangeable(node.output)

    def rearranged(self, node: Node, places: Places) -> Places:
        return places.transpose(self.axes)


class Broadcast(Rearranging):
    """To the output's shape."""

    is_elementwise = True

    def fold(self, node: Node) -> Constant | None:
        constant, shape = node.inputs[0].constant, trial_shape(node.output.shape)
        if constant is None or shape is None:
            return None
        return constant.rearranged(lambda array: broadcast_to(array, shape))

    def rearranged(self, node: Node, places: Places) -> Places:
        return places.broadcast_to(node.output.one_image)
