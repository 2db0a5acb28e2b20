"""Moves a convolution's zero points into its bias, which saves instructions on every output.

    conv of (x - 3), scale and bias, round(-120, 135), add -8
    conv of x, scale and bias, round(-128, 127)

A table then starts at 0, so that one conversion to a byte gives its index.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ..ir.layers import BYTE_RANGES, Conv, Layer, LayerGraph
from ..ir.steps import AddTensor, Affine, IntegerLookup, Round, Step
from .ranges import is_integer_shift

# In levels. float32 holds a bias of this size to 2**-15 of a level.
_LARGEST_SHIFT = 512


def _makes_ties(scale: np.ndarray | float) -> bool:
    """With such scales as 1/2 or 3/64, ties must go to even before a zero point is added."""
    fraction = np.frexp(scale)[0] * 32
    return bool(np.isclose(fraction, np.rint(fraction), rtol=2**-22, atol=0).any())


def _fold_input(conv: Conv, scaling: Affine) -> tuple[Conv, Affine]:
    """Padding holds the zero point, so a convolution that pads keeps its own."""
    pads = (pad for x in (conv.window.y, conv.window.x) for pad in (x.pad_before, x.pad_after))
    if not isinstance(conv.weights, np.ndarray) or any(pad != 0 for pad in pads):
        return conv, scaling
    sums = conv.zero_point * conv.weights.sum(axis=(1, 2, 3), dtype=np.float64)
    shift = sums * np.asarray(scaling.scale, np.float32)
    if not 0 < np.abs(shift).max() <= _LARGEST_SHIFT:
        return conv, scaling
    return dataclasses.replace(conv, zero_point=0), Affine(scaling.scale, scaling.bias - shift)


def _without_shift(steps: list[Step]) -> tuple[int, list[Step]]:
    """What to add to the value before these steps, and the steps that then give the same."""
    match steps:
        case [Round(low, high), Affine(bias=bias) as step] if is_integer_shift(step):
            if np.ndim(bias) == 0:
                return int(bias), [Round(low + int(bias), high + int(bias))]
        case [IntegerLookup(low, _, table), *rest]:
            return -low, [
                IntegerLookup(0, 255, np.pad(table, (0, 256 - len(table)), "edge")),
                *rest,
            ]
    return 0, steps


def _fold(layer: Layer, conv: Conv, scaling: Affine) -> None:
    rest = layer.epilogue[1:]
    count = next((i for i, step in enumerate(rest) if not isinstance(step, AddTensor)), len(rest))
    skips, rest = rest[:count], rest[count:]
    if not rest or not isinstance(rest[0], Round | IntegerLookup) or _makes_ties(scaling.scale):
        return
    layer.op, scaling = _fold_input(conv, scaling)
    shift, shifted = _without_shift(rest)
    # Where the sum is 0, a skip alone may make ties.
    if not skips and abs(shift) <= _LARGEST_SHIFT:
        scaling, rest = Affine(scaling.scale, scaling.bias + shift), shifted
    layer.epilogue = [scaling, *skips, *rest]


def fold_zero_points(graph: LayerGraph) -> None:
    for layer in graph.layers:
        match layer.op, layer.epilogue:
            case Conv() as conv, [Affine() as scaling, *_] if layer.input.dtype in BYTE_RANGES:
                _fold(layer, conv, scaling)
