"""Turns a region's nodes into layers, about one each. Passes fuse them afterwards."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from .ir.layers import BYTE_RANGES, Layer, LayerGraph, LayerOp, Pointwise, Port, Tensor
from .ir.op_graph import NCHW, Node, Value
from .ir.steps import Affine, RoundFloat16, Step, fingerprint
from .partition.regions import Region
from .rearrange import reshape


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


def _port(value: Value) -> Port:
    height, width, channels = value.hwc()
    storage = "nchw" if value.layout == NCHW and height * width > 1 else "nhwc"
    return Port(Tensor(value.dtype, height, width, channels, storage), value.image_shape)


def _weights_port(value: Value) -> Port:
    shape = int(value.batch), *value.image_shape
    tensor = Tensor(value.dtype, 1, shape[0], math.prod(shape[1:]), "nhwc", batched=False)
    return Port(tensor, shape)


class Builder:
    """Makes `graph`, and is what ops lower themselves through."""

    def __init__(self, region: Region) -> None:
        batch = region.inputs[0].batch
        self.graph = LayerGraph(batch if isinstance(batch, int) else None)
        self.given_weights: dict[Value, Tensor] = {}
        self.in_float: dict[Node, str] = {}  # why a convolution does not multiply integers
        self._computed = {node.output for node in region.nodes}
        self._stored: dict[Value, Stored] = {}
        self._written_by: dict[Tensor, int] = {}
        self._pointwise_results: dict[Hashable, Tensor] = {}
        self._reused: set[Tensor] = set()
        first_weights = len(region.inputs) - region.given_weights
        for value in region.inputs[:first_weights]:
            self.graph.inputs.append(_port(value))
            self._stored[value] = Stored(self.graph.inputs[-1].tensor, value.layout)
        for value in region.inputs[first_weights:]:
            self.graph.inputs.append(_weights_port(value))
            self.given_weights[value] = self.graph.inputs[-1].tensor
        for node in region.nodes:
            self._stored[node.output] = node.op.lower(node, self)
        for value in region.outputs:
            assert value.producer
            stored, port = self.read(value, value.layout), _port(value)
            steps = stored.steps_to_value()
            self.add(value.producer.name, Pointwise(), stored.tensor, port.tensor, steps)
            self.graph.outputs.append(port)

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
