"""Translates `qnn` ops into dequantize, float op and quantize, with Relay's ways of rounding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relay

from .._reasons import Cause
from ..graph import ops
from ..graph.ops.base import require
from . import convolutions
from .recipe import Recipe, axis_of, constant_of, one_number, shape_of

Translator = Callable[[relay.Call], Recipe]

_ONE = np.array(1.0)


def _scale(expr: relay.Expr) -> np.ndarray:
    scale = constant_of(expr, "scale").astype(np.float64)
    require(
        (np.isfinite(scale) & (scale > 0)).all(),
        "its scale is not a positive number",
        Cause.QUANTIZATION,
    )
    return scale


def _along(values: np.ndarray, axis: int, like: relay.Expr) -> np.ndarray:
    """Shaped to broadcast, if there is one for each place along the axis."""
    trailing = len(shape_of(like)) - 1 - axis
    return values.reshape(-1, *[1] * trailing) if values.size > 1 else values.reshape(())


def _dequantized(data: Any, scale: np.ndarray, zero_point: relay.Expr, axis: int = 0) -> Recipe:
    return Recipe(ops.Dequantize(axis), [data, scale, constant_of(zero_point, "zero point")])


def _stored(steps: Recipe, zero_point: relay.Expr, dtype: str = "") -> Recipe:
    """Rounds ties to even, so the two functions below leave it none."""
    return Recipe(
        ops.Quantize(0), [steps, _ONE, np.array(one_number(zero_point, "zero point"))], dtype
    )


def _ties_away(steps: Recipe) -> Recipe:
    return Recipe(ops.RoundAway(), [steps])


def _ties_up(steps: Recipe, *multipliers: np.ndarray) -> Recipe:
    """`steps` is a sum of integers times multipliers, so it lies on a grid of some power of two.

    Half of that grid's pitch moves every tie up, and nothing else across a tie.
    """
    denominators = np.vectorize(lambda number: float(float(number).as_integer_ratio()[1]))
    finest = np.maximum.reduce(np.broadcast_arrays(2.0, *map(denominators, multipliers)))
    return Recipe(ops.Add(), [steps, np.asarray(0.5 / finest)])


def _rounded(steps: Recipe, rounding: str, *multipliers: np.ndarray) -> Recipe:
    if rounding == "None":
        rounding = relay.qnn.op.current_requantize_config().rounding
    return _ties_away(steps) if rounding == "TONEAREST" else _ties_up(steps, *multipliers)


def _quantized(real: Any, scale: relay.Expr, zero_point: relay.Expr, axis: int = 0) -> Recipe:
    divisor = _scale(scale)
    if divisor.size > 1:
        divisor = _along(divisor, axis, real)
    return _stored(_ties_away(Recipe(ops.Divide(), [real, divisor])), zero_point)


def _quantize(call: relay.Call) -> Recipe:
    data, scale, zero_point = call.args
    return _quantized(data, scale, zero_point, axis_of(call.attrs.axis, data))


def _dequantize(call: relay.Call) -> Recipe:
    return Recipe(ops.Dequantize(axis_of(call.attrs.axis, call)), call.args)


def _requantize(call: relay.Call) -> Recipe:
    data, scale, zero_point, result_scale, result_zero_point = call.args
    axis, multiplier = axis_of(call.attrs.axis, data), _scale(scale) / _scale(result_scale)
    steps = _dequantized(data, multiplier, zero_point, axis)
    rounded = _rounded(steps, call.attrs.rounding, _along(multiplier, axis, data))
    return _stored(rounded, result_zero_point)


def _binary(op: Callable[[], ops.Op]) -> Translator:
    def translate(call: relay.Call) -> Recipe:
        a, b, a_scale, a_zero_point, b_scale, b_zero_point, scale, zero_point = call.args
        a_axis, b_axis = axis_of(call.attrs.lhs_axis, a), axis_of(call.attrs.rhs_axis, b)
        a_multiplier, b_multiplier = _scale(a_scale) / _scale(scale), _scale(b_scale)
        if op is not ops.Multiply:
            b_multiplier = b_multiplier / _scale(scale)
        operands = [
            _dequantized(a, a_multiplier, a_zero_point, a_axis),
            _dequantized(b, b_multiplier, b_zero_point, b_axis),
        ]
        grids = [_along(a_multiplier, a_axis, a), _along(b_multiplier, b_axis, b)]
        if op is ops.Multiply:
            grids = [grids[0] * grids[1]]
        steps = Recipe(op(), operands, shape=shape_of(call))
        return _stored(_rounded(steps, "None", *grids), zero_point)

    return translate


def _concatenate(call: relay.Call) -> Recipe:
    *lists, scale, zero_point = call.args
    require(all(isinstance(one, relay.Tuple) for one in lists), "its inputs are not listed")
    parts = []
    for part, part_scale, part_zero_point in zip(*(one.fields for one in lists), strict=True):
        multiplier = np.array(one_number(part_scale, "scale") / _scale(scale).item())
        if multiplier != 1 or one_number(part_zero_point, "zero point") != one_number(
            zero_point, "zero point"
        ):
            steps = _rounded(_dequantized(part, multiplier, part_zero_point), "None", multiplier)
            part = _stored(steps, zero_point, call.checked_type.dtype)
        parts.append(part)
    return Recipe(ops.Concat(axis_of(call.attrs.axis, call)), parts)


def through_floats(call: relay.Call, apply: Callable[[Recipe], Recipe]) -> Recipe:
    data, scale, zero_point, result_scale, result_zero_point = call.args
    require(
        _scale(scale).size == _scale(result_scale).size == 1,
        "its scale is not one number",
        Cause.QUANTIZATION,
    )
    real = apply(_dequantized(data, _scale(scale), zero_point))
    real.shape = shape_of(call)
    return _quantized(real, result_scale, result_zero_point)


def _unary(op: Callable[[relay.Call], ops.Op]) -> Translator:
    return lambda call: through_floats(call, lambda real: Recipe(op(call), [real]))


def _hardswish(real: Recipe) -> Recipe:
    gate = Recipe(ops.Add(), [Recipe(ops.Divide(), [real, np.array(6.0)]), np.array(0.5)])
    return Recipe(ops.Multiply(), [real, Recipe(ops.Clip(0, 1), [gate])])


def _with_zero_points(translate: Callable[..., Recipe]) -> Translator:
    def with_zero_points(call: relay.Call) -> Recipe:
        of_weights = constant_of(call.args[3], "weights' zero point")
        return translate(
            call,
            zero_point=one_number(call.args[2], "zero point"),
            weight_zero_point=of_weights.item() if of_weights.size == 1 else of_weights,
        )

    return with_zero_points


TRANSLATORS: dict[str, Translator] = {
    "qnn.conv2d": _with_zero_points(convolutions.conv2d),
    "qnn.conv2d_transpose": _with_zero_points(convolutions.conv2d_transpose),
    "qnn.dense": _with_zero_points(convolutions.dense),
    "qnn.quantize": _quantize,
    "qnn.dequantize": _dequantize,
    "qnn.requantize": _requantize,
    "qnn.add": _binary(ops.Add),
    "qnn.subtract": _binary(ops.Subtract),
    "qnn.mul": _binary(ops.Multiply),
    "qnn.concatenate": _concatenate,
    "qnn.sigmoid": _unary(lambda call: ops.Sigmoid()),
    "qnn.tanh": _unary(lambda call: ops.Tanh()),
    "qnn.leaky_relu": _unary(lambda call: ops.LeakyRelu(float(call.attrs.alpha))),
    "qnn.softmax": _unary(lambda call: ops.Softmax(axis_of(call.attrs.axis, call))),
    "qnn.hardswish": lambda call: through_floats(call, _hardswish),
}
