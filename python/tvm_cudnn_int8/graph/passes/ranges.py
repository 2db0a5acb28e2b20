"""What is known of the value at each step of an epilogue."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from typing_extensions import assert_never

from ..ir.functions import COMPARISONS
from ..ir.layers import INTEGER_RANGES, YIELDS, Layer, Yields
from ..ir.steps import (
    AddTensor,
    Affine,
    Clamp,
    CombineStep,
    Function,
    IntegerAddTensor,
    IntegerAffine,
    IntegerClamp,
    IntegerLookup,
    IntegerShift,
    IntegerStep,
    LeakyRelu,
    MultiplySaved,
    MultiplyTensor,
    Round,
    RoundAway,
    RoundFloat16,
    Save,
    Sigmoid,
    Step,
    Tanh,
    Truncate,
    Wrap,
)


@dataclass(frozen=True)
class Known:
    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False

    def integers_within(self, low: float, high: float) -> bool:
        return self.is_integer and low <= self.low and self.high <= high

    @property
    def is_exact_in_float32(self) -> bool:
        return self.integers_within(-(2**24), 2**24)


ANY_INT32 = Known(*INTEGER_RANGES["int32"], True)


def is_one(scale: np.ndarray | float) -> bool:
    """Allows for the float64 error of s * (1 / s), which is far below one float32 step."""
    return np.ndim(scale) == 0 and abs(float(scale) - 1) < 1e-12


def is_integer_shift(step: Step) -> bool:
    return isinstance(step, Affine) and is_one(step.scale) and not np.any(np.mod(step.bias, 1))


def may_overflow(step: Step) -> bool:
    """Whether it can make an infinity or a NaN of a modest number."""
    if isinstance(step, CombineStep):
        return step.operator.name != "prelu"
    return isinstance(step, Function) and step.name not in ("gelu", "gelu_tanh")


def within(value: float, step: Clamp | Round | IntegerClamp) -> float:
    return min(max(value, step.low), step.high)


def _in_int32(low: float, high: float) -> Known:
    known = Known(low, high, True)
    return known if known.integers_within(ANY_INT32.low, ANY_INT32.high) else ANY_INT32


def _after_integer_step(step: IntegerStep, known: Known) -> Known:
    if not known.integers_within(ANY_INT32.low, ANY_INT32.high):
        known = ANY_INT32
    match step:
        case IntegerAffine(scale, bias):
            ends = [np.multiply(scale, float(end)) + bias for end in (known.low, known.high)]
            return _in_int32(float(np.min(ends)), float(np.max(ends)))
        case IntegerAddTensor(tensor, scale, zero_point):
            ends = [(end - zero_point) * scale for end in INTEGER_RANGES[tensor.dtype]]
            return _in_int32(known.low + min(ends), known.high + max(ends))
        case IntegerShift(bits):
            return Known(int(known.low) >> bits, int(known.high) >> bits, True)
        case IntegerClamp():
            return Known(within(known.low, step), within(known.high, step), True)
        case Wrap(low):
            return Known(low, low + 255, True)
        case IntegerLookup():
            return Known()
    assert_never(step)


def after(step: Step, known: Known) -> Known:
    """It names every kind of step, so that mypy reports one that is left out."""
    if isinstance(step, IntegerStep):
        return _after_integer_step(step, known)
    if isinstance(step, CombineStep):
        if step.operator.name in COMPARISONS:
            return Known(0, 1, True)
        return ANY_INT32 if step.operator.integer else Known()
    match step:
        case Round(low, high):
            return Known(low, high, True)
        case Affine(bias=bias) if is_integer_shift(step) and known.is_integer:
            return Known(known.low + np.min(bias), known.high + np.max(bias), True)
        case Clamp():
            whole = all(math.isinf(end) or end % 1 == 0 for end in (step.low, step.high))
            return Known(
                within(known.low, step), within(known.high, step), known.is_integer and whole
            )
        case RoundAway() | Truncate():
            return Known(float(np.floor(known.low)), float(np.ceil(known.high)), True)
        case Save():
            return known
        case Affine() | AddTensor() | MultiplyTensor() | MultiplySaved():
            return Known()
        case LeakyRelu() | Sigmoid() | Tanh() | Function() | RoundFloat16():
            return Known()
    assert_never(step)


def at_start(layer: Layer) -> Known:
    if layer.input.dtype not in INTEGER_RANGES:
        return Known()
    yields = YIELDS[type(layer.op)]
    match yields:
        case Yields.INPUT_VALUES:
            return Known(*INTEGER_RANGES[layer.input.dtype], True)
        case Yields.SUMS:
            return ANY_INT32
        case Yields.FRACTIONS:
            return Known()
    assert_never(yields)
