"""The lower or the upper triangle of each matrix, as causal masks are made."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.op_graph import Constant, Node, Op, Value
from ..ir.symbolic.arrays import arange
from .base import require
from .logic import Where
from .product import constant_value


@dataclass
class Triangle(Op):
    """Zeros the rest of the last two axes. The diagonal lies `offset` columns right of the main."""

    upper: bool
    offset: int
    is_elementwise = True

    def batch_axis(self, node: Node) -> int:
        axis = node.inputs[0].batch_axis
        require(axis < node.output.rank - 2, "it changes the batch axis", Cause.BATCH_AXIS)
        return axis

    def _as_where(self, node: Node) -> Node:
        data = node.inputs[0]
        rows, columns = data.one_image[-2:]
        beyond = arange(columns).reshape(1, columns) - arange(rows).reshape(rows, 1)
        kept = beyond >= self.offset if self.upper else beyond <= self.offset
        zero = Value((), data.dtype, constant=Constant(np.zeros((), data.dtype)))
        inputs = [constant_value(Constant(kept), "bool"), data, zero]
        return dataclasses.replace(node, op=Where(), inputs=inputs)

    def fold(self, node: Node) -> Constant | None:
        if any(isinstance(size, str) for size in (node.output.shape or ("",))[-2:]):
            return None
        return Where().fold(self._as_where(node))

    def lower(self, node: Node, builder: Builder) -> Stored:
        return Where().lower(self._as_where(node), builder)
