"""Moves a convolution's zero points into its bias, which saves instructions on every output.

    conv of (x - 3), scale and bias, round(-120, 135), add -8
    conv of x, scale and bias, round(-128, 127)

What is folded depends only on the convolution and its rounding, never on the steps after those. So
a quantized tensor has the same bits whether it is stored or stays inside a layer.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ..ir.layers import BYTE_RANGES, Conv, Layer, LayerGraph
from ..ir.steps import MAX_STEPS, AddTensor, Affine, Round, Step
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


def _fold_output(scaling: Affine, rounding: Round, rest: list[Step]) -> list[Step]:
    """To int8's own range, which a conversion clamps to. That of uint8 is as good."""
    shift = -128 - rounding.low
    if rounding.high + shift != 127 or rounding.low == 0 or abs(shift) > _LARGEST_SHIFT:
        return [scaling, rounding, *rest]
    back: np.ndarray | float = -shift
    if rest and isinstance(rest[0], Affine) and is_integer_shift(rest[0]):
        back, rest = back + rest[0].bias, rest[1:]
    undoing = [Affine(bias=back)] if np.any(back) else []
    return [Affine(scaling.scale, scaling.bias + shift), Round(-128, 127), *undoing, *rest]


def _fold(layer: Layer, conv: Conv, scaling: Affine) -> None:
    rest = layer.epilogue[1:]
    first = next((step for step in rest if not isinstance(step, AddTensor)), None)
    if not isinstance(first, Round) or _makes_ties(scaling.scale):
        return
    layer.op, scaling = _fold_input(conv, scaling)
    layer.epilogue = [scaling, *rest]
    # Where the sum is 0, a skip alone may make ties.
    if first is rest[0] and len(layer.epilogue) < MAX_STEPS:
        layer.epilogue = _fold_output(scaling, first, rest[1:])


def fold_zero_points(graph: LayerGraph) -> None:
    for layer in graph.layers:
        match layer.op, layer.epilogue:
            case Conv() as conv, [Affine() as scaling, *_] if layer.input.dtype in BYTE_RANGES:
                _fold(layer, conv, scaling)
