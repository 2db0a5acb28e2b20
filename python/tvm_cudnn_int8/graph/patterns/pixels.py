"""Normalizes an image's bytes with each rounding that float32 makes on the host.

Merged into the scale of the quantize behind it, (x / 255 - 0.5) / 0.5 would break every tie another
way. `passes/merge_normalization.py` merges the steps where that changes no result.
"""

from __future__ import annotations

from .. import ops
from ..builder import Builder, Stored
from ..ir.op_graph import Node, Op, Value
from ..ir.steps import Operator
from ..ops.operands import combine_constant

_FORM: list[tuple[type[Op], str]] = [
    (ops.Divide, "divide"),
    (ops.Subtract, "subtract"),
    (ops.Divide, "divide"),
]


def _is_of_bytes(value: Value) -> bool:
    cast = value.producer
    return bool(cast and isinstance(cast.op, ops.Cast) and cast.inputs[0].dtype == "uint8")


def normalized_pixels(node: Node, builder: Builder) -> Stored | None:
    value, operands = node.output, []
    for kind, name in _FORM:
        maker = value.producer
        if not maker or not isinstance(maker.op, kind) or not builder.computes(value):
            return None
        value, constant = maker.inputs[0], maker.inputs[1].constant
        if not constant or value.constant or value.shape != node.output.shape:
            return None
        operands.append((Operator(name), constant.real()))
    if value.dtype != "float32" or not _is_of_bytes(value):
        return None
    steps = [combine_constant(op, array, node.output, value.dtype) for op, array in operands[::-1]]
    return builder.pointwise(node, value, steps)
