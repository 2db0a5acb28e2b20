"""Ops that networks make positions with."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.op_graph import NHWC, Constant, Node, Op, Value, is_open, trial_shape
from ..ir.open_places import OpenPlaces
from ..ir.places import Places
from ..ir.symbolic.arrays import OpenArray, arange, compact, from_indices
from ..ir.symbolic.expr import is_fixed, smallest
from .base import require, require_fixed_sizes
from .formula import Formula
from .reduction import Sum, batch_axis_beside, require_summable
from .sampling import Pad
from .shape import Rearranging, Reshape

_MOST_TERMS = 2**22  # beyond that, TVM's scan is worth a region of its own
_RUN = 256  # an open length is summed in runs first, so that a long one stays cheap


@dataclass
class Count(Op):
    """0, 1, 2 and so on. Exporters count along the batch to pick from each image by index."""

    # Others come only with open sizes, and never along a batch.
    start: int = 0
    step: int = 1

    def fold(self, node: Node) -> Constant | None:
        shape, dtype = trial_shape(node.output.shape), node.output.dtype
        if shape and not is_open(node.output) and (self != Count() or not is_fixed(*shape)):
            values = from_indices(shape, np.int64, lambda at: self.start + at * self.step)
            return Constant(values.astype(dtype))
        if not shape or not dtype.startswith("int"):
            return None
        values = arange(shape[0], dtype)
        return Constant(values, uncounted=np.zeros_like(values) if is_open(node.output) else None)


@dataclass
class _Windows(Rearranging):
    """Makes two axes of one: where each window starts, and its elements, which lie `step` apart."""

    axis: int
    step: int

    def rearranged(self, node: Node, places: Places) -> Places:
        shape = node.output.one_image
        starts, count = shape[self.axis : self.axis + 2]
        if isinstance(places, OpenPlaces):
            return places.windows(self.axis, starts, count, self.step)
        windows = np.add.outer(np.arange(starts), np.arange(count) * self.step)
        return places.take(windows.ravel(), self.axis).reshape(shape)


def _window_sums(formula: Formula, x: Value, axis: int, count: int, step: int) -> Value:
    """Of each element and those before it, `step` apart, in a copy that starts with zeros."""
    shape, reach = x.one_image, (count - 1) * step
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    widths = [(reach * (at == axis), 0) for at in range(x.rank)]
    x = formula.apply(Pad(widths), x, shape=(*before, reach + length, *after))
    x = formula.stepped(x, [], x.dtype)  # so that the copy is not one of all the windows
    x = formula.apply(_Windows(axis, step), x, shape=(*before, length, count, *after))
    return formula.apply(Sum((axis + 1,)), x, shape=shape)


@dataclass
class RunningSum(Op):
    axis: int
    is_elementwise = True

    def fold(self, node: Node) -> Constant | None:
        constant, shape = node.inputs[0].constant, node.output.shape
        assert constant
        if not shape or isinstance(shape[self.axis], str) or constant.scale is not None:
            return None
        values, dtype = constant.values, node.output.dtype
        if not isinstance(values, OpenArray):
            return Constant(np.cumsum(values, self.axis, dtype))
        if compact(values).shape[self.axis] != 1:
            return None
        # As of a mask of ones, from which DETR counts its positions.
        counts = from_indices(values.shape, np.int64, lambda *at: at[self.axis] + 1)
        return Constant(values * counts.astype(dtype))

    def batch_axis(self, node: Node) -> int:
        return batch_axis_beside([self.axis], node.inputs[0])

    def check(self, node: Node) -> None:
        value = node.inputs[0]
        require(value.dtype == node.output.dtype, "it changes the type", Cause.DTYPE)
        length, size = value.one_image[self.axis], math.prod(value.one_image)
        require_summable(value, length)
        if size != length:  # one line, as of tokens, may have any length
            require_fixed_sizes(value)
        is_short = smallest(size) * smallest(length) <= _MOST_TERMS
        require(is_short, "its results have over 2^22 terms in all", Cause.LIMIT)

    def lower(self, node: Node, builder: Builder) -> Stored:
        formula, value = Formula(node, builder), node.inputs[0]
        x, length = formula.given(value, value.dtype), value.one_image[self.axis]
        if is_fixed(length):
            return formula.result(_window_sums(formula, x, self.axis, length, 1))
        # As pixels, since one compiled reduction serves any number of those.
        x = formula.apply(Reshape(), x, shape=(1, length, 1), layout=NHWC)
        for count, step in (_RUN, 1), ((length + _RUN - 1) // _RUN, _RUN):
            x = _window_sums(formula, x, 1, count, step)
        return formula.result(x)
