"""Makes a gather that only pads part of the window behind it.

t -> gather [zero points around t] -> u -> conv
t -> conv with padding

A max pool takes padding of its type's lowest value likewise.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ..ir.layers import (
    BYTE_RANGES,
    Axis,
    Conv,
    Gather,
    Layer,
    LayerGraph,
    MaxPool,
    Pointwise,
    Window,
)
from ..ir.steps import Affine, Clamp, Round
from ..ir.symbolic.arrays import padding_of
from ..ir.symbolic.expr import most
from ..ops.base import MAX_WINDOW
from .fuse import count_uses
from .ranges import within


def _stored_fill(gather: Layer, fill: float) -> float | None:
    """What the epilogue makes of the fill, if that is plainly the same everywhere."""
    for step in gather.epilogue:
        if isinstance(step, Affine) and np.ndim(step.scale) == np.ndim(step.bias) == 0:
            fill = float(fill * step.scale + step.bias)
        elif isinstance(step, Clamp | Round):
            fill = within(round(fill) if isinstance(step, Round) else fill, step)
        else:
            return None
    return fill


def _padded(axis: Axis, indices: np.ndarray, size: int) -> Axis | None:
    if not (widths := padding_of(indices, size)):
        return None
    before, after = axis.pad_before + widths[0], axis.pad_after + widths[1]
    fits = max(most(before), most(after)) <= MAX_WINDOW
    return dataclasses.replace(axis, pad_before=before, pad_after=after) if fits else None


def _sees_the_input(axis: Axis, size: int, count: int) -> bool:
    last_start = (count - 1) * axis.stride - axis.pad_before
    return most(axis.pad_before) < axis.size and most(last_start - size) < 0


def _window_with_padding(layer: Layer, gather: Layer) -> Window | None:
    op, pad = layer.op, gather.op
    if not isinstance(pad, Gather) or pad.phases != (1, 1) or not isinstance(op, Conv | MaxPool):
        return None
    y = _padded(op.window.y, pad.rows, gather.input.height)
    x = _padded(op.window.x, pad.columns, gather.input.width)
    if not y or not x:
        return None
    fill = _stored_fill(gather, pad.fill)
    if isinstance(op, Conv):
        return Window(y, x) if fill == op.zero_point else None
    is_lowest = layer.input.dtype in BYTE_RANGES and fill == BYTE_RANGES[layer.input.dtype][0]
    fits = all(map(_sees_the_input, (y, x), gather.input.hwc, layer.output.hwc))
    return Window(y, x) if is_lowest and fits else None


def fold_padding(graph: LayerGraph) -> None:
    uses = count_uses(graph)
    producers = {layer.output: layer for layer in graph.layers}
    layers = []
    for layer in graph.layers:
        gather = producers.get(layer.input)
        is_free = gather and (uses[layer.input] == 1 or not gather.epilogue)
        if gather and is_free and (window := _window_with_padding(layer, gather)):
            assert isinstance(layer.op, Conv | MaxPool)
            unpadded = gather.input.like(layer.input.dtype)
            layers.append(Layer(gather.name, Pointwise(), gather.input, unpadded, gather.epilogue))
            layer.input, layer.op = unpadded, dataclasses.replace(layer.op, window=window)
        layers.append(layer)
    graph.layers = layers
