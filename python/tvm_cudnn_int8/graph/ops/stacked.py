"""Runs a pool or a convolution on images that each take several places in the batch.

Attention that pools its heads has [batch * heads, C, H, W]. Such an op keeps channels apart, so it
can work on [batch, heads * C, H, W], which is mostly how the heads lie anyway.
A video's frames are [batch * frames, C, H, W]. They go one above the other, with padding between.
"""

from __future__ import annotations

from ..builder import Builder, Stored
from ..ir.op_graph import NCHW, Node, Value
from .formula import Formula
from .sampling import Pad, Slice
from .shape import Reshape, Transpose


def _transposed(formula: Formula, x: Value, axes: tuple[int, ...]) -> Value:
    return formula.apply(Transpose(axes), x, shape=[x.one_image[axis] for axis in axes])


def _lower_in_a_column(node: Node, builder: Builder) -> Stored:
    formula, layouts = Formula(node, builder), node.op.layouts(node)
    column = node.op.for_column(node)
    assert layouts and column
    layout, (op, rows, result_rows), (data, *constants) = layouts[0], column, node.inputs
    to_nhwc, back = ((0, 2, 3, 1), (0, 3, 1, 2)) if layout == NCHW else ((0, 1, 2, 3),) * 2
    x = _transposed(formula, formula.given(data, data.dtype), to_nhwc)
    count, height, *rest = x.one_image
    _, results, *result_rest = (node.output.one_image[axis] for axis in to_nhwc)
    gaps = Pad([(0, 0), (0, rows - height), (0, 0), (0, 0)])
    x = formula.apply(gaps, x, shape=(count, rows, *rest))
    x = _transposed(formula, formula.apply(Reshape(), x, shape=(1, count * rows, *rest)), back)
    tall = [(1, count * result_rows, *result_rest)[axis] for axis in back]
    y = formula.apply(op, x, *constants, shape=tall, dtype=node.output.dtype, layout=layout)
    y = _transposed(formula, y, to_nhwc)
    y = formula.apply(Reshape(), y, shape=(count, result_rows, *result_rest))
    y = formula.apply(Slice({1: slice(results)}), y, shape=(count, results, *result_rest))
    return formula.result(_transposed(formula, y, back))


def _lower_side_by_side(node: Node, builder: Builder) -> Stored:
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


def lower_stacked(node: Node, builder: Builder) -> Stored:
    lower = _lower_side_by_side if node.op.for_stack(node, 1) else _lower_in_a_column
    return lower(node, builder)
