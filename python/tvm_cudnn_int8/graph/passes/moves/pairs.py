"""Makes one layer of two moves of a tensor that meet element by element, as in a rotary embedding.

    t -> move into heads [* cos] -> u, t -> move that swaps halves [* sin, + u] -> y
    t -> move that swaps halves where they lie [* sin, + t * cos] -> v -> move into heads -> y

The last move then vanishes in a view. So does a concatenation that puts back what was not rotated,
such as a class token.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Hashable

import numpy as np

from ...builder import constant_tensor
from ...ir.layers import CHANNEL_ALIGNMENT, FLOATS, Layer, LayerGraph, Move, Part, Pointwise
from ...ir.places import Places
from ...ir.steps import CombineSaved, CombineTensor, Operator, Save, Step, TensorStep
from ...ir.tensors import Tensor
from ..fuse import extended, from_register
from .flow import Flow, is_same_everywhere, operands, sole_part

# A table is repeated for each head. A larger one would not stay in the GPU's cache.
_LARGEST_TABLE = 2**22
# Registers, beyond any that the two epilogues use.
_MOVED, _OWN, _OPERAND, _RESULT, _IS_COMPUTED = range(100, 105)
_REPLACE = Operator("replace")


def _read_by(layer: Layer, source: Tensor) -> np.ndarray | None:
    """For each element of its output, the place in the source that it starts from."""
    part = Part(layer.input, Places.of(layer.input))
    found = part if isinstance(layer.op, Pointwise) else sole_part(layer)
    if not found or found.tensor is not source or not isinstance(found.places, Places):
        return None
    return found.places.flat(source).ravel()


def _varies_only_by_tables(layer: Layer, but: Tensor) -> bool:
    others: list[Step] = [step for step in layer.epilogue if not isinstance(step, TensorStep)]
    are_tables = all(one is but or isinstance(one.data, np.ndarray) for one in operands(layer))
    return are_tables and is_same_everywhere(dataclasses.replace(layer, epilogue=others))


def _last_move(layer: Layer, flow: Flow) -> Layer:
    """The one that joins the layer's result with more of its source, or else one that is idle."""
    result, (reader, *others) = layer.output, flow.readers[layer.output]
    if not others and isinstance(move := reader.op, Move) and not move.has_fill():
        is_fixed = all(isinstance(part.places, Places) for part in move.parts)
        if is_fixed and {*reader.sources()} == {result, layer.input} and not operands(reader):
            return reader
    return Layer(layer.name, Move((Part(result, Places.of(result)),)), result, result)


def _places_behind(last: Layer, result: Tensor, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each of the move's elements in the source, and of those that it copies from there."""
    assert isinstance(last.op, Move)
    places, copied = np.full(last.op.shape, -1), [own[:0]]
    for tensor, at in last.op.parts:
        flat = at.flat(tensor)
        places = np.where(flat < 0, places, own[flat] if tensor is result else flat)
        copied += [] if tensor is result else [flat[flat >= 0]]
    return places, np.unique(np.concatenate(copied))


def _filled_channels(places: np.ndarray, source: Tensor) -> range | None:
    """If the places are those of an aligned slice, each once."""
    channels = places % source.channels
    run = range(channels.min(), channels.max() + 1)
    is_aligned = run.start % CHANNEL_ALIGNMENT == 0 and (
        run.stop % CHANNEL_ALIGNMENT == 0 or run.stop == source.channels
    )
    is_full = places.size == len(run) * source.pixels and np.bincount(places).max() == 1
    return run if is_aligned and is_full else None


class _InPlace:
    """Lays what belongs to each element of a result out as the slice that it starts from."""

    def __init__(
        self, source: Tensor, channels: range, own: np.ndarray, tables: dict[Hashable, Tensor]
    ) -> None:
        self._source, self._channels, self._tables = source, channels, tables
        self.slice = source.like(channels=len(channels))
        self._own = self.in_slice(own)

    def in_slice(self, places: np.ndarray) -> np.ndarray:
        pixel, channel = np.divmod(places, self._source.channels)
        return pixel * len(self._channels) + channel - self._channels.start

    def spread(self, values: np.ndarray, elsewhere: int) -> np.ndarray:
        array = np.full(self.slice.hwc, elsewhere, values.dtype)
        array.flat[self._own] = values.ravel()
        return array

    def table(self, values: np.ndarray, dtype: str) -> Tensor:
        """All blocks of a network share theirs."""
        data = self.spread(values.astype(dtype), 0)
        key = dtype, data.shape, hashlib.sha256(data.tobytes()).digest()
        return self._tables.setdefault(key, constant_tensor(data).tensor)

    def steps(self, layer: Layer) -> list[Step]:
        moved = dataclasses.replace(layer)
        for old in operands(layer):
            if old.data is not None:
                values = np.broadcast_to(old.data.reshape(old.hwc), layer.output.hwc)
                moved.redirect({old: self.table(values, old.dtype)})
        return moved.epilogue


def _joined_steps(layer: Layer, branch: Layer, in_place: _InPlace, staying: Layer) -> list[Step]:
    """The one that is `staying` finds its element in the slice, and the other's is moved."""
    own: list[Step] = [CombineTensor(_REPLACE, in_place.slice), Save(_OWN)]
    first = [*in_place.steps(branch), Save(_OPERAND)]
    second = [from_register(step, branch.output, _OPERAND) for step in in_place.steps(layer)]
    if staying is layer:
        return [*first, *own, *second]
    return [Save(_MOVED), *own, *first, CombineSaved(_REPLACE, _MOVED), *second]


def _copying_elsewhere(is_computed: Tensor) -> list[Step]:
    return [
        Save(_RESULT),
        CombineTensor(_REPLACE, is_computed),
        Save(_IS_COMPUTED),
        CombineSaved(_REPLACE, _RESULT),
        CombineSaved(Operator("select", condition=_IS_COMPUTED), _OWN),
    ]


def _as_one(
    layer: Layer, branch: Layer, flow: Flow, tables: dict[Hashable, Tensor]
) -> dict[Layer, list[Layer]] | None:
    """What stands in for the layers that change."""
    source, result = layer.input, layer.output
    if flow.readers[branch.output] != [layer] or branch.output.hwc != result.hwc:
        return None
    if not all(_varies_only_by_tables(one, branch.output) for one in (layer, branch)):
        return None
    own, other = _read_by(branch, source), _read_by(layer, source)
    if own is None or other is None:
        return None
    staying = branch
    # Readers are fastest in long runs.
    if np.count_nonzero(np.diff(other) == 1) > np.count_nonzero(np.diff(own) == 1):
        own, other, staying = other, own, layer
    last = _last_move(layer, flow)
    places, copied = _places_behind(last, result, own)
    if not (channels := _filled_channels(np.concatenate([own, copied]), source)):
        return None
    in_place = _InPlace(source, channels, own, tables)
    whole, new = Places.of(source), in_place.slice.like(result.dtype)
    if new.pixels * new.channels > _LARGEST_TABLE:
        return None
    swap = Move((Part(source, Places.from_flat(in_place.spread(other, -1), source)),))
    steps = _joined_steps(layer, branch, in_place, staying)
    if copied.size:
        steps += _copying_elsewhere(in_place.table(np.ones(result.hwc), "float32"))
    if not (fused := extended(Layer(layer.name, swap, source, new), steps, new)):
        return None
    picked = Move((Part(source, whole.take(np.array(channels), 1)),))
    back = Move((Part(new, Places.from_flat(in_place.in_slice(places), new)),))
    layers = [Layer(layer.name, picked, source, in_place.slice), fused]
    end = dataclasses.replace(last, op=back, input=new)
    return {layer: layers, last: [end]} if copied.size else {layer: [*layers, end]}


def _is_candidate(layer: Layer, flow: Flow) -> bool:
    tensors = layer.input, layer.output
    are_plain = all(x.storage == "arena" and x.dtype in FLOATS and not x.is_open for x in tensors)
    return isinstance(layer.op, Move) and are_plain and bool(flow.readers[layer.output])


def join_pairs(graph: LayerGraph) -> None:
    flow = Flow(graph)
    tables: dict[Hashable, Tensor] = {}
    for layer in [one for one in graph.layers if _is_candidate(one, flow)]:
        for branch in filter(None, map(flow.writer.get, operands(layer))):
            if instead := _as_one(layer, branch, flow, tables):
                instead[branch] = []
                graph.layers = [new for old in graph.layers for new in instead.get(old, [old])]
                flow = Flow(graph)
                break
