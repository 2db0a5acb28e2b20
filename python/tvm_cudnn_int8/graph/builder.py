"""What ops add their layers through."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from .ir.layers import BYTE_RANGES, Layer, LayerGraph, LayerOp, Pointwise, Reshape
from .ir.op_graph import NCHW, Node, Value
from .ir.steps import Affine, RoundFloat16, Step, fingerprint
from .ir.tensors import Tensor


@dataclass(frozen=True)
class Stored:
    """A value of the model is (tensor - zero_point) * scale, with its axes read as `layout`.

    The tensor's type may be narrower than the value's.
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


class Builder:
    """Makes `graph`, and is what ops lower themselves through."""

    def __init__(self, batch: int | str, nodes: Sequence[Node]) -> None:
        self.graph = LayerGraph(batch if isinstance(batch, int) else None)
        self.given_weights: dict[Value, Tensor] = {}
        self.in_float: dict[Node, str] = {}  # why a convolution does not multiply integers
        self._computed = {node.output for node in nodes}
        self._stored: dict[Value, Stored] = {}
        self._written_by: dict[Tensor, int] = {}
        self._pointwise_results: dict[Hashable, Tensor] = {}
        self._reused: set[Tensor] = set()

    def store(self, value: Value, stored: Stored) -> None:
        self._stored[value] = stored

    def read(self, value: Value, layout: str | None = None) -> Stored:
        """In the layout that it happens to have, unless one is asked for."""
        if value not in self._stored:
            assert value.producer  # a view that lies outside the region
            self._stored[value] = value.producer.op.lower(value.producer, self)
        stored = self._stored[value]
        if layout is None or layout == stored.layout:
            return stored
        return reshape(self, "relayout", stored, value.hwc(layout), layout)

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


def _has_one_order(hwc: tuple[int, int, int]) -> bool:
    """Whether CHW and HWC list the elements alike."""
    return hwc[0] * hwc[1] == 1 or hwc[2] == 1


def reshape(
    builder: Builder, name: str, data: Stored, hwc: tuple[int, int, int], layout: str
) -> Stored:
    """Keeps the order of the elements: that of the data's layout becomes that of `layout`."""
    planar = data.layout == NCHW
    before = builder.writer(data.tensor)
    if (
        before
        and isinstance(before.op, Reshape)
        and (before.op.result_planar == planar or _has_one_order(data.tensor.hwc))
    ):
        data, planar = data.held_in(before.input), before.op.source_planar
    op = Reshape(planar, layout == NCHW)
    if data.tensor.hwc == hwc and (op.source_planar == op.result_planar or _has_one_order(hwc)):
        return data.read_as(layout)
    return builder.move(name, op, data, hwc).read_as(layout)
