"""Normalizes and quantizes bytes with one multiply-add, if that gives the same for all 256 of them.

divide by 255, subtract mean, divide by std, scale, round
scale and bias, round
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.layers import BYTE_RANGES, YIELDS, Layer, LayerGraph, Yields
from ..ir.steps import Affine, CombineConstant, Operator, Round, RoundFloat16, Step

_DIVIDE, _SUBTRACT = Operator("divide"), Operator("subtract")


def _as_affine(step: Step) -> Affine | None:
    if isinstance(step, CombineConstant) and step.operator == _DIVIDE:
        return Affine(1 / np.asarray(step.constant, np.float64))
    if isinstance(step, CombineConstant) and step.operator == _SUBTRACT:
        return Affine(bias=-step.constant)
    return step if isinstance(step, Affine) else None


def _in_float32(values: np.ndarray, steps: Sequence[Step]) -> np.ndarray:
    for step in steps:
        if isinstance(step, Affine):  # float64 holds the product exactly, as fma does
            scale, bias = (np.asarray(x, np.float32) for x in (step.scale, step.bias))
            values = (values.astype(np.float64) * scale + bias).astype(np.float32)
        elif isinstance(step, CombineConstant):
            operation = np.divide if step.operator == _DIVIDE else np.subtract
            values = operation(values, np.asarray(step.constant, np.float32))
        elif isinstance(step, Round):
            values = np.rint(values).clip(step.low, step.high)
        else:
            values = values.astype(np.float16)
    return values


def _merge(layer: Layer) -> None:
    scale, bias, count = np.array(1.0), np.array(0.0), 0
    while count < len(layer.epilogue) and (step := _as_affine(layer.epilogue[count])):
        scale, bias, count = scale * step.scale, bias * step.scale + step.bias, count + 1
    exact, rest = layer.epilogue[:count], layer.epilogue[count:]
    stores_half = not rest and layer.output.dtype == "float16"
    rounding = RoundFloat16() if stores_half else next(iter(rest), None)
    if all(isinstance(one, Affine) for one in exact) or not isinstance(
        rounding, Round | RoundFloat16
    ):
        return
    merged = Affine(*(x if x.ndim else float(x) for x in (scale, bias)))
    low, high = BYTE_RANGES[layer.input.dtype]
    every_byte = np.arange(low, high + 1, dtype=np.float32)[:, None]
    wanted, got = (_in_float32(every_byte, [*steps, rounding]) for steps in (exact, [merged]))
    if np.array_equal(wanted, got):
        layer.epilogue = [merged, *rest]


@np.errstate(all="ignore")
def merge_normalization(graph: LayerGraph) -> None:
    for layer in graph.layers:
        if layer.input.dtype in BYTE_RANGES and YIELDS[type(layer.op)] is Yields.INPUT_VALUES:
            _merge(layer)
