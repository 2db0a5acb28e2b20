"""Ops that exporters make positions with. They are only ever folded."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..ir.op_graph import Constant, Decline, Node, Op, is_open, trial_shape
from ..ir.symbolic.arrays import arange, from_indices
from ..ir.symbolic.expr import is_fixed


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

    def check(self, node: Node) -> None:
        raise Decline("the engine has no such op", Cause.OP)
