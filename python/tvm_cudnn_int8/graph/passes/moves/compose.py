"""Makes one move of two, where fusing has removed what stood between them.

t -> move [f] -> u -> move [g] -> y
t -> move [f, g] -> y
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ...ir.decline import Decline
from ...ir.layers import Join, Layer, LayerGraph, Move, Part
from ...ir.places import Places
from ...ir.views import MAX_VIEWS
from ..fuse import extended
from .flow import Flow, is_same_everywhere, is_slice, move_of, operands, set_move, sole_part


def _through(move: Move, part: Part, inner: Move) -> Move | None:
    """The move, with that part taken from where `inner` takes it."""
    fill = move.fill
    if inner.has_fill():
        if inner.fill != fill and move.has_fill():
            return None
        fill = inner.fill
    parts = [other for other in move.parts if other is not part]
    if len(parts) + len(inner.parts) > MAX_VIEWS:
        return None
    try:
        parts += [Part(source, part.places.through(at, part.tensor)) for source, at in inner.parts]
    except Decline:
        return None
    return Move(tuple(parts), fill).trimmed()


def _compose(layer: Layer, flow: Flow) -> None:
    move = move_of(layer)
    for part in move.parts:
        before = flow.writer.get(part.tensor)
        if not before or not isinstance(before.op, Move):
            continue
        if not before.epilogue and before.input.dtype == before.output.dtype:
            move = _through(move, part, before.op) or move
        elif (
            sole_part(layer)
            and is_same_everywhere(before)
            and flow.readers[part.tensor] == [layer]
            and part.tensor not in operands(layer)
            and (both := _through(move, part, before.op))
            and (
                fused := extended(
                    dataclasses.replace(before, op=both), layer.epilogue, layer.output
                )
            )
        ):
            move, layer.epilogue = both, fused.epilogue
    set_move(layer, move)


def _is_copied_anyway(layer: Layer, flow: Flow) -> bool:
    """Whether it joins what moves wrote, only to copy it to a port."""
    if not isinstance(layer.op, Join) or layer.output.storage == "arena":
        return False
    writers = filter(None, map(flow.writer.get, layer.sources()))
    has_move = any(isinstance(one.op, Move) and not is_slice(one) for one in writers)
    return has_move and len(layer.sources()) <= MAX_VIEWS


def _join_as_move(layer: Layer) -> Move:
    parts, channels = [], np.arange(layer.output.channels)
    for source in layer.sources():
        own = np.where((channels >= 0) & (channels < source.channels), channels, -1)
        parts.append(Part(source, Places.of(source).take(own, 1)))
        channels = channels - source.channels
    return Move(tuple(parts))


def compose_moves(graph: LayerGraph) -> None:
    flow = Flow(graph)
    for layer in graph.layers:
        if _is_copied_anyway(layer, flow):
            layer.op = _join_as_move(layer)
        if isinstance(layer.op, Move):
            _compose(layer, flow)
