"""Lets a layer that has views do the move before it, and attention the move after it too.

t -> move -> u -> attention -> v -> move -> y
t -> attention -> y
"""

from __future__ import annotations

import dataclasses
from typing import cast

import numpy as np

from ...ir.decline import Decline
from ...ir.factoring import as_view, places_of
from ...ir.layers import Attention, Layer, LayerGraph, LayerOp, Part, Pointwise, ViewOp
from ...ir.places import Places
from ...ir.views import View
from .flow import Flow, is_same_everywhere, sole_part


def view_through(view: View, part: Part) -> View | None:
    """The same elements, if those of the view's tensor lie at the part's places."""
    try:
        places = places_of(view).through(part.places, view.tensor)
    except Decline:
        return None
    return as_view(part.tensor, places, view.zero_point, view.scale)


def _read_sources(layer: Layer, op: ViewOp, flow: Flow) -> None:
    def earlier(view: View) -> View:
        writer = flow.writer.get(view.tensor)
        part = sole_part(writer)
        if not writer or not part or writer.epilogue or part.tensor.dtype != view.tensor.dtype:
            return view
        return view_through(view, part) or view

    views = tuple(map(earlier, op.views))
    layer.op = cast(LayerOp, dataclasses.replace(op, views=views))
    layer.input = views[0].tensor


def _write_in_place(layer: Layer, op: Attention, flow: Flow) -> None:
    old, moves = layer.output, flow.moves_from(layer.output)
    part = sole_part(moves[0]) if len(moves) == 1 else None
    if not part or part.places.size != old.pixels * old.channels or not is_same_everywhere(layer):
        return
    if old.is_open:
        return
    goes_to = np.full(part.places.size, -1, np.int32)
    goes_to[part.places.flat(old).ravel()] = np.arange(len(goes_to))
    if goes_to.min() < 0:
        return
    new = moves[0].output.like(old.dtype)
    places = Places.from_flat(goes_to.reshape(old.pixels, old.channels), new)
    if result := view_through(dataclasses.replace(op.result, tensor=old), Part(new, places)):
        layer.op, layer.output = dataclasses.replace(op, result=result), new
        moves[0].op, moves[0].input = Pointwise(), new


def absorb_into_views(graph: LayerGraph) -> None:
    flow = Flow(graph)
    for layer in graph.layers:
        if isinstance(layer.op, ViewOp):
            _read_sources(layer, layer.op, flow)
    flow = Flow(graph)
    for layer in graph.layers:
        if isinstance(layer.op, Attention):
            _write_in_place(layer, layer.op, flow)
