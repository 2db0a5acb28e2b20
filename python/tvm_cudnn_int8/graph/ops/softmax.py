from __future__ import annotations

from dataclasses import dataclass

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import layers
from ..ir.op_graph import Node, Op
from .base import require, require_float


@dataclass
class Softmax(Op):
    axis: int
    is_anchor: bool = False
    is_elementwise = True

    def batch_axis(self, node: Node) -> int:
        axis = node.inputs[0].batch_axis
        require(self.axis % node.output.rank != axis, "it is over the batch axis", Cause.BATCH_AXIS)
        return axis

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
