"""Reductions that take over the work of the ops before them."""

from __future__ import annotations

import math

from .. import ops
from ..builder import Builder, Stored
from ..ir.op_graph import Node
from ..ir.steps import Affine
from .algebra import number_in, root_of_square


def sum_of_squares(node: Node, builder: Builder) -> Stored | None:
    """The squares are never stored."""
    op = node.op
    if not isinstance(op, ops.Sum | ops.Mean) or node.inputs[0].dtype != "float32":
        return None
    maker, root = node.inputs[0].producer, root_of_square(node.inputs[0])
    is_rounded = maker and isinstance(maker.op, ops.Cast | ops.Identity)
    if not root or is_rounded or not builder.holds(root):
        return None
    scale = 1 / op.count(node) if isinstance(op, ops.Mean) else 1
    return op.reduce(node, builder, "sum_squares", [Affine(scale)], root)


def infinite_extreme(node: Node, builder: Builder) -> Stored | None:
    """The ONNX importer helps TVM's maximum to be minus infinity. Ours needs no help.

    where(max(x != -inf), max(x), -inf)      ->    max(x)
    """
    if not isinstance(node.op, ops.Where):
        return None
    condition, result, otherwise = node.inputs
    extreme = result.producer
    if (
        not extreme
        or not isinstance(extreme.op, ops.Max | ops.Min)
        or result.shape != node.output.shape
    ):
        return None
    infinity = -math.inf if isinstance(extreme.op, ops.Max) else math.inf
    for op in (ops.Cast(), ops.Max(extreme.op.axes), ops.Cast(), ops.Compare("not_equal")):
        maker = condition.producer
        if not maker or type(maker.op) is not type(op) or vars(maker.op) != vars(op):
            return None
        condition, bound = maker.inputs[0], maker.inputs[-1]
    is_guard = condition is extreme.inputs[0] and number_in(bound) == infinity
    return builder.read(result) if is_guard and number_in(otherwise) == infinity else None
