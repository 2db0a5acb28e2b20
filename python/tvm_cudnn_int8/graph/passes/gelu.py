"""Finds GELU in an epilogue by what the steps compute, so that its spelling does not matter.

    save, scale, erf, add 1, multiply by saved, scale
    gelu

Only smooth steps count: two smooth formulas this short that agree at every probe are the same.
"""

from __future__ import annotations

import math

import numpy as np

from ..ir.functions import FUNCTIONS
from ..ir.steps import (
    Affine,
    CombineSaved,
    Function,
    MultiplySaved,
    RoundFloat16,
    Save,
    Sigmoid,
    Step,
    Tanh,
)
from .evaluate import Registers, evaluate
from .registers import live_registers

_NEAR, _FAR = 1e-4, 1e9
_PROBES = np.linspace(-9, 9, 145)
_TOLERANCE = 1e-7  # allows for constants in float32


def _is_curve(step: Step) -> bool:
    return isinstance(step, Tanh | Sigmoid) or step == Function("erf")


def _is_smooth(step: Step) -> bool:
    if isinstance(step, CombineSaved):
        return step.operator.name in ("replace", "add", "subtract")
    return isinstance(step, Affine | Save | MultiplySaved | RoundFloat16) or _is_curve(step)


def _results(steps: list[Step], values: np.ndarray) -> np.ndarray:
    saved: Registers = {}
    for step in steps:
        if not isinstance(step, RoundFloat16):
            result = evaluate(step, values, saved)
            values = values * np.nan if result is None else result
    return values


def _snapped(factor: float) -> float:
    return 1.0 if abs(factor - 1) < _TOLERANCE else factor


@np.errstate(all="ignore")
def _as_gelu(steps: list[Step]) -> list[Step] | None:
    """If they compute a * gelu(b * v). Its slope far out is ab, and its bend at 0 goes with abb."""
    far, above, below = _results(steps, np.array([_FAR, _NEAR, -_NEAR]))
    slope = far / _FAR
    inner = (above + below) / _NEAR**2 / (slope * math.sqrt(2 / math.pi))
    if not 0 < inner < math.inf:
        return None
    outer = slope / inner
    results = _results(steps, _PROBES / inner) / outer
    for name in ("gelu", "gelu_tanh"):
        if np.allclose(results, FUNCTIONS[name](_PROBES), _TOLERANCE, _TOLERANCE):
            return [Affine(_snapped(float(inner))), Function(name), Affine(_snapped(float(outer)))]
    return None


def with_gelu(steps: list[Step]) -> list[Step]:
    for first, step in enumerate(steps):
        if not isinstance(step, Save):
            continue
        for end in range(first + 1, len(steps) + 1):
            if not _is_smooth(steps[end - 1]):
                break
            run, rest = steps[first:end], steps[end:]
            saves = {step.register for step in run if isinstance(step, Save)}
            is_whole = any(map(_is_curve, run)) and not saves & live_registers(rest)
            if is_whole and (gelu := _as_gelu(run)):
                return with_gelu([*steps[:first], *gelu, *rest])
    return steps
