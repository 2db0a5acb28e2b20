"""Hands the epilogues of moves to the layer before them, so that they copy bytes, or nothing.

dense -> floats -> move [quantize q], move [quantize k], move [quantize v]
dense [quantize by channel] -> bytes -> move, move, move
"""

from __future__ import annotations

import functools

import numpy as np

from ...ir.layers import Join, Layer, LayerGraph, Move, Normalize, Part, Pointwise, ViewOp
from ...ir.places import Places
from ...ir.steps import Step, map_channels
from ...ir.symbolic.expr import is_fixed, typical
from ...ir.tensors import Tensor
from ..fuse import extended
from .flow import Flow, is_same_everywhere, is_slice, move_of, operands, set_move, sole_part, width
from .merging import merged_by_channel


def _channel_pairs(places: Places, result: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Channels of the source, and those of the result that they go to."""
    matrix = places.reshape((result.pixels, result.channels))
    inside = matrix.inside
    if matrix.channel.shape[0] == 1:
        inside = np.atleast_2d(inside.any(0))
    source, target, inside = np.broadcast_arrays(matrix.channel, np.arange(result.channels), inside)
    return source[inside], target[inside]


def _steps_before(layer: Layer, source: Tensor) -> tuple[list[Step], np.ndarray] | None:
    """The move's epilogue for the channels of a source, and which of them it reads."""
    parts = [places for tensor, places in move_of(layer).parts if tensor is source]
    if not is_fixed(source.channels, layer.output.channels):  # so all count as one
        used = np.ones(source.channels if is_fixed(source.channels) else 1, bool)
        return (layer.epilogue, used) if is_same_everywhere(layer) else None
    used = np.zeros(source.channels, bool)
    if is_same_everywhere(layer):
        for places in parts:
            used[places.channel] = True
        return layer.epilogue, used
    pairs = [_channel_pairs(places, layer.output) for places in parts]
    own, target = map(np.concatenate, zip(*pairs, strict=True))
    used[own], goes_to = True, np.zeros(source.channels, np.int64)
    goes_to[own] = target
    fits = True

    def moved(values: np.ndarray) -> np.ndarray:
        nonlocal fits
        fits = fits and np.array_equal(values[goes_to][own], values[target])
        return values[goes_to]

    steps = [map_channels(step, moved) for step in layer.epilogue]
    return (steps, used) if fits else None


def _pays(layer: Layer, flow: Flow) -> bool:
    if layer.output.storage != "arena" or operands(layer) or move_of(layer).has_fill():
        return False
    growth = width(layer.output) - width(layer.input)
    may_vanish = all(isinstance(one.op, ViewOp | Move) for one in flow.readers[layer.output])
    writer = flow.writer.get(layer.input)
    is_gain = growth == 0 and writer is not None and isinstance(writer.op, Normalize)
    return growth < 0 or may_vanish or is_gain or is_slice(layer)


def _longer_writer(source: Tensor, flow: Flow) -> Layer | None:
    """The source's writer, with the epilogues of all its readers."""
    writer, moves = flow.writer.get(source), flow.moves_from(source)
    if not writer or (isinstance(writer.op, Join | Move) and not writer.epilogue):
        return None
    found = [before for layer in moves if (before := _steps_before(layer, source))]
    if len(found) < len(moves):
        return None
    steps = merged_by_channel([steps for steps, _ in found], [used for _, used in found])
    return None if steps is None else extended(writer, steps, source.like(moves[0].output.dtype))


def _siblings(layer: Layer, flow: Flow) -> list[Layer]:
    """The moves that share sources with it, if nothing else reads those."""
    found = [layer]
    for move in found:
        for source in move.sources():
            if not (readers := flow.moves_from(source)):
                return []
            found += [reader for reader in readers if reader not in found]
    return found


def _before_broadcast(layer: Layer, flow: Flow) -> list[Layer]:
    """A view can repeat elements by itself, so only the few need the epilogue."""
    part, result = sole_part(layer), layer.output
    if not part or not layer.epilogue or operands(layer) or part.tensor.storage == "constant":
        return [layer]
    source, readers = part.tensor, flow.readers[result]
    grows = typical(source.pixels * source.channels) < typical(part.places.size)
    if not (grows and readers and all(isinstance(reader.op, ViewOp) for reader in readers)):
        return [layer]
    if not (before := _steps_before(layer, source)):
        return [layer]
    few = source.like(result.dtype)
    move = Layer(layer.name, Move((Part(few, part.places),)), few, result)
    return [Layer(layer.name, Pointwise(), source, few, before[0]), move]


def narrow_moves(graph: LayerGraph) -> None:
    flow = Flow(graph)
    # From the end, so that a move passes on what it is handed.
    for layer in reversed(graph.layers):
        if not isinstance(layer.op, Move) or not layer.epilogue:
            continue
        moves = _siblings(layer, flow)
        dtypes = {move.output.dtype for move in moves}
        if len(dtypes) != 1 or not all(map(functools.partial(_pays, flow=flow), moves)):
            continue
        sources = dict.fromkeys(source for move in moves for source in move.sources())
        longer = {old: writer for old in sources if (writer := _longer_writer(old, flow))}
        if len(longer) < len(sources):
            continue
        for old, new in longer.items():
            flow.writer[old].epilogue, flow.writer[old].output = new.epilogue, new.output
        for move in moves:
            move.epilogue = []
            move.redirect({old: new.output for old, new in longer.items()})
            set_move(move, move_of(move))
        flow = Flow(graph)
    graph.layers = [new for old in graph.layers for new in _before_broadcast(old, flow)]
