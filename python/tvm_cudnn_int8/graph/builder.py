"""What ops add their layers through."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from .._reasons import Reason
from .ir.factoring import as_view
from .ir.layers import BYTE_RANGES, FLOATS, Layer, LayerGraph, LayerOp, Move, Part, Pointwise
from .ir.op_graph import NHWC, Decline, Node, Value, as_hwc
from .ir.places import Places, compact
from .ir.steps import Affine, RoundFloat16, Step, fingerprint
from .ir.tensors import Tensor
from .ir.views import View


@dataclass(frozen=True)
class Stored:
    """A value of the model is (tensor - zero_point) * scale, with its axes read as `layout`.

    The tensor's type may be narrower than the value's. If a `Move` writes it, it is only an index
    map so far: the next move or view starts from that move's sources, and unread moves are dropped.
    """

    tensor: Tensor
    layout: str
    scale: float = 1.0
    zero_point: int = 0

    def steps_to_value(self) -> list[Step]:
        return [Affine(bias=-self.zero_point), Affine(self.scale)]

    def held_in(self, tensor: Tensor) -> Stored:
        return dataclasses.replace(self, tensor=tensor)

    def read_as(self, layout: str) -> Stored:
        return dataclasses.replace(self, layout=layout)


def constant_tensor(array: np.ndarray) -> Part:
    """Holds once what the array repeats along an axis."""
    data = compact(np.atleast_1d(array))
    tensor = Tensor(str(data.dtype), *as_hwc(data.shape), "constant", data=data)
    return Part(tensor, Places.of(tensor).reshape(data.shape).broadcast_to(array.shape or (1,)))


class Builder:
    """Makes `graph`, and is what ops lower themselves through."""

    def __init__(self, batch: int | str, nodes: Sequence[Node]) -> None:
        self.graph = LayerGraph(batch if isinstance(batch, int) else None)
        self.given_weights: dict[Value, Tensor] = {}
        self.in_float: dict[Node, str] = {}  # why a convolution does not multiply integers
        self.failures: dict[Node, Reason] = {}  # the nodes that needed an open size's value
        self._computed = {node.output for node in nodes}
        self._stored: dict[Value, Stored] = {}
        self._written_by: dict[Tensor, int] = {}
        self._pointwise_results: dict[Hashable, Tensor] = {}
        self._reused: set[Tensor] = set()
        self._laid_out: dict[Hashable, Tensor] = {}

    def store(self, value: Value, stored: Stored) -> None:
        self._stored[value] = stored

    def holds(self, value: Value) -> bool:
        """Whether the region has read or computed it so far."""
        return value in self._stored

    def computes(self, value: Value) -> bool:
        """Whether its producer is in this region, so that its producer's inputs can be read."""
        return value in self._computed

    def read(self, value: Value, layout: str | None = None) -> Stored:
        """In the layout that it happens to have, unless one is asked for."""
        if value not in self._stored:
            assert value.producer  # a view that lies outside the region
            self._stored[value] = value.producer.op.lower(value.producer, self)
        stored = self._stored[value]
        if layout is None or layout == stored.layout:
            return stored
        key = stored.tensor, value.one_image, stored.layout
        if key not in self._laid_out:
            move = self.elements(value)[1]
            self._laid_out[key] = self._in_order("relayout", move, value.order(layout))
        return stored.held_in(self._laid_out[key]).read_as(layout)

    def as_move(self, data: Stored, fill: float | None = None) -> Move:
        """Where the tensor's elements come from. The move's fill is `fill`, if that is given."""
        writer = self.writer(data.tensor)
        if writer and isinstance(move := writer.op, Move) and not writer.epilogue:
            if fill is None or fill == move.fill:
                return move
            if not move.has_fill():
                return Move(move.parts, fill)
        return self._stored_move(data, fill)

    def _stored_move(self, data: Stored, fill: float | None) -> Move:
        own = Part(data.tensor, Places.of(data.tensor))
        return Move((own,), data.zero_point if fill is None else fill)

    def elements(
        self, value: Value, data: Stored | None = None, fill: float | None = None
    ) -> tuple[Stored, Move]:
        """What the value's elements mean, and where they lie, with the axes of one image."""
        data = data or self.read(value)
        order = value.order(data.layout)
        nested, back = [value.one_image[axis] for axis in order], np.argsort(order).tolist()
        try:
            move = self.as_move(data, fill).map(lambda at: at.reshape(nested))
        except Decline:  # open sizes do not split that way, so the move before must be made
            move = self._stored_move(data, fill).map(lambda at: at.reshape(nested))
        return data, move.map(lambda at: at.transpose(back))

    def moved(
        self, node: Node, data: Stored, move: Move, change: Callable[[Places], Places]
    ) -> Stored:
        """The node's output, from a change to the places of its first input's `elements`."""
        try:
            return self.arrange(node, data, move.map(change))
        except Decline:  # with open sizes, not every chain of changes is one index map
            copy = self.copied(node.name, move, node.inputs[0].order(data.layout))
            return self.arrange(node, data, copy.map(change))

    def _in_order(self, name: str, move: Move, order: Sequence[int]) -> Tensor:
        """A tensor that nests the move's axes in that order."""
        move = move.map(lambda places: places.transpose(order)).trimmed()
        (source, places), hwc = move.parts[0], as_hwc(move.shape)
        if source.hwc == hwc and source.storage != "constant" and places.is_in_order(source):
            return source
        return self.add(name, move, source, Tensor(source.dtype, *hwc))

    def copied(self, name: str, move: Move, order: Sequence[int]) -> Move:
        """The same elements, in one tensor that nests the axes in that order."""
        tensor = self._in_order(name, move, order)
        nested = Places.of(tensor).reshape([move.shape[axis] for axis in order])
        return Move((Part(tensor, nested.transpose(np.argsort(order).tolist())),), move.fill)

    def arrange(self, node: Node, data: Stored, move: Move) -> Stored:
        """The node's output, from a move with its axes. The elements mean what `data`'s do."""
        tensor = self._in_order(node.name, move, node.output.order())
        return data.held_in(tensor).read_as(node.output.layout)

    def placed(self, tensor: Tensor, places: np.ndarray | Places | None, node: Node) -> Stored:
        """The node's output, as elements of a tensor that holds the values themselves.

        `places` lists pixel * channels + channel for one image. With None, they lie in order.
        """
        if isinstance(places, np.ndarray):
            places = Places.from_flat(places, tensor)
        places = (places or Places.of(tensor)).reshape(node.output.one_image)
        return self.arrange(node, Stored(tensor, NHWC), Move((Part(tensor, places),)))

    def operand(self, value: Value, output: Value, whole: bool = False) -> Stored:
        """A value that broadcasts against `output`, as a step of its layer can read it.

        If `whole`, it has the output's shape, as the layer's input must.
        """
        order, full = output.order(), output.one_image
        shape = list(full if whole else (1,) * (output.rank - value.rank) + value.one_image)
        if any(shape[axis] > 1 for axis in order[:-2]):  # the height broadcasts only as a whole
            shape = [full[axis] if axis in order[:-2] else n for axis, n in enumerate(shape)]
        if tuple(shape) == value.one_image:
            return self.read(value, output.layout)
        data, move = self.elements(value)
        tensor = self._in_order("broadcast", move.map(lambda at: at.broadcast_to(shape)), order)
        return data.held_in(tensor).read_as(output.layout)

    def _constant(self, value: Value, shape: Sequence[int] | None) -> tuple[Stored, Move]:
        assert value.constant
        array, scale = value.constant.values, value.constant.scale
        is_bytes = str(array.dtype) in BYTE_RANGES and (scale is None or scale.size == 1)
        if not is_bytes:
            dtype = value.dtype if value.dtype in FLOATS else "int32"
            array, scale = value.constant.real().astype(dtype), None
        sizes = zip(reversed(array.shape), reversed(shape or ()), strict=False)
        if any(size > wanted for size, wanted in sizes):  # it is expanded along the batch
            user = next(node.output for node in value.consumers if node.output in self._computed)
            array = user.one_image_of(array)
        part = constant_tensor(array)
        return Stored(part.tensor, NHWC, 1.0 if scale is None else scale.item()), Move((part,))

    def view(
        self,
        value: Value,
        axes: Sequence[Sequence[int]],
        shape: Sequence[int] | None = None,
        data: Stored | None = None,
    ) -> View:
        """One image of a value or a constant, broadcast to `shape`, with its axes grouped.

        Axes of size 1 may be left out. It takes a copy if no view of the sources has those axes.
        """
        data, move = self._constant(value, shape) if value.constant else self.elements(value, data)
        full = tuple(shape or move.shape)
        order = [axis % len(full) for group in axes for axis in group]
        order = [*(axis for axis in range(len(full)) if axis not in order), *order]
        sizes = [math.prod(full[axis] for axis in group) for group in axes]

        def of_sources(move: Move) -> View | None:
            if len(move.parts) > 1 or move.has_fill():
                return None
            tensor, places = move.parts[0]
            places = places.broadcast_to(full).transpose(order).reshape(sizes)
            return as_view(tensor, places, data.zero_point, data.scale)

        own = (1,) * (len(full) - len(move.shape)) + move.shape
        name = value.producer.name if value.producer else "input"
        view = of_sources(move) or of_sources(
            self.copied(name, move.map(lambda places: places.reshape(own)), order)
        )
        assert view
        return view

    def add(
        self, name: str, op: LayerOp, source: Tensor, result: Tensor, steps: Sequence[Step] = ()
    ) -> Tensor:
        """Adds a layer. The result is an earlier one's if that does the same."""
        if isinstance(op, Pointwise) and result.storage == "arena":
            work = source, result.dtype, *map(fingerprint, steps)
            earlier = self._pointwise_results.setdefault(work, result)
            if earlier is not result:
                self._reused.add(earlier)
                return earlier
        self._written_by[result] = len(self.graph.layers)
        self.graph.layers.append(Layer(name, op, source, result, list(steps)))
        return result

    def writer(self, tensor: Tensor) -> Layer | None:
        return self.graph.layers[self._written_by[tensor]] if tensor in self._written_by else None

    def move(self, name: str, op: LayerOp, data: Stored, hwc: tuple[int, int, int]) -> Stored:
        """Adds a layer that only selects elements, which keep their meaning."""
        return data.held_in(self.add(name, op, data.tensor, Tensor(data.tensor.dtype, *hwc)))

    def compute(
        self, name: str, op: LayerOp, data: Stored, result: Tensor, steps: Sequence[Step] = ()
    ) -> Stored:
        """Adds a layer that stores the value itself."""
        rounding = [RoundFloat16()] if result.dtype == "float16" else []
        return Stored(self.add(name, op, data.tensor, result, [*steps, *rounding]), data.layout)

    def layer(
        self, node: Node, op: LayerOp, data: Stored, steps: Sequence[Step], dtype: str | None = None
    ) -> Stored:
        """Adds the layer that computes a node's output, in the layout of `data`."""
        result = Tensor(dtype or node.output.dtype, *node.output.hwc(data.layout))
        return self.compute(node.name, op, data, result, steps)

    def pointwise(
        self, node: Node, value: Value, steps: Sequence[Step], dtype: str | None = None
    ) -> Stored:
        data = self.read(value, node.output.layout)
        return self.layer(node, Pointwise(), data, [*data.steps_to_value(), *steps], dtype)

    def in_arena(self, data: Stored) -> Stored:
        if data.tensor.storage == "arena":
            return data
        return data.held_in(self.add("input", Pointwise(), data.tensor, data.tensor.like()))

    def widened(self, name: str, data: Stored, dtype: str) -> Stored:
        """The value itself, in a type that holds it."""
        if (data.tensor.dtype, data.scale, data.zero_point) == (dtype, 1, 0):
            return data
        return self.compute(name, Pointwise(), data, data.tensor.like(dtype), data.steps_to_value())

    def gain_from_fusing(self, value: Value) -> tuple[bool, bool, int]:
        """Ranks an op's operands: it can join the layer behind one, and the rest are stored."""
        tensor = self.read(value).tensor
        alone = tensor not in self._reused
        while alone:
            alone = value in self._computed and len(value.consumers) == 1 and not value.is_output
            if not (alone and value.producer and value.producer.op.is_view(value.producer)):
                break
            value = value.producer.inputs[0]
        return alone, tensor.dtype not in BYTE_RANGES, self._written_by.get(tensor, -1)
