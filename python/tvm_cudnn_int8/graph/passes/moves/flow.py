"""What the rewrites of moves ask about a layer graph."""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import numpy as np

from ...ir.layers import Conv, Layer, LayerGraph, Move, Part, Pointwise
from ...ir.steps import TensorStep
from ...ir.symbolic.arrays import arange
from ...ir.tensors import Tensor


class Flow:
    def __init__(self, graph: LayerGraph) -> None:
        self.writer = {layer.output: layer for layer in graph.layers}
        self.readers: dict[Tensor, list[Layer]] = defaultdict(list)
        for layer in graph.layers:
            for tensor in dict.fromkeys(layer.reads()):
                self.readers[tensor].append(layer)

    def moves_from(self, tensor: Tensor) -> list[Layer]:
        """Its readers if they all only move it, and else none."""
        readers = self.readers[tensor]
        only_move = (isinstance(r.op, Move) and tensor not in operands(r) for r in readers)
        return readers if all(only_move) else []


def move_of(layer: Layer) -> Move:
    assert isinstance(layer.op, Move)
    return layer.op


def set_move(layer: Layer, move: Move) -> None:
    """One that moves nothing becomes a pointwise layer."""
    source, places = move.parts[0]
    is_idle = source.hwc == layer.output.hwc and source.storage != "constant"
    layer.input, layer.op = source, Pointwise() if is_idle and places.is_in_order(source) else move


def operands(layer: Layer) -> list[Tensor]:
    return [step.tensor for step in layer.epilogue if isinstance(step, TensorStep)]


def is_same_everywhere(layer: Layer) -> bool:
    """Whether its epilogue is one function for all elements."""
    fields = (getattr(step, f.name) for step in layer.epilogue for f in dataclasses.fields(step))
    return not any(isinstance(f, Tensor) or (isinstance(f, np.ndarray) and f.ndim) for f in fields)


def sole_part(layer: Layer | None) -> Part | None:
    """Of a move that takes every element from one tensor."""
    if layer and isinstance(layer.op, Move) and len(layer.op.parts) == 1:
        return None if layer.op.has_fill() else layer.op.parts[0]
    return None


def picked_channels(layer: Layer | None) -> np.ndarray | None:
    """The channel that each of its own comes from, or -1, if a move leaves pixels in place."""
    if not layer or not isinstance(layer.op, Move) or len(layer.op.parts) > 1:
        return None
    source, places = layer.op.parts[0]
    if source.hwc[:2] != layer.output.hwc[:2] or source.storage != "arena":
        return None
    apart = places.by_pixel(layer.output)
    stays = apart and np.array_equal(apart[0], arange(source.pixels))
    return apart[1] if apart and stays and isinstance(apart[1], np.ndarray) else None


def is_run(channels: np.ndarray) -> bool:
    return bool(channels[0] >= 0 and (np.diff(channels) == 1).all())


def is_slice(layer: Layer) -> bool:
    """Whether a move only names neighbouring channels, which takes no copy."""
    channels = picked_channels(layer)
    return channels is not None and is_run(channels)


def width(tensor: Tensor) -> int:
    """Of an element, in bytes."""
    return np.dtype(tensor.dtype).itemsize


def plain_weights(layer: Layer | None) -> np.ndarray | None:
    """Of a convolution whose filters and channels may come in any order."""
    if layer and isinstance(op := layer.op, Conv) and op.groups == 1:
        return op.weights if isinstance(op.weights, np.ndarray) else None
    return None
