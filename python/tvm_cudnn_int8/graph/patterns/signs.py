"""A rotary embedding negates half of a tensor and swaps the halves. The signs join its sines.

reshape(concat(-b, a)) * constant  ->  reshape(concat(b, a)) * (signs * constant)

The concatenation then has one source, so it and the slices before it are one move.
"""

from __future__ import annotations

import numpy as np

from .. import ops
from ..builder import Builder, Stored
from ..ir.layers import FLOATS
from ..ir.op_graph import Node, Value
from ..ir.places import compact
from ..ops.formula import Formula
from .algebra import with_constant


def _before_reshapes(value: Value, builder: Builder) -> Node | None:
    """The node that gives its elements, in their order."""
    while (node := value.producer) and builder.computes(value):
        is_view = isinstance(node.op, ops.Cast | ops.Identity) and node.op.is_view(node)
        if not (is_view or isinstance(node.op, ops.Reshape)):
            return node
        value = node.inputs[0]
    return None


def _unsigned(part: Value, builder: Builder) -> tuple[Value, int]:
    node = _before_reshapes(part, builder)
    is_negated = node and isinstance(node.op, ops.Negative) and node.output.dtype in FLOATS
    return (node.inputs[0], -1) if node and is_negated else (part, 1)


def signed_concatenation(node: Node, builder: Builder) -> Stored | None:
    if not isinstance(node.op, ops.Multiply) or not (pair := with_constant(node)):
        return None
    (value, factors), concat = pair, _before_reshapes(pair[0], builder)
    if not concat or not isinstance(concat.op, ops.Concat) or value.shape != node.output.shape:
        return None
    sources, signs = zip(*(_unsigned(part, builder) for part in concat.inputs), strict=True)
    if min(signs) > 0 or any(source.constant for source in sources):
        return None
    assert factors.constant
    formula, axis, joined = Formula(node, builder), concat.op.axis, concat.output.one_image
    counts = [part.one_image[axis] for part in concat.inputs]
    by_element = np.repeat(signs, counts).reshape(-1, *[1] * (len(joined) - axis % len(joined) - 1))
    by_element = compact(np.broadcast_to(by_element, joined).reshape(value.one_image))
    parts = [
        formula.apply(ops.Reshape(), formula.given(source), shape=part.one_image)
        for source, part in zip(sources, concat.inputs, strict=True)
    ]
    x = formula.apply(concat.op, *parts, shape=joined, layout=concat.output.layout)
    x = formula.apply(ops.Reshape(), x, shape=value.one_image, layout=node.output.layout)
    signed = node.output.one_image_of(factors.constant.real()) * by_element
    return formula.result(formula.apply(ops.Multiply(), x, signed))
