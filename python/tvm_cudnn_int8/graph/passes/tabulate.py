"""Replaces a costly function of one byte with a table.

    scale, round, save, scale, sigmoid, scale, round, scale, multiply by saved, round, shift
    scale, look up

That is SiLU as onnxruntime quantizes it. The table keeps each rounding.
"""

from __future__ import annotations

import numpy as np

from ..ir.layers import BYTE_RANGES, FLOATS, LayerGraph
from ..ir.steps import (
    Affine,
    CombineStep,
    Function,
    IntegerLookup,
    MultiplySaved,
    Round,
    Sigmoid,
    Step,
    Tanh,
)
from .evaluate import Registers, evaluate
from .ranges import may_overflow
from .registers import live_registers


def _lookup(rounding: Round, values: np.ndarray) -> list[Step] | None:
    """The steps that give `values` for the rounding's results, if a table of bytes can."""
    if not np.isfinite(values).all() or not np.array_equal(values, np.rint(values)):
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
    saved: Registers = {}
    is_costly, shortest = False, steps
    for index, step in enumerate(steps[first + 1 :], first + 1):
        if (result := evaluate(step, values, saved)) is None:
            break
        values = result
        is_costly |= isinstance(step, Sigmoid | Tanh | MultiplySaved | Function | CombineStep)
        is_whole = live_registers(steps[index + 1 :]).isdisjoint(saved)
        if is_costly and is_whole and (lookup := _lookup(rounding, values)):
            shortest = [*steps[:first], *lookup, *steps[index + 1 :]]
    return shortest


def tabulate(graph: LayerGraph) -> None:
    for layer in graph.layers:
        # A table would read a NaN as 0, where a rounding gives the lowest step.
        if any(tensor.dtype in FLOATS for tensor in layer.reads()):
            continue
        first = 0
        while first < len(layer.epilogue) and not may_overflow(layer.epilogue[first]):
            layer.epilogue = _tabulated(layer.epilogue, first)
            first += 1
