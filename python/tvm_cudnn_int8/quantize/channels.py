"""Finds the tensors whose channels can each take a factor at no cost.

    conv ─► relu ─► conv        becomes      conv * f ─► relu ─► conv / f
    conv ─► SiLU ─► conv        becomes      conv ─► SiLU ─► * f ─► conv / f

The float model's function stays as it was. A Mul becomes part of the epilogue before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from .editing import array_of, name_of
from .network import Layer, Network
from .placement import AVERAGING, Placement

# These commute with a positive factor for each channel, and keep the axes as they are.
_PASSING = {"Relu", "LeakyRelu", "Identity", "MaxPool", "GlobalMaxPool"}
_JOINING = {"Add", "Sub", "Concat"}
_RESHAPING = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}


@dataclass
class Channels:
    """Tensors that must take the same factors, and what lies on either side of them."""

    axes: dict[ir.Value, int]  # each tensor's channel axis
    ties: set[ir.Node] = field(default_factory=set)  # the nodes between the tensors
    sums: dict[ir.Node, None] = field(default_factory=dict)  # these tie only their operands
    readers: list[Layer] = field(default_factory=list)
    # For each tensor, which factor each of its channels takes.
    indexes: dict[ir.Value, np.ndarray] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return 1 + max(int(indexes.max()) for indexes in self.indexes.values())


def _reshaped_axis(source: Sequence[int], axis: int, result: Sequence[int]) -> int | None:
    alike = (i for i, size in enumerate(result) if size == source[axis] > 1)
    return next((i for i in alike if math.prod(result[:i]) == math.prod(source[:axis])), None)


def _sliced(node: ir.Node, axis: int, rank: int) -> slice | None:
    """What a Slice takes along an axis, if that is known."""
    if any(value is not None and array_of(value) is None for value in node.inputs[3:]):
        return None
    starts, ends, axes, steps = map(array_of, (*node.inputs[1:], None, None)[:4])
    if axes is not None and axis not in axes % rank:
        return slice(None)
    if starts is None or ends is None:
        return None
    at = axis if axes is None else list(axes % rank).index(axis)
    if at >= len(starts):
        return slice(None)
    return slice(int(starts[at]), int(ends[at]), 1 if steps is None else int(steps[at]))


class ChannelFinder:
    def __init__(self, network: Network, placement: Placement) -> None:
        self.network, self.placement, self.shapes = network, placement, network.shapes

    def _tied(self, node: ir.Node, value: ir.Value, axis: int) -> dict[ir.Value, int]:
        """The node's tensors with their channel axes, if factors pass through it."""
        op, operands = node.op_type, self.placement.operands(node)
        results = list(filter(self.network.is_activation, node.outputs))
        tensors = [*operands, *results]
        if (
            self.placement.reads_unrounded(node)
            or value not in tensors
            or not operands
            or not results
        ):
            return {}
        if op in _RESHAPING or op == "Transpose":
            other = results[0] if value is operands[0] else operands[0]
            rank = len(self.shapes[value])
            order = list(node.attributes.get_ints("perm", range(rank)[::-1]))
            if op == "Transpose":
                return {value: axis, other: order.index(axis) if other in results else order[axis]}
            moved = _reshaped_axis(self.shapes[value], axis, self.shapes[other])
            return {} if moved is None else {value: axis, other: moved}
        ranks = {len(self.shapes[tensor]) for tensor in tensors}
        if len(ranks) > 1 or (op in _JOINING and len(operands) < len(node.inputs)):
            return {}
        same = len({self.shapes[tensor][axis] for tensor in tensors}) == 1
        if op == "Slice":
            passes = _sliced(node, axis, ranks.pop()) is not None
        elif op == "Pad":
            fill = node.inputs[2] if len(node.inputs) > 2 else None
            passes = same and (fill is None or np.array_equal(np.ravel(array_of(fill)), [0]))  # type: ignore[arg-type]
        elif op in ("MaxPool", "GlobalMaxPool", "Resize"):
            passes = (
                same and axis == 1 and node.attributes.get_string("mode", "nearest") == "nearest"
            )
        else:
            passes = op in ("Concat", "Split") or (same and op in _PASSING | _JOINING)
        return dict.fromkeys(tensors, axis) if passes else {}

    def _starts_afresh(self, node: ir.Node) -> bool:
        """Whether it adds a skip to a layer's plain result, and the sum is stored as it is.

        Channels may grow a hundredfold there, so the sum gets factors of its own.
        """
        follows_layer = any(name_of(one) in self.network.layers for one in node.predecessors())
        return node.op_type == "Add" and follows_layer and self.placement.is_stored(node.outputs[0])

    def axis_after(self, node: ir.Node, value: ir.Value, axis: int) -> int | None:
        """Where the channels are in the node's result, if it is linear in each one by itself."""
        before, after = self.shapes[value], self.shapes.get(node.outputs[0])
        if after is None or node.inputs.count(value) > 1:
            return None
        if node.op_type == "Mul":
            return axis if before == after and len(self.placement.operands(node)) == 2 else None
        if node.op_type == "ReduceMean":
            given = array_of(node.inputs[1]) if len(node.inputs) > 1 else None
            stated = node.attributes.get_ints("axes", () if given is None else given.tolist())
            axes = [one % len(before) for one in stated]
            if not axes or axis in axes:
                return None
            return axis - (len(after) < len(before)) * sum(one < axis for one in axes)
        return 1 if node.op_type in AVERAGING and axis == 1 and before[1] == after[1] else None

    def _is_free_to_undo(self, node: ir.Node, value: ir.Value, axis: int) -> bool:
        """Otherwise the Mul that takes the factors out again would need a kernel of its own."""
        if self.placement.reads_unrounded(node) or self.axis_after(node, value, axis) is not None:
            return True
        is_skip = node.op_type in ("Add", "Sub", "Mul") and len(self.placement.operands(node)) == 2
        return not is_skip and not self.placement.moves_integers(node)

    def _explore(self, start: ir.Value, start_axis: int) -> tuple[Channels, bool]:
        """The channels around a tensor, and whether factors for them are free."""
        channels, is_free, pending = Channels({start: start_axis}), True, [start]
        for value in pending:  # grows meanwhile
            axis, producer = channels.axes[value], value.producer()
            is_free &= producer is not None
            for node in (*value.consumers(), *([] if producer is None else [producer])):
                layer = self.network.layers.get(node.name or "")
                if layer and node is not producer:
                    channels.readers.append(layer)
                    is_free &= self.network.channel_axis(layer) == axis
                elif tied := self._tied(node, value, axis):
                    if not self._starts_afresh(node):
                        channels.ties.add(node)
                    elif node is producer:
                        continue
                    else:
                        channels.sums[node] = None
                        del tied[node.outputs[0]]
                    pending += [tensor for tensor in tied if tensor not in channels.axes]
                    is_free &= all(channels.axes.setdefault(t, at) == at for t, at in tied.items())
                elif node is producer:
                    is_free &= node.op_type in AVERAGING or not self.placement.moves_integers(node)
                elif node.op_type != "Shape":
                    is_free &= self._is_free_to_undo(node, value, axis)
            is_free &= not (value.is_graph_output() and producer in channels.ties)
        return channels, is_free

    def _number(self, channels: Channels) -> None:
        """Follows each channel through concatenations, splits and sums."""
        sizes = {value: self.shapes[value][axis] for value, axis in channels.axes.items()}
        indexes, count = channels.indexes, 0
        for value in (value for value in sizes if value.producer() not in channels.ties):
            indexes[value] = np.arange(count, count := count + sizes[value])
        merged = np.arange(count)
        for node in filter(channels.ties.__contains__, self.network.model.graph):
            operands = self.placement.operands(node)
            results = list(filter(self.network.is_activation, node.outputs))
            first, axis = indexes[operands[0]], channels.axes[operands[0]]
            rank = len(self.shapes[operands[0]])
            by_channel = node.attributes.get_int("axis", 0) % rank == axis
            if node.op_type == "Concat" and by_channel:
                indexes[results[0]] = np.concatenate([indexes[value] for value in operands])
            elif node.op_type == "Split" and by_channel:
                cuts = np.cumsum([sizes[value] for value in results[:-1]], dtype=int)
                indexes.update(zip(results, np.split(first, cuts), strict=True))
            elif node.op_type == "Slice":
                indexes[results[0]] = first[_sliced(node, axis, rank)]
            else:
                indexes.update(dict.fromkeys(results, first))
                for value in operands[1:]:
                    _merge(merged, first, indexes[value])
        for node in channels.sums:
            _merge(merged, *(indexes[value] for value in self.placement.operands(node)))
        dense = np.unique(merged, return_inverse=True)[1]
        channels.indexes = {value: dense[own] for value, own in indexes.items()}

    def _starts(self) -> Iterator[tuple[ir.Value, int]]:
        """What layers and averages read, since those tell where the channels are."""
        for layer in self.network.layers.values():
            yield layer.input, self.network.channel_axis(layer)
        for node in self.network.model.graph:
            if node.op_type in AVERAGING and self.placement.moves_integers(node):
                value = self.placement.operands(node)[0]
                axes = range(1, len(self.shapes[value]))
                kept = [axis for axis in axes if self.axis_after(node, value, axis) is not None]
                yield from ((value, axis) for axis in kept if len(kept) == 1)

    def find(self) -> Iterator[Channels]:
        seen: set[ir.Value] = set()
        for start, axis in self._starts():
            if start not in seen:
                channels, is_free = self._explore(start, axis)
                seen.update(channels.axes)
                if is_free and all(math.prod(self.shapes[value]) for value in channels.axes):
                    self._number(channels)
                    yield channels


def _merge(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """In place: gives each pair of places, and all that share their labels, the same label."""
    while not np.array_equal(ours := labels[first], theirs := labels[second]):
        lowest = np.arange(len(labels))
        np.minimum.at(lowest, np.maximum(ours, theirs), np.minimum(ours, theirs))
        labels[:] = lowest[labels]
