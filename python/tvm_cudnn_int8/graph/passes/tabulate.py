"""Replaces a costly function of one byte with a table.

    scale, round, save, scale, sigmoid, scale, round, scale, multiply by saved, round, shift
    scale, look up

That is SiLU as onnxruntime quantizes it. The table keeps each rounding.
"""

from __future__ import annotations

import numpy as np

from ..ir.layers import BYTE_RANGES, FLOATS, Layer, LayerGraph
from ..ir.steps import (
    Affine,
    Clamp,
    IntegerLookup,
    LeakyRelu,
    MultiplySaved,
    Round,
    Save,
    Sigmoid,
    Step,
    Tanh,
)


def _evaluate(step: Step, values: np.ndarray, saved: np.ndarray | None) -> np.ndarray | None:
    """None if the step needs more than the value."""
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
        case Save():
            return values
        case MultiplySaved(zero_point) if saved is not None:
            return values * (saved - zero_point)
    return None


def _lookup(rounding: Round, values: np.ndarray) -> list[Step] | None:
    """The steps that give `values` for the rounding's results, if a table of bytes can."""
    if not np.array_equal(values, np.rint(values)):
        return None
    for shift in (0, values.min()):
        for dtype, (low, high) in BYTE_RANGES.items():
            if low <= values.min() - shift and values.max() - shift <= high:
                lookup = IntegerLookup(rounding.low, rounding.high, (values - shift).astype(dtype))
                return [lookup, Affine(bias=float(shift))] if shift else [lookup]
    return None


def _tabulated(steps: list[Step], first: int) -> list[Step]:
    """With a table for the longest run that starts at `first`, if one pays."""
    rounding = steps[first]
    if not isinstance(rounding, Round) or rounding.high - rounding.low > 255:
        return steps
    values = np.arange(rounding.low, rounding.high + 1, dtype=np.float64)
    saved, is_costly, shortest = None, False, steps
    for index, step in enumerate(steps[first + 1 :], first + 1):
        if (result := _evaluate(step, values, saved)) is None:
            break
        if isinstance(step, Save | MultiplySaved):
            saved = values if isinstance(step, Save) else None
        values = result
        is_costly |= isinstance(step, Sigmoid | Tanh | MultiplySaved)
        if is_costly and saved is None and (lookup := _lookup(rounding, values)):
            shortest = [*steps[:first], *lookup, *steps[index + 1 :]]
    return shortest


def _may_meet_nan(layer: Layer) -> bool:
    """A table would read it as 0, where a rounding gives the lowest step."""
    return any(tensor.dtype in FLOATS for tensor in layer.reads())


def tabulate(graph: LayerGraph) -> None:
    for layer in graph.layers:
        if _may_meet_nan(layer):
            continue
        first = 0
        while first < len(layer.epilogue):
            layer.epilogue = _tabulated(layer.epilogue, first)
            first += 1
