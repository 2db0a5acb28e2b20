"""Folds moves of channels into the weights of the convolutions around them.

conv -> move -> conv
conv, with its filters in another order -> conv, with zeros for the channels that it skips
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np

from ...ir.layers import (
    BYTE_RANGES,
    CHANNEL_ALIGNMENT,
    Conv,
    Join,
    Layer,
    LayerGraph,
    Move,
    Part,
)
from ...ir.places import Places
from ...ir.steps import map_channels
from ...ir.symbolic.expr import typical
from ...ir.tensors import Tensor
from .flow import (
    Flow,
    is_run,
    move_of,
    operands,
    picked_channels,
    plain_weights,
    set_move,
    sole_part,
)

# Rough rates of a GPU, to weigh a wider convolution against a copy and its launch.
_PRODUCTS_PER_BYTE = 128
_LAUNCH_BYTES = 2**19  # for one image
_MOST_GROWTH = 16


def _padded(channels: int) -> int:
    return channels + -channels % CHANNEL_ALIGNMENT


def _has_free_filters(layer: Layer | None) -> bool:
    return bool(
        layer and plain_weights(layer) is not None and all(t.channels == 1 for t in operands(layer))
    )


def _pick_filters(layer: Layer, filters: np.ndarray) -> None:
    assert isinstance(layer.op, Conv) and isinstance(layer.op.weights, np.ndarray)
    layer.op = dataclasses.replace(layer.op, weights=layer.op.weights[filters])
    layer.epilogue = [map_channels(step, lambda values: values[filters]) for step in layer.epilogue]
    layer.output = layer.output.like(channels=len(filters))


def _read_from(moves: Iterable[Layer], old: Tensor, new: Tensor, channels: np.ndarray) -> None:
    """Each channel of `old` is now that of `channels` in `new`."""
    places = Places.of(new).take(channels, 1)
    for layer in moves:
        move = move_of(layer)
        parts = (
            Part(new, at.through(places, old)) if t is old else Part(t, at) for t, at in move.parts
        )
        set_move(layer, Move(tuple(parts), move.fill))


def _by_first_use(channels: np.ndarray) -> np.ndarray:
    first = np.full(channels.max() + 1, -1, np.int32)
    first[channels[::-1]] = np.arange(len(channels), dtype=np.int32)[::-1]
    return channels[np.sort(first[first >= 0])]


def fold_into_writers(graph: LayerGraph) -> None:
    """Puts filters in the order that moves read them in, so those copy long runs, or nothing."""
    flow = Flow(graph)
    for layer in filter(_has_free_filters, graph.layers):
        old, moves = layer.output, flow.moves_from(layer.output)
        orders = [_by_first_use(p.places.channel.ravel()) for p in map(sole_part, moves) if p]
        if len(orders) < len(moves) or all(map(is_run, orders)):
            continue
        filters = _by_first_use(np.concatenate(orders))
        channels = np.zeros(old.channels, np.int32)
        channels[filters] = np.arange(len(filters))
        _pick_filters(layer, filters)
        _read_from(moves, old, layer.output, channels)


def _with_padded_filters(layer: Layer) -> Tensor:
    count = layer.output.channels
    _pick_filters(layer, np.minimum(np.arange(_padded(count)), count - 1))
    return layer.output


def _whole_source(part: Tensor, flow: Flow) -> tuple[Tensor, np.ndarray]:
    """What to join in place of a part, and the part's channels in that."""
    writer, own = flow.writer.get(part), np.arange(part.channels)
    if not writer or len(flow.readers[part]) > 1:
        return part, own
    if _has_free_filters(writer):
        return _with_padded_filters(writer), own
    channels, source = picked_channels(writer), writer.input
    if channels is None or channels.min() < 0 or writer.epilogue or source.dtype != part.dtype:
        return part, own
    is_placed = any(isinstance(reader.op, Join) for reader in flow.readers[source])
    if is_placed or source.channels > _MOST_GROWTH * part.channels:
        return part, own
    if _has_free_filters(flow.writer.get(source)) and (moves := flow.moves_from(source)):
        padded = _with_padded_filters(flow.writer[source])
        _read_from(moves, source, padded, np.arange(source.channels))
        source = padded
    return source, channels


def join_in_place(graph: LayerGraph) -> None:
    """A join that is only shuffled can hold more than its parts, so that none needs a copy.

    It takes whole the tensors that parts pick channels from, and pads what convolutions write.
    """
    for layer in graph.layers:
        if (
            not isinstance(layer.op, Join)
            or layer.epilogue
            or layer.input.dtype != layer.output.dtype
        ):
            continue
        flow, old = Flow(graph), layer.output
        moves, parts = flow.moves_from(old), layer.sources()
        picks = [channels for channels in map(picked_channels, moves) if channels is not None]
        if len(picks) < len(moves) or all(map(is_run, picks)) or len(set(parts)) < len(parts):
            continue
        firsts: dict[Tensor, int] = {}
        channels = []
        for source, own in [_whole_source(part, flow) for part in parts]:
            channels.append(own + firsts.setdefault(source, sum(t.channels for t in firsts)))
        layer.input, *rest = firsts
        layer.op, layer.output = (
            Join(tuple(rest)),
            old.like(channels=sum(t.channels for t in firsts)),
        )
        _read_from(moves, old, layer.output, np.concatenate(channels))


def _folding_pays(layer: Layer, span: int, readers: list[Layer]) -> bool:
    result = layer.output
    products = sum(w.size / w.shape[3] for w in map(plain_weights, readers) if w is not None)
    extra = (_padded(span) - _padded(result.channels)) * (
        products / _PRODUCTS_PER_BYTE + len(readers)
    )
    return extra <= 2 * result.channels + _LAUNCH_BYTES / typical(result.pixels)


def _fold(layer: Layer, channels: np.ndarray, readers: list[Layer]) -> None:
    source, used = layer.input, channels[channels >= 0]
    if not used.size or np.bincount(used).max() > 1:
        return
    first = int(used.min() - used.min() % CHANNEL_ALIGNMENT)
    span = min(_padded(int(used.max()) + 1), source.channels) - first
    # Zero times a float that is not finite would not be zero.
    if (source.dtype not in BYTE_RANGES and len(used) < span) or not _folding_pays(
        layer, span, readers
    ):
        return
    result, fill = source.like(channels=span), move_of(layer).fill
    convs = [reader.op for reader in readers if isinstance(reader.op, Conv)]
    if len(used) < len(channels) and any(conv.zero_point != fill for conv in convs):
        return
    for reader, conv in zip(readers, convs, strict=True):
        assert isinstance(conv.weights, np.ndarray)
        weights = np.zeros((*conv.weights.shape[:3], span), conv.weights.dtype)
        weights[..., used - first] = conv.weights[..., channels >= 0]
        reader.op, reader.input = dataclasses.replace(conv, weights=weights), result
    layer.output = result
    set_move(layer, Move((Part(source, Places.of(source).take(np.arange(span) + first, 1)),), fill))


def fold_into_readers(graph: LayerGraph) -> None:
    """Leaves an aligned slice, which a convolution reads where it lies."""
    flow = Flow(graph)
    for layer in graph.layers:
        channels, readers = picked_channels(layer), flow.readers[layer.output]
        if channels is None or layer.epilogue or layer.input.dtype != layer.output.dtype:
            continue
        takes_it = (
            plain_weights(r) is not None and layer.output not in operands(r) for r in readers
        )
        if readers and all(takes_it):
            _fold(layer, channels, readers)
