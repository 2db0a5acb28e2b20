"""What a rule sees of the node that it converts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
from tvm import relax

from ..._data.onnx_file import node_attributes
from ..onnx_ops.open_shapes import Reader
from ..onnx_ops.operands import Inputs, constant, dtype_of, emit, literal, sizes_of, typed
from ..size_algebra import Size, are_same, is_open
from .counts import Counts, Lane, need

op = relax.op
Convert = Callable[[onnx.NodeProto, Inputs], list[Any]]


class Padded(NamedTuple):
    """A tensor for all images, with each counted axis at its capacity. Padding is arbitrary."""

    rows: relax.Expr
    lane: Lane
    is_index: bool = False  # it is never negative


def counting(size: Size) -> relax.Expr:
    return typed(op.arange(0, size, 1, "int64"))


def part(rows: relax.Expr, first: Size, count: Size) -> relax.Expr:
    """Along the last axis."""
    return typed(op.strided_slice(rows, [rows.ty.ndim - 1], [first], [first + count], [1], True))


@dataclass
class Site:
    node: onnx.NodeProto
    opset: int
    inputs: Inputs  # at their real sizes, as are the results
    results: list[Any]
    padded: list[Padded | None]
    lane: Lane
    counts: Counts
    read: Reader
    convert: Convert

    def attribute(self, name: str, default: Any = None) -> Any:
        return node_attributes(self.node).get(name, default)

    def given(self, place: int) -> Any:
        return self.inputs[place] if place < len(self.inputs) else None

    def integers(self, place: int) -> list[Size]:
        """The elements of a setting, or none if it is left out."""
        items = [] if self.given(place) is None else self.read(self.inputs[place])
        need(items is not None)
        return items or []

    def shape(self, place: int = 0) -> list[Size]:
        return sizes_of(self.inputs[place])

    def axis(self, default: int = 0) -> int:
        return int(self.attribute("axis", default) % len(self.shape()))

    def is_counted(self, *sizes: Size) -> bool:
        return bool(self.counts.within(*sizes))

    def room(self, shape: Sequence[Size] | None = None) -> list[Size]:
        """The padded shape for a real one, or else for the result's."""
        shape = sizes_of(self.results[0]) if shape is None else shape
        return [self.lane.images, *map(self.counts.capacity, shape)]

    def rows(self, place: int = 0) -> relax.Expr:
        if padded := self.padded[place]:
            return padded.rows
        return self.for_each_image(self.inputs[place], self.shape(place))

    def for_each_image(self, tensor: relax.Expr, shape: Sequence[Size]) -> relax.Expr:
        """Broadcasts it."""
        wanted = [self.lane.images, *shape]
        return emit(op.broadcast_to(tensor, wanted))

    def is_index(self, place: int) -> bool:
        padded, known = self.padded[place], constant(self.inputs[place])
        return padded.is_index if padded else known is not None and bool((known >= 0).all())

    def count(self, size: Size, rank: int) -> relax.Expr:
        """To broadcast against a padded tensor of that rank."""
        values = self.counts.values(size)
        if not values.ty.ndim:
            return values
        return typed(op.reshape(values, [self.lane.images, *[1] * (rank - 1)]))

    def filled(self, fill: Any, axes: Sequence[int] | None = None, place: int = 0) -> relax.Expr:
        """An input, with that in the padding of those axes."""
        rows, shape = self.rows(place), self.shape(place)
        for axis in range(len(shape)) if axes is None else axes:
            if self.is_counted(shape[axis]):
                room = sizes_of(rows)[axis + 1]
                places = op.reshape(counting(room), [room, *[1] * (len(shape) - axis - 1)])
                is_real = op.less(places, self.count(shape[axis], len(shape) + 1))
                rows = typed(op.where(is_real, rows, literal(fill, dtype_of(rows))))
        return rows

    def from_start(self, indices: relax.Expr, size: Size) -> relax.Expr:
        indices = typed(op.astype(indices, "int64"))
        later = op.add(indices, self.count(size, indices.ty.ndim))
        return typed(op.where(op.less(indices, literal(0, "int64")), later, indices))

    def again(self, inputs: Inputs, **attributes: Any) -> list[Any]:
        """The usual converter, for other inputs. An attribute of None is left out."""
        node = onnx.NodeProto()
        node.CopyFrom(self.node)
        node.input[:] = ["" if x is None else f"input{at}" for at, x in enumerate(inputs)]
        del node.attribute[:]
        node.attribute.extend(one for one in self.node.attribute if one.name not in attributes)
        given = {name: value for name, value in attributes.items() if value is not None}
        node.attribute.extend(onnx.helper.make_attribute(*item) for item in given.items())
        return self.convert(node, [x if x is None else emit(x) for x in inputs])


def are_numbers(*sizes: Size) -> bool:
    return not any(map(is_open, sizes))


def have_same_sizes(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(are_same, a, b))
