"""Gives each move that is left the cheapest layers of the format that do it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools

import numpy as np

from ...ir.decline import Decline
from ...ir.factoring import as_flat_view
from ...ir.layers import (
    Gather,
    Layer,
    LayerGraph,
    LayerOp,
    Move,
    Pointwise,
    Rearrange,
    Reshape,
    Split,
)
from ...ir.open_places import OpenPlaces
from ...ir.places import Places
from ...ir.symbolic.arrays import arange
from ...ir.symbolic.expr import is_fixed
from ...ir.tensors import Tensor
from .flow import is_run


def _rows_and_columns(pixels: np.ndarray, source: Tensor, fill: float) -> Gather | None:
    """`pixels` has the result's height and width."""
    rows, columns = np.divmod(pixels, source.width)
    rows, columns = rows.max(1), np.where(pixels < 0, -1, columns).max(0)
    outside = (rows < 0)[:, None] | (columns < 0)
    if (pixels != np.where(outside, -1, rows[:, None] * source.width + columns)).any():
        return None
    return Gather(rows, columns, fill)


def _split_and_gather(layer: Layer, places: Places, fill: float) -> list[Layer] | None:
    source, result = layer.input, layer.output
    if not (apart := places.by_pixel(result)):
        return None
    pixels, channels = apart
    if isinstance(places, OpenPlaces):
        lines = places.rows_and_columns(source, result)
        gather = Gather(*lines, fill) if lines else None
    else:
        gather = _rows_and_columns(pixels.reshape(result.hwc[:2]), source, fill)
    keeps_channels = np.array_equal(channels, arange(source.channels))
    if not gather or not (keeps_channels or (is_fixed(source.channels) and is_run(channels))):
        return None
    in_place = result.hwc[:2] == source.hwc[:2] and np.array_equal(pixels, arange(pixels.size))
    if keeps_channels:
        return [dataclasses.replace(layer, op=Pointwise() if in_place else gather)]
    if source.storage != "arena":
        return None
    split = Split(int(channels[0]))
    if in_place:
        return [dataclasses.replace(layer, op=split)]
    part = source.like(channels=result.channels)
    return [
        Layer(layer.name, split, source, part),
        dataclasses.replace(layer, op=gather, input=part),
    ]


def _list_alike(first: np.ndarray, second: np.ndarray) -> bool:
    spots = np.linspace(0, first.size - 1, 61).astype(np.int64)  # these rule out most, and quickly
    return all(np.array_equal(first.flat[some], second.flat[some]) for some in (spots, slice(None)))


def _list_the_same(first: Places, second: Places) -> bool:
    if isinstance(first, OpenPlaces):
        return first.lists_as(second)
    return all(map(_list_alike, first.broadcast(), second.broadcast()))


def _reshape(layer: Layer, places: Places) -> LayerOp | None:
    source, result = layer.input, layer.output
    if places.size != source.pixels * source.channels:
        return None
    matrix = places.reshape((result.pixels, result.channels))
    for source_planar, result_planar in itertools.product((False, True), repeat=2):
        listed = matrix.transpose((1, 0)) if result_planar else matrix
        own = Places.of(source).transpose((1, 0) if source_planar else (0, 1))
        if _list_the_same(listed, own):
            return Reshape(source_planar, result_planar)
    return None


def _resolved(layer: Layer) -> list[Layer]:
    move = layer.op
    if not isinstance(move, Move):
        return [layer]
    if len(move.parts) == 1 and layer.input.storage != "constant":
        places = move.parts[0].places
        with contextlib.suppress(Decline):
            if layers := _split_and_gather(layer, places, move.fill):
                return layers
            if op := _reshape(layer, places):
                return [dataclasses.replace(layer, op=op)]
    views = tuple(as_flat_view(*part, layer.output) for part in move.parts)
    return [dataclasses.replace(layer, op=Rearrange(views, move.fill))]


def resolve_moves(graph: LayerGraph) -> None:
    graph.layers = [part for layer in graph.layers for part in _resolved(layer)]
