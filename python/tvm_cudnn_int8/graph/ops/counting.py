"""Ops that networks make positions with."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.op_graph import Constant, Node, Op, is_open, trial_shape
from ..ir.symbolic.arrays import arange, from_indices
from ..ir.symbolic.expr import is_fixed
from .base import require, require_fixed_sizes
from .formula import Formula
from .reduction import Sum, batch_axis_beside, require_summable
from .sampling import Pad
from .take import Take

_MOST_TERMS = 2**22  # beyond that, TVM's scan is worth a region of its own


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
class RunningSum(Op):
    axis: int
    is_elementwise = True

    def fold(self, node: Node) -> Constant | None:
        constant, shape = node.inputs[0].constant, node.output.shape
        assert constant
        if not shape or isinstance(shape[self.axis], str) or constant.scale is not None:
            return None
        return Constant(np.cumsum(constant.values, self.axis, node.output.dtype))

    def batch_axis(self, node: Node) -> int:
        return batch_axis_beside([self.axis], node.inputs[0])

    def check(self, node: Node) -> None:
        value = node.inputs[0]
        require_fixed_sizes(value)
        require(value.dtype == node.output.dtype, "it changes the type", Cause.DTYPE)
        length = value.one_image[self.axis]
        require_summable(value, length)
        is_short = math.prod(value.one_image) * length <= _MOST_TERMS
        require(is_short, "its results have over 2^22 terms in all", Cause.LIMIT)

    def lower(self, node: Node, builder: Builder) -> Stored:
        """Each result is the sum of a window, in a copy that starts with zeros."""
        formula, value, axis = Formula(node, builder), node.inputs[0], self.axis
        shape, length = value.one_image, value.one_image[axis]
        before, after = shape[:axis], shape[axis + 1 :]
        widths = [((length - 1) * (at == axis), 0) for at in range(value.rank)]
        x = formula.given(value, value.dtype)
        x = formula.apply(Pad(widths), x, shape=(*before, 2 * length - 1, *after))
        x = formula.stepped(x, [], value.dtype)  # so that the copy is not one of all the windows
        windows = np.add.outer(*[np.arange(length)] * 2)
        x = formula.apply(Take(axis, "fast"), x, windows, shape=(*before, length, length, *after))
        return formula.result(formula.apply(Sum((axis + 1,)), x, shape=shape))
