"""Stores tensors with their pixels in the order that takes the fewest copies.

Dense layers, norms and elementwise layers work in any order of pixels, and with any height and
width. So all tensors that they link can change together, to the order on the far side of a move.

    t -> move into windows -> dense -> attention
    t -> dense -> attention, which finds the windows through its views
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ...ir.layers import (
    Attention,
    AveragePool,
    Axis,
    Conv,
    Join,
    Layer,
    LayerGraph,
    MaxPool,
    Move,
    Normalize,
    Part,
    Pointwise,
    Port,
    Softmax,
    ViewOp,
    Window,
)
from ...ir.places import Places
from ...ir.symbolic.arrays import OpenArray, arange, broadcast_to, take
from ...ir.symbolic.expr import typical
from ...ir.tensors import Tensor
from ...ops.base import fits_one_window
from .absorb import view_through
from .flow import Flow, is_slice, operands, set_move, sole_part, width


def _is_per_pixel(layer: Layer) -> bool:
    op = layer.op
    if isinstance(op, Conv):
        return op.window == Window()
    return isinstance(op, Pointwise | Normalize | Softmax | Join)


def _whole(tensor: Tensor) -> Window:
    return Window(Axis(tensor.height), Axis(tensor.width))


def _in_step(layer: Layer) -> list[Tensor]:
    """The tensors whose pixels must lie as those of its output do, and that output."""
    tensors = [layer.output, *operands(layer), *(layer.sources() if _is_per_pixel(layer) else ())]
    return [tensor for tensor in tensors if tensor.pixels > 1 and tensor.storage != "constant"]


def _linked(tensor: Tensor, flow: Flow) -> set[Tensor]:
    found, stack = {tensor}, [tensor]
    while stack:
        tensor = stack.pop()
        for layer in filter(None, (flow.writer.get(tensor), *flow.readers[tensor])):
            if tensor in (group := set(_in_step(layer))):
                stack += group - found
                found |= group
    return found


def _copies(layers: list[Layer]) -> tuple[int, int]:
    """How many there are, and their bytes."""
    moves = [one for one in layers if isinstance(one.op, Move) and not is_slice(one)]
    sizes = (
        m.output.pixels * m.output.channels * (width(m.input) + width(m.output)) for m in moves
    )
    return len(moves), typical(sum(sizes))


def _inverse(order: np.ndarray) -> np.ndarray:
    """An open number of pixels only ever keeps its order."""
    return order if isinstance(order, OpenArray) else np.argsort(order).astype(np.int32)


class _Reordering:
    """Gives each tensor a twin of `model`'s height and width, whose pixel i is its `old_at[i]`."""

    def __init__(self, tensors: set[Tensor], old_at: np.ndarray, model: Tensor) -> None:
        self.old_at, self.new_at = old_at, _inverse(old_at)
        self.keeps_order = np.array_equal(old_at, arange(old_at.size))
        self.twins = {
            tensor: Tensor(
                tensor.dtype,
                *model.hwc[:2],
                tensor.channels,
                tensor.storage if self.keeps_order else "arena",
            )
            for tensor in tensors
        }

    def _in_twin(self, tensor: Tensor) -> Part:
        """Where the tensor's elements lie in its twin."""
        return Part(self.twins[tensor], Places.of(tensor).take(self.new_at, 0))

    def copy_to_twin(self, name: str, tensor: Tensor) -> Layer:
        part = Part(tensor, Places.of(tensor).take(self.old_at, 0))
        return Layer(name, Move((part,)), tensor, self.twins[tensor])

    def copy_back(self, name: str, tensor: Tensor) -> Layer:
        return Layer(name, Move((self._in_twin(tensor),)), self.twins[tensor], tensor)

    def _constant(self, tensor: Tensor, like: Tensor) -> Tensor:
        assert tensor.data is not None
        data = broadcast_to(tensor.data.reshape(tensor.hwc), (*like.hwc[:2], tensor.channels))
        data = take(data.reshape(-1, tensor.channels), self.old_at, 0)
        twin = self.twins[like]
        return dataclasses.replace(tensor, height=twin.height, width=twin.width, data=data)

    def _writing_twin(self, layer: Layer) -> Layer | None:
        """The layer, with its output and the operands of its steps in the new order."""
        old, op = layer.output, layer.op
        if isinstance(op, Move):
            matrix = old.pixels, old.channels
            op = op.map(lambda places: places.reshape(matrix).take(self.old_at, 0))
        elif isinstance(op, Attention):
            result = view_through(dataclasses.replace(op.result, tensor=old), self._in_twin(old))
            if not result:
                return None
            op = dataclasses.replace(op, result=result)
        elif not _is_per_pixel(layer) and not (self.keeps_order and isinstance(op, ViewOp)):
            return None
        twins = {
            tensor: self.twins.get(tensor) or self._constant(tensor, old)
            for tensor in operands(layer)
            if tensor.pixels > 1
        }
        steps = Layer("", Pointwise(), layer.input, old, layer.epilogue)
        steps.redirect(twins)
        return Layer(layer.name, op, layer.input, self.twins[old], steps.epilogue)

    def _reading_twins(self, layer: Layer) -> Layer:
        """The layer, with each source that it can read in the new order."""
        layer, op = dataclasses.replace(layer), layer.op
        if isinstance(op, Move):
            parts = tuple(
                Part(self.twins[tensor], places.through(self._in_twin(tensor).places, tensor))
                if tensor in self.twins
                else Part(tensor, places)
                for tensor, places in op.parts
            )
            set_move(layer, Move(parts, op.fill))
        elif isinstance(op, ViewOp):
            views = tuple(
                (view_through(view, self._in_twin(view.tensor)) or view)
                if view.tensor in self.twins
                else view
                for view in op.views
            )
            layer.op, layer.input = dataclasses.replace(op, views=views), views[0].tensor
        elif isinstance(op, AveragePool | MaxPool):
            twin = self.twins.get(layer.input)
            if twin and op.window == _whole(layer.input) and fits_one_window(*twin.hwc[:2]):
                layer.op, layer.input = dataclasses.replace(op, window=_whole(twin)), twin
        elif _is_per_pixel(layer):
            sources = Layer("", op, layer.input, layer.output)
            sources.redirect(self.twins)
            layer.op, layer.input = sources.op, sources.input
        return layer

    def rewritten(
        self, layers: list[Layer], flow: Flow, most: int
    ) -> dict[Layer, list[Layer]] | None:
        """What stands in for each layer. None once that takes more copies than `most`."""
        inputs = {tensor for tensor in self.twins if tensor not in flow.writer}
        there = {self.twins[tensor] for tensor in inputs} if self.keeps_order else set(inputs)
        originals = {twin: tensor for tensor, twin in self.twins.items()}
        result = {}
        for layer in layers:
            new = self._writing_twin(layer) if layer.output in self.twins else None
            new = self._reading_twins(new or layer)
            before, after = [], []
            for tensor in dict.fromkeys(new.reads()):
                if tensor in originals and tensor not in there:
                    before.append(self.copy_to_twin(layer.name, originals[tensor]))
                elif tensor in self.twins and tensor not in there:
                    if tensor.storage != "arena":
                        return None
                    before.append(self.copy_back(layer.name, tensor))
                there.add(tensor)
            there.add(new.output)
            if layer.output.storage != "arena" and layer.output in self.twins:
                # A port keeps its order, and may only change its height and width.
                if self.keeps_order and new.output is layer.output:
                    return None
                if not self.keeps_order and new.output is not layer.output:
                    after.append(self.copy_back(layer.name, layer.output))
            result[layer] = [*before, new, *after]
            most -= _copies(result[layer])[0]
            if most < 0:
                return None
        return result


def _reorder(
    graph: LayerGraph, flow: Flow, tensor: Tensor, old_at: np.ndarray, model: Tensor
) -> bool:
    """Does it if it pays."""
    tensors = _linked(tensor, flow)
    if any(other.hwc[:2] != tensor.hwc[:2] for other in tensors):
        return False  # one is broadcast along the height or the width
    reordering = _Reordering(tensors, old_at, model)
    if not reordering.keeps_order and any(other.dtype == "int64" for other in tensors):
        return False
    touched = [one for one in graph.layers if not tensors.isdisjoint([one.output, *one.reads()])]
    cost = _copies(touched)
    new = reordering.rewritten(touched, flow, cost[0])
    if new is None or _copies([layer for some in new.values() for layer in some]) >= cost:
        return False
    graph.layers = [layer for old in graph.layers for layer in new.get(old, [old])]
    if reordering.keeps_order:
        for ports in (graph.inputs, graph.outputs):
            ports[:] = [Port(reordering.twins.get(p.tensor, p.tensor), p.shape) for p in ports]
    return True


def _permutation(layer: Layer) -> np.ndarray | None:
    """The pixel that each of a move's own comes from, if it takes each once."""
    part = sole_part(layer)
    if not part or part.tensor.storage == "constant" or is_slice(layer):
        return None
    count = layer.output.pixels
    apart = part.places.by_pixel(layer.output) if part.tensor.pixels == count > 1 else None
    if apart and isinstance(apart[0], OpenArray):
        return apart[0] if np.array_equal(apart[0], arange(count)) else None
    return apart[0] if apart and np.bincount(apart[0]).max() == 1 else None


def reorder_pixels(graph: LayerGraph) -> None:
    flow, index = Flow(graph), 0
    while index < len(graph.layers):
        layer = graph.layers[index]
        index += 1
        if (pixels := _permutation(layer)) is not None and (
            _reorder(graph, flow, layer.output, _inverse(pixels), layer.input)
            or _reorder(graph, flow, layer.input, pixels, layer.output)
        ):
            flow = Flow(graph)
