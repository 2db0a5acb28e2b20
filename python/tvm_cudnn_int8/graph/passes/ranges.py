"""What is known of the value at each step of an epilogue."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..layers import INTEGER_RANGES, AveragePool, Conv, Interpolate, Layer, Softmax
from ..steps import (
    Affine,
    Clamp,
    IntegerAddTensor,
    IntegerAffine,
    IntegerClamp,
    IntegerShift,
    Round,
    RoundAway,
    Save,
    Step,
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


def within(value: float, step: Clamp | Round | IntegerClamp) -> float:
    return min(max(value, step.low), step.high)


def _in_int32(low: float, high: float) -> Known:
    known = Known(low, high, True)
    return known if known.integers_within(ANY_INT32.low, ANY_INT32.high) else ANY_INT32


def _after_integer_step(step: Step, known: Known) -> Known | None:
    if not known.integers_within(ANY_INT32.low, ANY_INT32.high):
        known = ANY_INT32
    if isinstance(step, IntegerAffine):
        ends = [np.multiply(step.scale, float(end)) + step.bias for end in (known.low, known.high)]
        return _in_int32(float(np.min(ends)), float(np.max(ends)))
    if isinstance(step, IntegerAddTensor):
        ends = [(end - step.zero_point) * step.scale for end in INTEGER_RANGES[step.tensor.dtype]]
        return _in_int32(known.low + min(ends), known.high + max(ends))
    if isinstance(step, IntegerShift):
        return Known(int(known.low) >> step.bits, int(known.high) >> step.bits, True)
    if isinstance(step, IntegerClamp):
        return Known(within(known.low, step), within(known.high, step), True)
    return Known(step.low, step.low + 255, True) if isinstance(step, Wrap) else None


def after(step: Step, known: Known) -> Known:
    if isinstance(step, Round):
        return Known(step.low, step.high, True)
    if isinstance(step, Affine) and is_integer_shift(step) and known.is_integer:
        return Known(known.low + np.min(step.bias), known.high + np.max(step.bias), True)
    if isinstance(step, Clamp):
        whole = all(math.isinf(end) or end % 1 == 0 for end in (step.low, step.high))
        return Known(within(known.low, step), within(known.high, step), known.is_integer and whole)
    if isinstance(step, RoundAway | Truncate):
        return Known(float(np.floor(known.low)), float(np.ceil(known.high)), True)
    if isinstance(step, Save):
        return known
    return _after_integer_step(step, known) or Known()


def at_start(layer: Layer) -> Known:
    dtype = layer.input.dtype
    if isinstance(layer.op, AveragePool | Interpolate | Softmax) or dtype not in INTEGER_RANGES:
        return Known()
    return ANY_INT32 if isinstance(layer.op, Conv) else Known(*INTEGER_RANGES[dtype], True)
