"""Follows attention's weights back to the product that they come from.

product -> (scale | + bias | where | reshape | transpose | cast)* -> softmax
        -> (NaN guard | reshape | transpose | cast)* -> weights
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .. import ops
from ..builder import Builder
from ..ir.layers import FLOATS
from ..ir.op_graph import Node, Op, Value
from ..ops.attention import MAX_BIASES
from ..ops.logic import Classify, Where
from ..ops.shape import Rearranging
from .algebra import number_in
from .reductions import infinite_extreme

# Which axes of a value make up the groups, the queries and the keys. Those of size 1 are left out.
Axes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Bias:
    """`scale` times a value, or else `scale` where a condition equals `hides`."""

    value: Value
    scores: Value  # what it broadcasts against
    axes: Axes
    scale: float
    hides: bool | None = None


@dataclass(frozen=True)
class Trace:
    """The weights are softmax(scale * value + biases), or `value` itself while before a softmax."""

    value: Value
    axes: Axes
    scale: float = 1.0
    biases: tuple[Bias, ...] = ()  # the last to be added comes first
    is_past_softmax: bool = False
    is_guarded: bool = False  # a NaN among the weights becomes 0


def as_scaling(node: Node) -> tuple[Value, float] | None:
    """The input and the factor, if the node multiplies floats by a positive number."""
    if not isinstance(node.op, ops.Multiply | ops.Divide) or node.output.dtype not in FLOATS:
        return None
    divides = isinstance(node.op, ops.Divide)
    data, other = node.inputs[:: -1 if node.inputs[0].constant and not divides else 1]
    number = number_in(other)
    if number is None or not 1e-12 < number < 1e12 or data.shape != node.output.shape:
        return None
    return data, 1 / number if divides else number


def _reshaped(axes: Sequence[int], new: Sequence[int], old: Sequence[int]) -> tuple[int, ...]:
    """The axes of the old shape that list the same elements. They are too few if none do."""
    spans: list[tuple[int, int]] = []  # of the strides that neighbouring axes cover
    for axis in axes:
        high, low = math.prod(new[axis:]), math.prod(new[axis + 1 :])
        spans.append((spans.pop()[0] if spans and spans[-1][1] == high else high, low))
    return tuple(
        axis
        for high, low in spans
        for axis, size in enumerate(old)
        if size > 1 and math.prod(old[axis + 1 :]) % low == 0 and high % math.prod(old[axis:]) == 0
    )


def _through_move(node: Node, axes: Axes) -> Axes | None:
    """The axes in the first input, if the node keeps every element's value."""
    op, old, new = node.op, node.inputs[0].one_image, node.output.one_image
    if isinstance(op, ops.Transpose):
        return tuple(tuple(op.axes[axis] for axis in own) for own in axes)
    if isinstance(op, ops.Identity | ops.Cast):
        return axes if node.inputs[0].dtype in FLOATS else None
    if not isinstance(op, ops.Reshape):
        return None
    before = tuple(_reshaped(own, new, old) for own in axes)
    return before if sum(map(len, before)) == sum(size > 1 for size in old) else None


def _uncast(value: Value) -> Value:
    while (node := value.producer) and type(node.op) in (ops.Cast, ops.Identity):
        if not {value.dtype, node.inputs[0].dtype} <= set(FLOATS):
            break
        value = node.inputs[0]
    return value


def _operands(value: Value, op: Op) -> list[Value]:
    """Those of its producer, if that is this op."""
    node = _uncast(value).producer
    is_op = node and type(node.op) is type(op) and vars(node.op) == vars(op)
    return list(map(_uncast, node.inputs)) if node and is_op else []


def _reduced(value: Value, op: type[ops.Reduction], axis: int, builder: Builder) -> Value | None:
    """What it is a reduction of, over an axis that is kept and is counted from the end."""
    if (node := value.producer) and builder.computes(value) and infinite_extreme(node, builder):
        value = node.inputs[1]
    operands = _operands(value, op((value.rank + axis,)))
    return operands[0] if operands and operands[0].rank == value.rank else None


def _flattened_for_softmax(result: Value) -> Value | None:
    """Before opset 13, ONNX's softmax makes a matrix of its input."""
    value = result
    for op in ops.Reshape, ops.Softmax, ops.Reshape:
        node = value.producer
        if not node or type(node.op) is not op or (value.shape or ())[-1:] != result.one_image[-1:]:
            return None
        if isinstance(node.op, ops.Softmax) and (node.op.axis + 1) % value.rank:
            return None
        value = _uncast(node.inputs[0])
    return value


def _softmax_input(node: Node, axis: int, builder: Builder) -> Value | None:
    """It may be spelled exp(x - max(x)) / sum(exp(x - max(x)))."""
    if isinstance(node.op, ops.Reshape):
        return _flattened_for_softmax(node.output) if axis == -1 else None
    if type(node.op) is ops.Softmax:
        return node.inputs[0] if (node.op.axis - axis) % node.output.rank == 0 else None
    if not (parts := _operands(node.output, ops.Divide())):
        return None
    shifted = _operands(parts[0], ops.Function("exp"))
    if _reduced(parts[1], ops.Sum, axis, builder) is not parts[0] or not shifted:
        return None
    terms = _operands(shifted[0], ops.Subtract())
    is_softmax = terms and _reduced(terms[1], ops.Max, axis, builder) is terms[0]
    return terms[0] if is_softmax else None


def _before_softmax(node: Node, trace: Trace, builder: Builder) -> Iterator[Trace]:
    if len(trace.axes[2]) != 1:
        return
    axis = trace.axes[2][0] - node.output.rank
    if scores := _softmax_input(node, axis, builder):
        yield dataclasses.replace(trace, value=scores, is_past_softmax=True)
    if not isinstance(node.op, Where) or number_in(node.inputs[1]) != 0:
        return
    # The forms in which exporters and the standard give zeros for a row with every key hidden.
    condition, _, weights = node.inputs
    compared = _operands(condition, ops.Compare("equal"))
    if number_in(condition) == 0:
        yield dataclasses.replace(trace, value=weights)
    elif (test := condition.producer) and test.op == Classify("isnan") and test.inputs == [weights]:
        yield dataclasses.replace(trace, value=weights, is_guarded=True)
    elif compared and number_in(compared[1]) == -math.inf:
        mask = _reduced(compared[0], ops.Max, axis, builder)
        found = mask and trace_to_product(dataclasses.replace(trace, value=weights), builder)
        if found and [(_uncast(bias.value), bias.scale) for bias in found.biases] == [(mask, 1)]:
            yield dataclasses.replace(trace, value=weights, is_guarded=True)


def _among_scores(node: Node, trace: Trace) -> Iterator[Trace]:
    def biased(scores: Value, value: Value, scale: float, hides: bool | None = None) -> Trace:
        bias = Bias(value, node.output, trace.axes, trace.scale * scale, hides)
        is_void = hides is None and number_in(value) == 0
        return dataclasses.replace(
            trace, value=scores, biases=trace.biases + (bias,) * (not is_void)
        )

    if scaling := as_scaling(node):
        yield dataclasses.replace(trace, value=scaling[0], scale=trace.scale * scaling[1])
    elif isinstance(node.op, ops.Subtract):
        yield biased(node.inputs[0], node.inputs[1], -1)
    elif isinstance(node.op, ops.Add):
        yield biased(node.inputs[0], node.inputs[1], 1)
        yield biased(node.inputs[1], node.inputs[0], 1)
    elif isinstance(node.op, Where):
        condition, first, second = node.inputs
        for scores, other, hides in ((second, first, True), (first, second, False)):
            if (fill := number_in(other)) is not None:
                yield biased(scores, condition, fill, hides)


def _is_no_mask(value: Value, depth: int = 12) -> bool:
    """Whether it is a small constant, or is made of products, as the scores themselves are."""
    if value.constant:
        return bool(np.abs(value.constant.real()).max() < 1e9)
    if not depth or not (node := value.producer):
        return False
    if scaling := as_scaling(node):
        return scaling[1] <= 1 and _is_no_mask(scaling[0], depth - 1)
    if isinstance(node.op, Rearranging | ops.TakeAlong | ops.Cast | ops.Identity):
        return _is_no_mask(node.inputs[0], depth - 1)
    if isinstance(node.op, ops.Add):
        return all(_is_no_mask(term, depth - 1) for term in node.inputs)
    return node.op.is_anchor


def _masks_act_as_biases(biases: Sequence[Bias]) -> bool:
    """Whether adding a mask is as good as replacing by it, even in a row that is all hidden."""

    def is_modest(bias: Bias) -> bool:
        return bias.hides is None and _is_no_mask(bias.value)

    for place, bias in enumerate(biases):
        if bias.hides is None or bias.scale == -math.inf:
            continue
        # A huge fill swallows the score. A merely large one is made huge, so must come last.
        if bias.scale > (-1e20 if place else -1e4) or not all(map(is_modest, biases[place + 1 :])):
            return False
    return True


def trace_to_product(trace: Trace, builder: Builder) -> Trace | None:
    node = trace.value.producer
    if not node or not builder.computes(trace.value) or len(trace.biases) > MAX_BIASES:
        return None
    if isinstance(node.op, ops.Einsum):
        return trace if trace.is_past_softmax and _masks_act_as_biases(trace.biases) else None
    if (axes := _through_move(node, trace.axes)) is not None:
        return trace_to_product(
            dataclasses.replace(trace, value=node.inputs[0], axes=axes), builder
        )
    is_past = trace.is_past_softmax
    for earlier in _among_scores(node, trace) if is_past else _before_softmax(node, trace, builder):
        if earlier.value.shape == trace.value.shape and (
            found := trace_to_product(earlier, builder)
        ):
            return found
    return None
