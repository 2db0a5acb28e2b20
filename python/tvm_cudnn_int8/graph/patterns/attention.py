"""Two products around a softmax become one layer, which stores no scores.

(softmax(scale * (query . key) + biases)) . value  ->  Attention
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from .. import ops
from ..builder import Builder, Stored
from ..ir.layers import BYTE_RANGES, FLOATS
from ..ir.op_graph import Constant, Node, Value
from ..ir.places import compact
from ..ir.steps import CombineConstant, CombineSaved, Operator, Save, Step
from ..ir.views import Mode, View
from ..ops.attention import attend
from ..ops.elementwise import Elementwise
from ..ops.logic import Where
from ..ops.product import Term, constant_value
from ..ops.shape import Rearranging
from .scores import Bias, Trace, as_scaling, trace_to_product

_SWALLOWING = -1e30  # a score that is added to it is lost
_ZERO_FOR_NAN: list[Step] = [
    Save(0),
    CombineSaved(Operator("equal")),
    Save(1),
    CombineSaved(Operator("replace")),
    CombineConstant(Operator("select", condition=1), 0),
]


def _feeds_only_products(value: Value) -> bool:
    def leads_on(node: Node) -> bool:
        is_cast = isinstance(node.op, ops.Cast | ops.Identity) and node.op.is_view(node)
        return (is_cast or isinstance(node.op, Rearranging)) and _feeds_only_products(node.output)

    readers = value.consumers
    return bool(readers) and all(isinstance(n.op, ops.Einsum) or leads_on(n) for n in readers)


def scaled_operand(node: Node, builder: Builder) -> Stored | None:
    """A factor on a query or a key joins its scale, so that bytes stay bytes."""
    if not (scaling := as_scaling(node)) or not _feeds_only_products(node.output):
        return None
    data = builder.read(scaling[0])
    return dataclasses.replace(data, scale=data.scale * scaling[1])


def _mask_as_floats(bias: Bias, builder: Builder) -> Value:
    condition, fill = bias.value, min(bias.scale, _SWALLOWING)
    if math.isfinite(fill):
        fill = max(fill, float(np.finfo(np.float32).min))
    branches = [fill, 0] if bias.hides else [0, fill]
    if condition.constant:
        return constant_value(Constant(np.where(condition.constant.values, *branches)))
    while (
        (source := condition.producer)
        and isinstance(source.op, ops.Broadcast)
        and builder.computes(condition)
    ):
        condition = source.inputs[0]
    mask = Value(condition.shape, "float32", layout=condition.layout, images=condition.images)
    inputs = [condition, *(constant_value(Constant(np.array(one, np.float32))) for one in branches)]
    node = Node("mask", "where", Where(), inputs, mask)
    builder.store(mask, node.op.lower(node, builder))
    return mask


def _varies(value: Value, axis: int, depth: int = 8) -> bool:
    """Whether it may vary along an axis that is counted from the end. Exporters expand masks."""
    if -axis > value.rank or value.one_image[axis] == 1:
        return False
    if value.constant:
        return compact(value.constant.real()).shape[axis] > 1
    node = value.producer
    if not depth or not node or not node.output.images:
        return True
    is_by_element = isinstance(node.op, Elementwise | ops.Broadcast)
    return not is_by_element or any(_varies(one, axis, depth - 1) for one in node.inputs)


def _bias_view(bias: Bias, builder: Builder) -> View:
    is_mask = bias.hides is not None
    value = _mask_as_floats(bias, builder) if is_mask else bias.value
    if value.constant:
        value = constant_value(value.constant.rearranged(bias.scores.one_image_of))
    view = builder.view(value, bias.axes, bias.scores.one_image)
    if not any(_varies(bias.value, axis - bias.scores.rank) for axis in bias.axes[1]):
        groups, _, keys = view.axes
        view = dataclasses.replace(view, axes=(groups, (Mode(view.shape[1], 0, 0),), keys))
    return view if is_mask else dataclasses.replace(view, scale=view.scale * bias.scale)


def _stays_finite(view: View) -> bool:
    data = view.tensor.data
    return view.tensor.dtype in BYTE_RANGES or (data is not None and np.abs(data).max() < 1e30)


def _query_and_key(trace: Trace, builder: Builder) -> list[View] | None:
    node = trace.value.producer
    assert node and isinstance(node.op, ops.Einsum)
    groups, queries, keys = ("".join(node.op.letters[2][at] for at in own) for own in trace.axes)
    query, key = sorted(node.op.terms(node), key=lambda term: any(map(term.varies, keys)))
    if any(map(query.varies, keys)) or any(map(key.varies, queries)):
        return None
    sizes, depth = node.op.sizes(node), node.op.summed()
    return [
        term.view(builder, (groups, lines, depth), sizes)
        for term, lines in ((query, queries), (key, keys))
    ]


def _attention(node: Node, builder: Builder, weights: Term, values: Term) -> Stored | None:
    assert isinstance(node.op, ops.Einsum)
    result, keys, sizes = node.op.letters[2], node.op.summed(), node.op.sizes(node)
    width = "".join(one for one in result if values.varies(one) and not weights.varies(one))
    groups = "".join(one for one in result if one not in width and one in values.letters)
    queries = "".join(one for one in result if one not in groups + width)
    if weights.value.constant or any(sizes[one] > 1 and not weights.varies(one) for one in keys):
        return None

    def axes_of(letters: str) -> tuple[int, ...]:
        return tuple(weights.letters.index(one) for one in letters if weights.varies(one))

    start = Trace(weights.value, tuple(map(axes_of, (groups, queries, keys))))
    if not (trace := trace_to_product(start, builder)):
        return None
    if not (scored := _query_and_key(trace, builder)):
        return None
    biases = [_bias_view(bias, builder) for bias in reversed(trace.biases)]
    views = [*scored, values.view(builder, (groups, keys, width), sizes), *biases]
    # A row of weights is NaN as a whole, and so is its result.
    is_finite = all(map(_stays_finite, (*scored, *biases)))
    steps: Sequence[Step] = _ZERO_FOR_NAN if trace.is_guarded and not is_finite else ()
    axes = [list(map(result.index, letters)) for letters in (groups, queries, width)]
    return attend(builder, node, views, trace.scale, axes, steps)


def attention(node: Node, builder: Builder) -> Stored | None:
    if not isinstance(node.op, ops.Einsum) or node.output.dtype not in FLOATS:
        return None
    left, right = node.op.terms(node)
    return _attention(node, builder, left, right) or _attention(node, builder, right, left)
