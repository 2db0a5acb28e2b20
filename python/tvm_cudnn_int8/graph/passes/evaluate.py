"""Runs steps on sample values in float64, for passes that replace them by what they compute."""

from __future__ import annotations

import numpy as np

from ..ir.functions import FUNCTIONS, JUMPING, OPERATORS
from ..ir.steps import (
    Affine,
    Clamp,
    CombineConstant,
    CombineSaved,
    Function,
    LeakyRelu,
    MultiplySaved,
    Operator,
    Round,
    Save,
    Sigmoid,
    Step,
    Tanh,
)
from .registers import registers_read

Registers = dict[int, np.ndarray]


def _as_seen_by(name: str, values: np.ndarray) -> np.ndarray:
    """10 * 0.1 is 1 in float32, and a step that jumps there must see that."""
    return values.astype(np.float32).astype(np.float64) if name in JUMPING else values


def _combined(
    operator: Operator, values: np.ndarray, other: np.ndarray, saved: Registers
) -> np.ndarray | None:
    a, b = (_as_seen_by(operator.name, x) for x in (values, other))
    a, b = (b, a) if operator.swapped else (a, b)
    if operator.condition is not None:
        return np.where(saved[operator.condition] != 0, a, b)
    if operator.integer and operator.name != "replace":
        return None
    return OPERATORS[operator.name](a, b).astype(np.float64)


@np.errstate(all="ignore")
def evaluate(step: Step, values: np.ndarray, saved: Registers) -> np.ndarray | None:
    """None if the step needs more than the value and the registers, to which it may add."""
    if not saved.keys() >= set(registers_read(step)):
        return None
    match step:
        case Affine(scale, bias) if np.ndim(scale) == np.ndim(bias) == 0:
            return values * scale + bias
        case Clamp(low, high):
            return values.clip(low, high)
        case Round(low, high):
            return np.rint(values).clip(low, high)
        case LeakyRelu(scale):
            return np.where(values < 0, values * scale, values)
        case Sigmoid():
            return (1 + np.tanh(values / 2)) / 2
        case Tanh():
            return np.tanh(values)
        case Function(name):
            return FUNCTIONS[name](_as_seen_by(name, values))
        case Save(register):
            saved[register] = values
            return values
        case MultiplySaved(zero_point, register):
            return values * (saved[register] - zero_point)
        case CombineConstant(operator, constant) if np.ndim(constant) == 0:
            return _combined(operator, values, np.asarray(constant, np.float64), saved)
        case CombineSaved(operator, register, scale, zero_point):
            return _combined(operator, values, (saved[register] - zero_point) * scale, saved)
    return None
