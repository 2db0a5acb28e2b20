from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..builder import Builder, Stored
from ..ir import layers
from ..ir.op_graph import Constant, Node, Op, are_fixed
from .arithmetic import Subtract
from .base import require_float
from .formula import Formula
from .functions import Function
from .reduction import Max, Sum, batch_axis_beside, collapsed


@dataclass
class Softmax(Op):
    axis: int
    is_anchor: bool = False
    is_elementwise = True

    def batch_axis(self, node: Node) -> int:
        return batch_axis_beside([self.axis % node.output.rank], node.inputs[0])

    def _of_logs(self, logs: np.ndarray) -> np.ndarray:
        return np.exp(logs)

    def fold(self, node: Node) -> Constant | None:
        constant = node.inputs[0].constant
        if not constant or not constant.values.size or not are_fixed(node.output, [self.axis]):
            return None
        with np.errstate(all="ignore"):
            shifted = constant.real() - constant.real().max(self.axis, keepdims=True)
            logs = shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))
        return Constant(self._of_logs(logs).astype(node.output.dtype))

    def check(self, node: Node) -> None:
        require_float(node.output)

    def lower(self, node: Node, builder: Builder) -> Stored:
        data, move = builder.elements(node.inputs[0])
        order = node.inputs[0].order(data.layout)
        axis = self.axis % len(order)
        move = builder.copied(node.name, move, [*(a for a in order if a != axis), axis])
        rows, places = move.parts[0]
        op, result = layers.Softmax(data.scale), rows.like(node.output.dtype)
        result = builder.compute(node.name, op, data.held_in(rows), result).tensor
        return builder.placed(result, places, node)


class LogSoftmax(Softmax):
    def _of_logs(self, logs: np.ndarray) -> np.ndarray:
        return logs

    def lower(self, node: Node, builder: Builder) -> Stored:
        formula, axes = Formula(node, builder), (self.axis % node.output.rank,)
        x = formula.given(node.inputs[0])
        shape = collapsed(x.one_image, axes)
        shifted = formula.apply(Subtract(), x, formula.apply(Max(axes), x, shape=shape))
        total = formula.apply(Sum(axes), formula.apply(Function("exp"), shifted), shape=shape)
        return formula.result(
            formula.apply(Subtract(), shifted, formula.apply(Function("log"), total))
        )
