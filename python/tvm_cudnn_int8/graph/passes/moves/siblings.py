"""Makes one layer of several that turn out to read the same tensor, once moves are gone.

t -> dense -> q, t -> dense -> k, t -> dense -> v, attention
t -> dense -> qkv, attention
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from ...ir.layers import CHANNEL_ALIGNMENT, Conv, Layer, LayerGraph, Move, Part, Pointwise, ViewOp
from ...ir.places import Places
from ...ir.steps import fingerprint, map_channels
from ...ir.tensors import Tensor
from ..fuse import extended
from .flow import Flow, operands, plain_weights
from .merging import merged_by_channel


def drop_repeats(graph: LayerGraph) -> None:
    """Of pointwise layers that do the same, the first serves all."""
    results: dict[Hashable, Tensor] = {}
    earlier: dict[Tensor, Tensor] = {}
    for layer in graph.layers:
        layer.redirect(earlier)
        if isinstance(layer.op, Pointwise) and layer.output.storage == "arena":
            work = layer.input, layer.output.dtype, *map(fingerprint, layer.epilogue)
            earlier[layer.output] = results.setdefault(work, layer.output)


def _merged(layers: list[Layer]) -> list[Layer] | None:
    """One convolution with all their filters, and a slice of that for each."""
    first, counts = layers[0], [layer.output.channels for layer in layers]
    owner = np.repeat(np.arange(len(layers)), counts)
    used = [owner == index for index in range(len(layers))]
    # Each array starts on its own layer's first channel, whatever it holds on the others.
    spread = [
        functools.partial(np.take, indices=np.arange(len(owner)) - own.argmax(), mode="clip")
        for own in used
    ]
    epilogues = [
        [map_channels(step, change) for step in layer.epilogue]
        for layer, change in zip(layers, spread, strict=True)
    ]
    assert isinstance(first.op, Conv)
    weights = np.concatenate([w for w in map(plain_weights, layers) if w is not None])
    whole = first.output.like(channels=len(owner))
    bare = Layer(first.name, dataclasses.replace(first.op, weights=weights), first.input, whole)
    steps = merged_by_channel(epilogues, used)
    if steps is None or not (conv := extended(bare, steps, whole)):
        return None
    moves = (Move((Part(whole, Places.of(whole).take(np.flatnonzero(own), 1)),)) for own in used)
    pairs = zip(layers, moves, strict=True)
    return [conv, *(Layer(layer.name, move, whole, layer.output) for layer, move in pairs)]


def merge_projections(graph: LayerGraph) -> None:
    """Only of those whose results are read through views, which find a slice at no cost."""
    flow = Flow(graph)
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in graph.layers:
        op, result, readers = layer.op, layer.output, flow.readers[layer.output]
        if not isinstance(op, Conv) or plain_weights(layer) is None or operands(layer):
            continue
        is_viewed = readers and all(isinstance(reader.op, ViewOp) for reader in readers)
        if is_viewed and result.channels % CHANNEL_ALIGNMENT == 0:
            groups[layer.input, op.window, op.zero_point, result.dtype, result.hwc[:2]].append(
                layer
            )
    instead: dict[Layer, list[Layer]] = {}
    for layers in groups.values():
        if len(layers) > 1 and (merged := _merged(layers)):
            instead |= {layer: [] for layer in layers} | {layers[0]: merged}
    graph.layers = [new for old in graph.layers for new in instead.get(old, [old])]
