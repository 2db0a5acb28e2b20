from __future__ import annotations

from dataclasses import dataclass

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import layers
from ..ir.op_graph import Node, Op, axis_order
from .base import layout_with_channels, require, require_float, require_rearrangeable
from .rearrange import permute


@dataclass
class Softmax(Op):
    axis: int
    is_anchor: bool = False
    is_elementwise = True

    def check(self, node: Node) -> None:
        require_float(node.output)
        require(self.axis % node.output.rank, "it is over the batch axis", Cause.BATCH_AXIS)
        if layout_with_channels(self.axis, node.output) is None:
            require_rearrangeable(node.output)

    def lower(self, node: Node, builder: Builder) -> Stored:
        value, layout = node.inputs[0], layout_with_channels(self.axis, node.output)
        data = builder.read(value, layout)
        if layout:
            return builder.layer(node, layers.Softmax(data.scale), data, [])
        layout, order = data.layout, axis_order(value.rank, data.layout)
        cut = order.index(self.axis % value.rank) + 1
        rotated = order[cut:] + order[:cut]
        data = permute(builder, node.name, data, value, order, rotated)
        data = builder.compute(
            node.name, layers.Softmax(data.scale), data, data.tensor.like(value.dtype)
        )
        return permute(builder, node.name, data, value, rotated, order).read_as(layout)
