from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import AveragePool, Axis, MaxPool, Window
from ..ir.op_graph import Node, Op, axis_order
from ..ir.places import Places
from ..ir.steps import Affine
from ..ir.symbolic.expr import is_fixed, least
from .arithmetic import Multiply
from .base import (
    MAX_WINDOW,
    plain_layout,
    require,
    require_float,
    require_layout,
    require_rearrangeable,
    require_window,
)
from .formula import Formula
from .reduction import Mean, Sum


@dataclass
class _Pool2d(Op):
    """The output's shape says whether a ragged last window counts. In one dimension, y is idle."""

    window: Window
    layout: str

    def plain_layout(self) -> str:
        return plain_layout(self.layout)

    def layouts(self, node: Node) -> tuple[str, str]:
        return self.plain_layout(), self.plain_layout()

    def for_stack(self, node: Node, count: int) -> tuple[Op]:
        return (self,)

    def check(self, node: Node) -> None:
        require_window(self.window, self.layout)
        sizes, counts = (v.hwc(self.plain_layout()) for v in (node.inputs[0], node.output))
        for axis, size, count in zip((self.window.y, self.window.x), sizes, counts, strict=False):
            require(axis.dilation == 1, "it is dilated")
            last_start = (count - 1) * axis.stride - axis.pad_before
            # For an open size, the runtime checks it.
            is_beyond = least(last_start - size) >= 0
            require(axis.pad_before < axis.size and not is_beyond, "a window holds only padding")


class MaxPool2d(_Pool2d):
    keeps_quantization = True

    def check(self, node: Node) -> None:
        require(node.output.dtype != "int32", "it works on int32", Cause.DTYPE)
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        data = builder.read(node.inputs[0], self.plain_layout())
        return builder.move(node.name, MaxPool(self.window), data, node.output.hwc(data.layout))


@dataclass
class AveragePool2d(_Pool2d):
    count_padding: bool

    def check(self, node: Node) -> None:
        require_float(node.output)
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        data = builder.read(node.inputs[0], self.plain_layout())
        pool = AveragePool(self.window, data.zero_point, self.count_padding)
        return builder.layer(node, pool, data, [Affine(data.scale)])


@dataclass
class AdaptiveAveragePool(Op):
    """To the output's shape. Windows are as even as whole pixels allow, and may overlap."""

    layout: str

    def layouts(self, node: Node) -> tuple[str, str]:
        return plain_layout(self.layout), plain_layout(self.layout)

    def check(self, node: Node) -> None:
        require_float(node.output)
        require_layout(self.layout)
        require_rearrangeable(node.inputs[0])

    def lower(self, node: Node, builder: Builder) -> Stored:
        value, layout = node.inputs[0], plain_layout(self.layout)
        spatial = axis_order(value.rank, layout)[:-1]
        if not is_fixed(*value.one_image) and {node.output.one_image[a] for a in spatial} == {1}:
            return Mean(spatial).lower(node, builder)
        windows = {
            axis: _adaptive_windows(value.one_image[axis], node.output.one_image[axis])
            for axis in spatial
        }
        even = [_as_axis(indices) for indices in windows.values()]
        if len(even) < 3 and all(even):
            *_, y, x = Axis(), *filter(None, even)
            pool = AveragePool2d(Window(y, x), self.layout, False)
            return pool.lower(node, builder)
        if all(len(indices) == 1 for indices in windows.values()):
            return Mean(spatial).lower(node, builder)
        return _sum_windows(node, builder, windows)


def _adaptive_windows(size: int, count: int) -> np.ndarray:
    """The indices of each window, as a row that -1 fills up."""
    edges = np.arange(count + 1)[:, None] * size
    starts, ends = edges[:-1] // count, -(-edges[1:] // count)
    indices = starts + np.arange((ends - starts).max())
    return np.where(indices < ends, indices, -1)


def _as_axis(windows: np.ndarray) -> Axis | None:
    strides = set(np.diff(windows[:, 0]).tolist()) or {1}
    if windows.min() < 0 or len(strides) > 1 or 0 in strides or windows.shape[1] > MAX_WINDOW:
        return None
    return Axis(windows.shape[1], strides.pop())


def _sum_windows(node: Node, builder: Builder, windows: dict[int, np.ndarray]) -> Stored:
    """Gives each spatial axis a second, along which its windows lie, padded with zeros."""
    value, formula = node.inputs[0], Formula(node, builder)
    data, move = builder.elements(value, fill=builder.read(value).zero_point)
    shape, counts = list(value.one_image), np.ones([1] * value.rank)
    axes: list[int] = []
    for axis, indices in windows.items():
        move = move.map(functools.partial(Places.take, indices=indices.ravel(), axis=axis))
        shape[axis + len(axes) : axis + len(axes) + 1] = indices.shape
        axes.append(axis + len(axes) + 1)
        counts = counts * (indices >= 0).sum(1).reshape(-1, *[1] * (value.rank - axis - 1))
    spread = formula.term(shape)
    builder.store(
        spread.output, builder.arrange(spread, data, move.map(lambda at: at.reshape(shape)))
    )
    sums = formula.apply(Sum(tuple(axes)), spread.output, shape=node.output.one_image)
    return formula.result(formula.apply(Multiply(), sums, 1 / counts))
