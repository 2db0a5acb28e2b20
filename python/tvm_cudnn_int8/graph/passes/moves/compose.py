"""Makes one move of two, where fusing has removed what stood between them.

t -> move [f] -> u -> move [g] -> y
t -> move [f, g] -> y
"""

from __future__ import annotations

import dataclasses

from ...ir.layers import Layer, LayerGraph, Move, Part
from ...ir.views import MAX_VIEWS
from ..fuse import extended
from .flow import Flow, is_same_everywhere, move_of, operands, set_move, sole_part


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
    parts += [Part(source, part.places.through(at, part.tensor)) for source, at in inner.parts]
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


def compose_moves(graph: LayerGraph) -> None:
    flow = Flow(graph)
    for layer in graph.layers:
        if isinstance(layer.op, Move):
            _compose(layer, flow)
