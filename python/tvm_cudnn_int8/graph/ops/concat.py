from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored, constant_tensor
from ..ir.layers import BYTE_RANGES, FLOATS, INTEGER_RANGES, Join, Move, Part, Pointwise
from ..ir.op_graph import Constant, Node, Op, Value, trial_shape
from ..ir.places import Places
from ..ir.steps import Affine
from ..ir.symbolic.expr import is_fixed
from ..ir.views import MAX_VIEWS
from .base import channel_axis, require


def _as_int8(builder: Builder, name: str, part: Stored) -> Stored:
    if part.tensor.dtype == "int8":
        return part
    steps = [Affine(bias=-128)]
    tensor = builder.add(name, Pointwise(), part.tensor, part.tensor.like("int8"), steps)
    return dataclasses.replace(part, tensor=tensor, zero_point=part.zero_point - 128)


def _join(builder: Builder, name: str, parts: list[Stored], dtype: str) -> Stored:
    """Along the channels. Bytes are joined as they are, and scaled afterwards if they differ."""
    types = {part.tensor.dtype for part in parts}
    if types == set(BYTE_RANGES):
        parts = [_as_int8(builder, name, part) for part in parts]
    elif len(types) > 1:
        parts = [builder.widened(name, part, dtype) for part in parts]
    first, counts = parts[0], [part.tensor.channels for part in parts]
    join = Join(tuple(part.tensor for part in parts[1:]))
    if len({(part.scale, part.zero_point) for part in parts}) == 1:
        return builder.move(name, join, first, (*first.tensor.hwc[:2], sum(counts)))
    zero_points = np.repeat([float(part.zero_point) for part in parts], counts)
    scales = np.repeat([part.scale for part in parts], counts)
    steps = [Affine(bias=-zero_points if zero_points.any() else 0), Affine(scales)]
    return builder.compute(name, join, first, first.tensor.like(dtype, sum(counts)), steps)


def _stored_like(array: np.ndarray, data: Stored) -> np.ndarray | None:
    """A constant in the type and at the scale of the data, if that loses nothing."""
    dtype, steps = data.tensor.dtype, array / data.scale + data.zero_point
    with np.errstate(over="ignore"):
        stored = steps if dtype in FLOATS else np.clip(np.rint(steps), *INTEGER_RANGES[dtype])
        stored = stored.astype(dtype)
    again = (stored.astype(np.float64) - data.zero_point) * data.scale
    return stored if (again.astype(np.float32) == array.astype(np.float32)).all() else None


def _side_by_side(moves: list[Move], axis: int) -> Move:
    """Of moves that have one fill, and together no more sources than a layer can read."""
    by_source = [dict(move.parts) for move in moves]
    parts = []
    for source in dict.fromkeys(source for places in by_source for source in places):
        pieces = [
            places.get(source) or Places.outside(move.shape)
            for places, move in zip(by_source, moves, strict=True)
        ]
        parts.append(Part(source, Places.concatenate(pieces, axis)))
    return Move(tuple(parts), moves[0].fill)


def _count_sources(moves: list[Move]) -> int:
    return len({part.tensor for move in moves for part in move.parts})


@dataclass
class Concat(Op):
    axis: int
    is_elementwise = True

    def fold(self, node: Node) -> Constant | None:
        parts = [value.constant for value in node.inputs if value.constant]
        arrays = [part.values if part.scale is None else part.real() for part in parts]
        joined = np.concatenate(arrays, self.axis)
        return Constant(joined) if joined.shape == trial_shape(node.output.shape) else None

    def is_linear(self, node: Node) -> bool:
        return not isinstance((node.output.shape or ())[self.axis], str)

    def batch_run(self, node: Node) -> int:
        if self.axis % node.output.rank != self.batch_axis(node):
            return super().batch_run(node)
        runs = {None if value.constant else value.batch_run for value in node.inputs}
        require(len(runs) == 1, "it is along the batch axis", Cause.BATCH_AXIS)
        return node.inputs[0].batch_run

    def _constants(self, node: Node) -> dict[Value, np.ndarray]:
        return {v: node.output.one_image_of(v.constant.real()) for v in node.inputs if v.constant}

    def check(self, node: Node) -> None:
        self._constants(node)

    def _alike(self, node: Node, builder: Builder) -> tuple[Stored, list[Move]]:
        """The parts, stored in one way."""
        stored = {value: builder.read(value) for value in node.activations()}
        constants, data = self._constants(node), next(iter(stored.values()))
        forms = {(part.tensor.dtype, part.scale, part.zero_point) for part in stored.values()}
        if len(forms) > 1 or any(_stored_like(c, data) is None for c in constants.values()):
            dtype = node.output.dtype
            stored = {v: builder.widened(node.name, part, dtype) for v, part in stored.items()}
            data = next(iter(stored.values()))
        moves = []
        for value in node.inputs:
            if value in stored:
                moves.append(builder.elements(value, stored[value], data.zero_point)[1])
            elif (array := constants[value]).size:
                exact = _stored_like(array, data)
                part = constant_tensor(array.astype(data.tensor.dtype) if exact is None else exact)
                moves.append(Move((part,), data.zero_point))
        return data, moves

    def lower(self, node: Node, builder: Builder) -> Stored:
        output, axis = node.output, self.axis % node.output.rank
        if len(node.inputs) == 1:
            return builder.read(node.inputs[0])
        joins = axis == channel_axis(output) and is_fixed(output.one_image[axis])
        if joins and len(node.activations()) == len(node.inputs):
            parts = [builder.read(value, output.layout) for value in node.inputs]
            forms = {(part.scale, part.zero_point) for part in parts}
            # Slices of one tensor cost less as one move, and other parts are written in place.
            if len(forms) > 1 or _count_sources([builder.as_move(part) for part in parts]) > 1:
                return _join(builder, node.name, parts, output.dtype)
        data, moves = self._alike(node, builder)
        while _count_sources(moves) > MAX_VIEWS:
            end = max(n for n in range(len(moves)) if _count_sources(moves[:n]) <= MAX_VIEWS)
            # The next part may have too many sources of its own.
            some = slice(end) if _count_sources(moves[:end]) > 1 else slice(end, end + 1)
            moves[some] = [
                builder.copied(node.name, _side_by_side(moves[some], axis), output.order())
            ]
        return builder.arrange(node, data, _side_by_side(moves, axis))
