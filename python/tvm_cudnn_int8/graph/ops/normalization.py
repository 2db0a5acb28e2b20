"""Layer, RMS, instance and group norms. They differ only in the axes that share a mean."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import CHANNEL_ALIGNMENT, Move, Normalize, Part
from ..ir.op_graph import NHWC, Constant, Decline, Node, Op, Value, are_fixed
from ..ir.open_places import OpenPlaces
from ..ir.places import Places, compact
from .arithmetic import Add, Multiply
from .base import require, require_float, require_rearrangeable
from .formula import Formula
from .reduction import batch_axis_beside
from .shape import Reshape


def _grouping(move: Move, order: list[int], count: int) -> tuple[int, bool] | None:
    """The groups, and whether they span the pixels, if one layer can work where the elements lie.

    With its axes in that order, each `count` elements of the move share a mean.
    """
    tensor, places = move.parts[0]
    if len(move.parts) > 1 or move.has_fill() or tensor.storage == "constant":
        return None
    if places.size != tensor.pixels * tensor.channels:
        return None
    sets = places.transpose(order).reshape((places.size // count, count))
    if isinstance(sets, OpenPlaces):
        return sets.grouping(tensor)
    over_pixels = compact(sets.pixel).shape[1] > 1
    width, rest = divmod(count, tensor.pixels if over_pixels else 1)
    if rest or tensor.channels % width or compact(sets.channel // width).shape[1] > 1:
        return None
    is_read = np.zeros((tensor.pixels, tensor.channels), bool)
    is_read[sets.pixel, sets.channel] = True
    return (tensor.channels // width, over_pixels) if is_read.all() else None


def _in_slice(builder: Builder, name: str, move: Move) -> Move:
    """The same elements, in a slice of their tensor if they fill one, as a query does of qkv."""
    tensor, places = move.parts[0]
    if len(move.parts) > 1 or move.has_fill() or tensor.is_open or tensor.storage != "arena":
        return move
    if isinstance(places, OpenPlaces):
        return move
    first, end = int(places.channel.min()), int(places.channel.max()) + 1
    is_aligned = first % CHANNEL_ALIGNMENT == end % CHANNEL_ALIGNMENT == 0
    if not is_aligned or end - first == tensor.channels:
        return move
    picked = Move((Part(tensor, Places.of(tensor).take(np.arange(first, end), 1)),))
    part = builder.add(name, picked, tensor, tensor.like(channels=end - first))
    return Move((Part(part, dataclasses.replace(places, channel=places.channel - first)),))


def _as_rows(builder: Builder, name: str, move: Move, order: list[int], count: int) -> Move:
    """The same elements, in a tensor whose pixels each hold the `count` that share a mean."""
    nested, back = [move.shape[axis] for axis in order], np.argsort(order).tolist()
    rows = move.map(lambda places: places.transpose(order).reshape((places.size // count, count)))
    return builder.copied(name, rows, (0, 1)).map(lambda at: at.reshape(nested).transpose(back))


@dataclass
class Standardize(Op):
    """d / sqrt(mean(d^2) + epsilon), where d is the input, less its mean if centered."""

    axes: tuple[int, ...]  # not negative
    centered: bool
    epsilon: float

    def lower(self, node: Node, builder: Builder) -> Stored:
        value = node.inputs[0]
        data, lazy = builder.elements(value)
        nesting = value.order(data.layout)
        order = sorted(nesting, key=lambda axis: axis in self.axes)
        count = math.prod(value.one_image[axis] for axis in self.axes)
        # A reshape into groups needs no copy. But if only pixels move, the copy comes first, since
        # after the norm it would part that from its steps.
        own = builder.copied(node.name, lazy, nesting)
        only_pixels_move = data.tensor.channels == lazy.parts[0].tensor.channels
        unmoved = _in_slice(builder, node.name, lazy)
        for move in (own, unmoved) if only_pixels_move else (unmoved, own):
            if grouping := _grouping(move, order, count):
                break
        else:
            move, grouping = _as_rows(builder, node.name, lazy, order, count), (1, False)
        source, places = move.parts[0]
        op = Normalize(*grouping, self.centered, self.epsilon, data.scale, data.zero_point)
        return builder.placed(
            builder.add(node.name, op, source, source.like("float32")), places, node
        )


@dataclass
class Norm(Op):
    """Takes data, and any gain and bias, which vary along `gain_axes`.

    With `groups`, the gain's one axis is cut into that many runs, and each run shares a mean too.
    """

    axes: tuple[int, ...]  # not negative
    gain_axes: tuple[int, ...]
    epsilon: float
    centered: bool = True
    groups: int = 0
    is_elementwise = True

    def natural_layout(self, node: Node) -> str | None:
        return NHWC if self.gain_axes == (node.output.rank - 1,) else None

    def batch_axis(self, node: Node) -> int:
        return batch_axis_beside((*self.axes, *self.gain_axes), node.inputs[0])

    def reads(self, node: Node) -> list[Value]:
        return node.inputs[:1]

    def _constants(self, node: Node) -> list[np.ndarray]:
        """Shaped to broadcast against the data."""
        sizes = enumerate(node.inputs[0].one_image)
        shape = [size if axis in self.gain_axes else 1 for axis, size in sizes]
        arrays = [value.constant.real() for value in node.inputs[1:] if value.constant]
        is_known = len(arrays) == len(node.inputs) - 1
        require(is_known, "its gain or bias is not a constant", Cause.NOT_CONSTANT)
        wanted = tuple(shape[axis] for axis in self.gain_axes)
        require(all(x.shape == wanted for x in arrays), "its gain does not have its axes' sizes")
        return [array.transpose(np.argsort(self.gain_axes)).reshape(shape) for array in arrays]

    def fold(self, node: Node) -> Constant | None:
        constant, axes = node.inputs[0].constant, self.axes
        if not constant or self.groups or not are_fixed(node.output, axes + self.gain_axes):
            return None
        x = constant.real()
        with np.errstate(all="ignore"), contextlib.suppress(Decline):
            x = x - x.mean(axes, keepdims=True) * self.centered
            x = x / np.sqrt((x * x).mean(axes, keepdims=True) + self.epsilon)
            for apply, operand in zip((np.multiply, np.add), self._constants(node), strict=False):
                x = apply(x, operand)
            return Constant(x.astype(node.output.dtype))
        return None

    def check(self, node: Node) -> None:
        require_float(node.inputs[0])
        require_rearrangeable(node.output)
        require(0 <= self.epsilon < 1e38, "its epsilon is out of range")
        if self.groups:
            channels = node.output.one_image[self.gain_axes[0]]
            is_even = channels % self.groups == 0 and self.gain_axes[0] not in self.axes
            require(is_even, "its groups do not divide its channels")
        self._constants(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        formula, shape, axes = Formula(node, builder), node.output.one_image, self.axes
        x = formula.given(node.inputs[0])
        if self.groups:
            cut = self.gain_axes[0]
            split = *shape[:cut], self.groups, shape[cut] // self.groups, *shape[cut + 1 :]
            x = formula.apply(Reshape(), x, shape=split)
            axes = cut + 1, *(axis + (axis > cut) for axis in axes)
        x = formula.apply(Standardize(axes, self.centered, self.epsilon), x)
        x = formula.apply(Reshape(), x, shape=shape, layout=node.output.layout)
        for op, constant in zip((Multiply(), Add()), self._constants(node), strict=False):
            x = formula.apply(op, x, constant)
        return formula.result(x)
