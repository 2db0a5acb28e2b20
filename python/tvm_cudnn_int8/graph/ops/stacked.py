"""Runs a pool or a depthwise convolution on images that each take several places in the batch.

Attention that pools its heads has [batch * heads, C, H, W]. Such an op keeps channels apart, so it
can work on [batch, heads * C, H, W], which is mostly how the heads lie anyway.
"""

from __future__ import annotations

from ..builder import Builder, Stored
from ..ir.op_graph import NCHW, Node, Value
from .formula import Formula
from .shape import Reshape, Transpose


def _transposed(formula: Formula, x: Value, axes: tuple[int, ...]) -> Value:
    return formula.apply(Transpose(axes), x, shape=[x.one_image[axis] for axis in axes])


def lower_stacked(node: Node, builder: Builder) -> Stored:
    formula, layouts, rank = Formula(node, builder), node.op.layouts(node), node.output.rank
    (count, *before), (_, *after) = node.inputs[0].one_image, node.output.one_image
    stacked = node.op.for_stack(node, count)
    assert layouts and stacked
    layout, (op, *constants) = layouts[0], stacked
    x = formula.given(node.inputs[0], node.inputs[0].dtype)
    if layout == NCHW:
        shapes = [(1, count * sizes[0], *sizes[1:]) for sizes in (before, after)]
    else:
        shapes = [(1, *sizes[:-1], count * sizes[-1]) for sizes in (before, after)]
        x = _transposed(formula, x, (*range(1, rank - 1), 0, rank - 1))
    x = formula.apply(Reshape(), x, shape=shapes[0], layout=layout)
    y = formula.apply(op, x, *constants, shape=shapes[1], dtype=node.output.dtype)
    if layout != NCHW:
        y = formula.apply(Reshape(), y, shape=(*after[:-1], count, after[-1]))
        y = _transposed(formula, y, (rank - 2, *range(rank - 2), rank - 1))
    return formula.result(y)
