"""Gives each move that is left the cheapest layers of the format that do it."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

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
from ...ir.places import Places
from ...ir.tensors import Tensor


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
    gather = _rows_and_columns(pixels.reshape(result.hwc[:2]), source, fill)
    if not gather or channels[0] < 0 or (np.diff(channels) != 1).any():
        return None
    is_gathered = result.hwc[:2] != source.hwc[:2] or (pixels != np.arange(len(pixels))).any()
    if result.channels == source.channels:
        return [dataclasses.replace(layer, op=gather if is_gathered else Pointwise())]
    if source.storage != "arena":
        return None
    split = Split(int(channels[0]))
    if not is_gathered:
        return [dataclasses.replace(layer, op=split)]
    part = source.like(channels=result.channels)
    return [
        Layer(layer.name, split, source, part),
        dataclasses.replace(layer, op=gather, input=part),
    ]


def _list_alike(first: np.ndarray, second: np.ndarray) -> bool:
    spots = np.linspace(0, first.size - 1, 61).astype(np.int64)  # these rule out most, and quickly
    return all(np.array_equal(first.flat[some], second.flat[some]) for some in (spots, slice(None)))


def _reshape(layer: Layer, places: Places) -> LayerOp | None:
    source, result = layer.input, layer.output
    if places.size != source.pixels * source.channels:
        return None
    matrix = places.reshape((result.pixels, result.channels))
    for source_planar, result_planar in itertools.product((False, True), repeat=2):
        listed = matrix.transpose((1, 0)) if result_planar else matrix
        own = Places.of(source).transpose((1, 0) if source_planar else (0, 1))
        pairs = zip(listed.broadcast(), own.broadcast(), strict=True)
        if all(_list_alike(*pair) for pair in pairs):
            return Reshape(source_planar, result_planar)
    return None


def _resolved(layer: Layer) -> list[Layer]:
    move = layer.op
    if not isinstance(move, Move):
        return [layer]
    if len(move.parts) == 1 and layer.input.storage != "constant":
        places = move.parts[0].places
        if layers := _split_and_gather(layer, places, move.fill):
            return layers
        if op := _reshape(layer, places):
            return [dataclasses.replace(layer, op=op)]
    views = tuple(as_flat_view(*part, layer.output) for part in move.parts)
    return [dataclasses.replace(layer, op=Rearrange(views, move.fill))]


def resolve_moves(graph: LayerGraph) -> None:
    graph.layers = [part for layer in graph.layers for part in _resolved(layer)]
