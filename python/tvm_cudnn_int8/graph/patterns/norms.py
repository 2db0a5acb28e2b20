"""Norms, however their arithmetic is spelled.

    d = x - mean(x);  d * (mean(d * d) + epsilon) ** -0.5      ->    normalize(x)

The power may be any chain of roots and reciprocals, a mean may be a scaled sum, the variance may be
an op of its own or mean(x * x) - mean(x) ** 2, and d may be x itself.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .. import ops
from ..builder import Builder, Stored
from ..ir.layers import FLOATS
from ..ir.op_graph import Decline, Node, Op, Value
from ..ops.formula import Formula
from ..ops.normalization import Standardize
from ..ops.reduction import collapsed
from .algebra import as_power, made_by, number_in, root_of_square, with_constant

_LEAST_STORED = {"int8": 1, "uint8": 1, "float16": 2**-24}  # the smallest magnitude but 0


class _Moment(NamedTuple):
    """`factor` times the mean over some axes of `source`, its squares or its squared deviations."""

    factor: float
    source: Value
    axes: frozenset[int]
    centered: bool = False


def _mean(value: Value) -> _Moment | None:
    factor, base, exponent = as_power(value)
    node = made_by(base, ops.Mean, ops.Sum)
    if not node or exponent != 1:
        return None
    assert isinstance(node.op, ops.Reduction)
    count = node.op.count(node) if isinstance(node.op, ops.Sum) else 1
    return _Moment(factor * count, node.inputs[0], frozenset(node.op.axes))


class _Matcher:
    """Only reads. It matches nothing that starts outside the builder's region."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def are_same(self, first: Value, second: Value) -> bool:
        builder = self._builder
        are_held = builder.holds(first) and builder.holds(second)
        return (
            are_held and first.shape == second.shape and builder.read(first) == builder.read(second)
        )

    def is_mean_of(self, value: Value, source: Value, axes: frozenset[int]) -> bool:
        mean = _mean(value)
        if not mean or mean.axes != axes or not math.isclose(mean.factor, 1, rel_tol=1e-7):
            return False
        return self.are_same(mean.source, source)

    def uncentered(self, value: Value, axes: frozenset[int]) -> Value | None:
        """x, if the value is x less its mean."""
        node = made_by(value, ops.Subtract)
        if not node or not (mean := _per_set(node.inputs[1], value, axes)):
            return None
        return node.inputs[0] if self.is_mean_of(mean, node.inputs[0], axes) else None

    def _difference_of_moments(self, value: Value) -> _Moment | None:
        if (clip := made_by(value, ops.Clip)) and clip.op == ops.Clip(0, math.inf):
            value = clip.inputs[0]
        node = made_by(value, ops.Subtract)
        if not node or node.inputs[0].shape != node.inputs[1].shape:
            return None
        squares, mean = _mean(node.inputs[0]), root_of_square(node.inputs[1])
        source = squares and squares.factor == 1 and root_of_square(squares.source)
        if not (squares and source and mean and self.is_mean_of(mean, source, squares.axes)):
            return None
        return _Moment(1, source, squares.axes, True)

    def variance(self, value: Value, wanted: float = 1) -> _Moment | None:
        """If the value is a variance or a mean of squares, to the power of `wanted`."""
        factor, base, exponent = as_power(value)
        node = made_by(base, ops.Variance)
        if node and isinstance(op := node.op, ops.Variance):
            moment = _Moment(1, node.inputs[0], frozenset(op.axes), True)
            exponent /= 1 + op.is_root
        elif (mean := _mean(base)) and (root := root_of_square(mean.source)):
            source = self.uncentered(root, mean.axes)
            moment = _Moment(mean.factor, source or root, mean.axes, bool(source))
        elif difference := self._difference_of_moments(base):
            moment = difference
        else:
            return None
        return (
            moment._replace(factor=moment.factor * factor ** (1 / wanted))
            if exponent == wanted
            else None
        )

    def spread(self, value: Value, wanted: float) -> tuple[_Moment, Standardize, float] | None:
        """If the value is factor * (moment + epsilon) ** wanted: that, the norm and its gain."""
        factor, base, exponent = as_power(value)
        pair = with_constant(made_by(base, ops.Add)) if exponent == wanted else None
        if pair:
            moment, epsilon = self.variance(pair[0]), number_in(pair[1])
        else:
            moment, epsilon, factor = self.variance(value, wanted), 0, 1
        if not moment or epsilon is None or not 0 <= epsilon / moment.factor < 1e38:
            return None
        norm = Standardize(tuple(moment.axes), moment.centered, epsilon / moment.factor)
        return moment, norm, factor ** (-2 * wanted) / math.sqrt(moment.factor)

    def _moved_spread(self, value: Value) -> tuple[_Moment, Standardize, float] | None:
        """onnxruntime measures a transposed tensor before it is transposed."""
        node = made_by(value, ops.Transpose)
        found = self.spread(node.inputs[0] if node else value, 0.5)
        if not node or not found:
            return found
        assert isinstance(node.op, ops.Transpose)
        moment, norm, gain = found
        twins = (one.output for one in moment.source.consumers if one.op == node.op)
        source = next(twins, None)
        if not source or not _per_set(node.inputs[0], moment.source, moment.axes):
            return None
        axes = tuple(map(node.op.axes.index, moment.axes))
        moment = moment._replace(source=source, axes=frozenset(axes))
        return moment, dataclasses.replace(norm, axes=axes), gain

    def floored_spread(self, value: Value) -> tuple[_Moment, Standardize, float] | None:
        """As `spread`, for the max(length, floor) that PyTorch's `normalize` divides by.

        A floor far below any stored value but 0 only keeps 0 / 0 away, and so does an epsilon.
        """
        node = made_by(value, ops.Clip)
        if not node or not isinstance(clip := node.op, ops.Clip) or clip.high < math.inf:
            return None
        if not (found := self._moved_spread(node.inputs[0])):
            return None
        moment, norm, gain = found
        if moment.centered or norm.epsilon or not self._builder.holds(moment.source):
            return None
        data = self._builder.read(moment.source)
        count = math.prod(moment.source.one_image[axis] for axis in moment.axes)
        negligible = 1e-3 * _LEAST_STORED.get(data.tensor.dtype, 0) * data.scale / math.sqrt(count)
        if negligible < max(clip.low * gain, 1e-18):  # whose square float32 still holds
            return None
        return moment, dataclasses.replace(norm, epsilon=negligible**2), gain


def _unexpanded(value: Value) -> Value:
    while node := made_by(value, ops.Broadcast):
        value = node.inputs[0]
    return value


def _per_set(value: Value, data: Value, axes: frozenset[int]) -> Value | None:
    """The value before any broadcast, if it lines up with the data as a mean over the axes does."""
    value = _unexpanded(value)
    shape = (1,) * (data.rank - value.rank) + value.one_image
    return value if shape == collapsed(data.one_image, tuple(axes)) else None


def _with_gain(value: Value, output: Value) -> list[tuple[Value, np.ndarray]]:
    """The ways to read the value as another times a constant."""
    pair = with_constant(made_by(value, ops.Multiply))
    readings = [(value, np.ones(()))]
    if pair and pair[1].constant:
        with contextlib.suppress(Decline):  # it varies along the batch
            readings.append((pair[0], output.one_image_of(pair[1].constant.real())))
    return readings


def _spreads(
    matcher: _Matcher, value: Value, output: Value, divides: bool = False
) -> Iterator[tuple[_Moment, Standardize, np.ndarray]]:
    """The ways to read the value as what a norm multiplies or divides by, each with its gain."""
    for root, gain in _with_gain(_unexpanded(value), output)[: 1 if divides else None]:
        found = matcher.spread(root, 0.5 if divides else -0.5)
        if found := found or (matcher.floored_spread(root) if divides else None):
            moment, standardize, factor = found
            if moment.source.shape == output.shape and _per_set(root, output, moment.axes):
                yield moment, standardize, gain * factor


def _lower(
    node: Node, builder: Builder, x: Value, op: Standardize, gain: np.ndarray, bias: np.ndarray
) -> Stored:
    formula = Formula(node, builder)
    result = formula.apply(op, formula.given(x))
    for step, constant, idle in (ops.Multiply(), gain, 1), (ops.Add(), bias, 0):
        if np.any(constant != idle):
            result = formula.apply(step, result, np.asarray(constant))
    return formula.result(result)


def _orders(node: Node | None, kind: type[Op]) -> list[list[Value]]:
    """Both orders of the operands, if it is such an op of two tensors of floats."""
    if not node or type(node.op) is not kind or node.output.dtype not in FLOATS:
        return []
    return [node.inputs, node.inputs[::-1]] if len(node.activations()) == 2 else []


def norm(node: Node, builder: Builder) -> Stored | None:
    matcher, quotient = _Matcher(builder), _orders(node, ops.Divide)[:1]
    for main, other in quotient or _orders(node, ops.Multiply):
        for moment, op, gain in _spreads(matcher, other, node.output, bool(quotient)):
            for deviation, more in _with_gain(main, node.output):
                x = matcher.uncentered(deviation, moment.axes) if moment.centered else deviation
                if x and matcher.are_same(x, moment.source):
                    return _lower(node, builder, x, op, gain * more, np.zeros(()))
    return None


def _signed(value: Value) -> tuple[int, Value]:
    node = made_by(value, ops.Negative)
    return (-1, node.inputs[0]) if node else (1, value)


def _with_bias(value: Value, output: Value) -> tuple[int, Value, np.ndarray]:
    """The value as sign * another + a constant."""
    node = made_by(value, ops.Add, ops.Subtract)
    if node and (pair := with_constant(node)) and pair[1].constant:
        sign = -1 if isinstance(node.op, ops.Subtract) else 1
        signs = (1, sign) if pair[0] is node.inputs[0] else (sign, 1)
        with contextlib.suppress(Decline):  # it varies along the batch
            return signs[0], pair[0], signs[1] * output.one_image_of(pair[1].constant.real())
    return *_signed(value), np.zeros(())


def distributed_norm(node: Node, builder: Builder) -> Stored | None:
    """TensorFlow's: x * k + (bias - mean * k), where k is the gain over the deviation."""
    matcher, output = _Matcher(builder), node.output
    for product, shift in _orders(node, ops.Add):
        sign, other_product, bias = _with_bias(shift, output)
        for (x, k), (signed_mean, other_k) in itertools.product(
            *(_orders(made_by(v, ops.Multiply), ops.Multiply) for v in (product, other_product))
        ):
            mean_sign, mean = _signed(signed_mean)
            if k is not other_k or sign * mean_sign != -1:
                continue
            for moment, op, gain in _spreads(matcher, k, output):
                lined_up = moment.centered and _per_set(mean, output, moment.axes)
                if not lined_up or not matcher.is_mean_of(lined_up, x, moment.axes):
                    continue
                if matcher.are_same(x, moment.source):
                    return _lower(node, builder, x, op, gain, bias)
    return None
