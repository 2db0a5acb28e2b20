"""Ops in which each element has an index of its own: to read it by, or to write it by."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored, constant_tensor
from ..ir.factoring import as_view
from ..ir.layers import Embedding
from ..ir.op_graph import (
    NHWC,
    Constant,
    Decline,
    Images,
    Node,
    Op,
    Value,
    for_each_image,
    is_open,
    trial_shape,
)
from ..ir.places import Places, compact
from ..ir.steps import BEYOND_INT32, IntegerClamp
from ..ir.symbolic.expr import is_fixed, needs_fixed_size, smallest
from ..ir.tensors import Tensor
from ..ir.views import View
from .arithmetic import Add, Multiply
from .base import require, require_fixed_sizes, require_rearrangeable, require_size
from .concat import Concat
from .formula import Formula
from .product import place_result
from .sampling import Slice
from .shape import Reshape
from .take import Take

_ACROSS_IMAGES = "its indices do not treat each image alike"


def _plain(constant: Constant) -> np.ndarray:
    return constant.values if constant.scale is None else constant.real()


def _require_narrow(value: Value) -> None:
    if value.constant and value.dtype == "int64":
        fits = (np.abs(value.constant.values) < BEYOND_INT32).all()
        require(fits, "its constant does not fit int32", Cause.LIMIT)


@dataclass
class TakeAlong(Op):
    """Takes data, and indices along `axis` that have the output's shape or broadcast to it.

    A negative index counts from the end.
    """

    axis: int  # not negative

    def fold(self, node: Node) -> Constant | None:
        data, indices = (value.constant for value in node.inputs)
        assert data and indices
        size, known = (node.inputs[0].shape or ())[self.axis], indices.values
        if isinstance(size, str) or not ((known >= -size) & (known < size)).all():
            return None
        corner = tuple(slice(None if at == self.axis else n) for at, n in enumerate(known.shape))
        return data.rearranged(lambda array: np.take_along_axis(array[corner], known, self.axis))

    def natural_layout(self, node: Node) -> str | None:
        return None if node.inputs[0].constant else node.inputs[0].layout

    def batch_axis(self, node: Node) -> int:
        axis = super().batch_axis(node)
        is_whole = len({(value.shape or ())[axis] for value in node.inputs}) == 1
        require(axis != self.axis and is_whole, "it picks along the batch axis", Cause.BATCH_AXIS)
        return axis

    def _one_image(self, node: Node, value: Value) -> np.ndarray:
        assert value.constant
        return node.output.one_image_of(_plain(value.constant))

    def _data_shape(self, node: Node) -> tuple[int, ...]:
        data = node.inputs[0]
        return self._one_image(node, data).shape if data.constant else data.one_image

    def check(self, node: Node) -> None:
        data, indices = node.inputs
        require_fixed_sizes(*(node.inputs if indices.constant else ()))
        _require_narrow(data)
        shape = self._data_shape(node)
        pairs = enumerate(zip(node.output.one_image, shape, strict=True))
        fits = all(count <= size for axis, (count, size) in pairs if axis != self.axis)
        require(fits and all(shape), "an index is outside its axis")
        require_rearrangeable(node.output)
        if indices.constant:
            known, size = self._one_image(node, indices), shape[self.axis]
            require(((known >= -size) & (known < size)).all(), "an index is outside its axis")
        else:
            is_small = smallest(math.prod(shape)) < 2**28
            require(is_small, "it picks from over 2^28 elements", Cause.LIMIT)
            require_size(1, math.prod(node.output.one_image), 1)

    def _corner(self, node: Node, places: Places) -> Places:
        """Along the other axes, the indices may cover only the start."""
        for axis, count in enumerate(node.output.one_image):
            places = places if axis == self.axis else places.take(np.arange(count), axis)
        return places

    def _moved(self, node: Node, builder: Builder) -> Stored:
        indices = compact(self._one_image(node, node.inputs[1]))

        def picked(term: np.ndarray) -> np.ndarray:
            varies = term.shape[self.axis] > 1
            return compact(np.take_along_axis(term, indices, self.axis)) if varies else term

        def change(places: Places) -> Places:
            places = self._corner(node, places)
            return Places(node.output.one_image, picked(places.pixel), picked(places.channel))

        data, move = builder.elements(node.inputs[0])
        return builder.arrange(node, data, move.map(change))

    def _rows(self, formula: Formula, indices: Value, outer: Sequence[int], size: int) -> Value:
        """In a table that nests `axis` and then the outer axes, so that -1 is still the last."""
        shape = indices.one_image
        own = [n if axis in outer else 1 for axis, n in enumerate(shape)]
        if (count := math.prod(own)) == 1:
            return indices
        if not is_fixed(size, count):
            needs_fixed_size()
        bounded = formula.stepped(indices, [IntegerClamp(-size - 1, size)], "int32")
        starts = formula.apply(Multiply(), bounded, np.array(count, np.int32))
        return formula.apply(Add(), starts, np.arange(count, dtype=np.int32).reshape(own))

    def lower(self, node: Node, builder: Builder) -> Stored:
        indices = node.inputs[1]
        if indices.constant:
            return self._moved(node, builder)
        formula, full = Formula(node, builder), node.output.one_image
        # Along the inner axes all elements share an index, so they make up the rows of a table.
        others = [axis for axis in range(len(full)) if axis != self.axis]
        parts = builder.elements(indices)[1].parts
        inner = [
            a for a in others if full[a] > 1 and not any(at.varies_along(a) for _, at in parts)
        ]
        outer = [axis for axis in others if axis not in inner]
        shape = [1 if axis in inner else n for axis, n in enumerate(full)]
        firsts = Slice(dict.fromkeys(inner, slice(1)))
        size = self._data_shape(node)[self.axis]
        rows = formula.apply(firsts, formula.given(indices, "int32"), shape=shape)
        rows = self._rows(formula, rows, outer, size)
        picks = builder.read(rows)
        if picks.zero_point:
            picks = builder.widened(node.name, picks, "int32")
        data, table = self._table(node, formula, builder, [[self.axis, *outer], inner])
        kept = sorted((self.axis, *outer))
        views = builder.view(rows, [kept], data=picks), table
        result = Tensor(table.tensor.dtype, 1, math.prod(shape), table.shape[1])
        result = builder.add(node.name, Embedding(views), views[0].tensor, result)
        placed = place_result(builder, node, result, Places.of(result), [*kept, *inner])
        return dataclasses.replace(placed, scale=data.scale, zero_point=data.zero_point)

    def _table(
        self, node: Node, formula: Formula, builder: Builder, axes: list[list[int]]
    ) -> tuple[Stored, View]:
        value, shape = node.inputs[0], list(node.output.one_image)
        shape[self.axis] = self._data_shape(node)[self.axis]
        corner = tuple(map(slice, shape))
        if not value.constant:
            data = formula.apply(Slice(dict(enumerate(corner))), formula.given(value), shape=shape)
            return builder.read(data), builder.view(data, axes)
        array = self._one_image(node, value)[corner].transpose([*axes[0], *axes[1]])
        array = array.reshape(-1, math.prod(shape[axis] for axis in axes[1]))
        table = as_view(*constant_tensor(array.astype(Tensor(value.dtype, 1, 1, 1).dtype)))
        assert table
        return Stored(table.tensor, NHWC), table


def _numbered(shape: Sequence[int], images: Images | None) -> tuple[np.ndarray, np.ndarray]:
    """For each element of some images: which image it is of, and its place within that."""
    if images is None:
        return np.zeros(shape, np.int32), np.arange(math.prod(shape)).reshape(shape)
    axis, size = images.axis, images.size
    own = np.arange(math.prod(shape) // shape[axis] * size)
    own = own.reshape(*shape[:axis], size, *shape[axis + 1 :])
    image, within = np.divmod(np.arange(shape[axis]), size)
    image = image.reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.broadcast_to(image, shape), own.take(within, axis)


class Scatter(Op):
    """Takes data, constant indices [..., k] into its first k axes, and the slices to put there.

    That is how exporters write an assignment to a part of a tensor. It is a concatenation of the
    data and the new slices, and a pick from that.
    """

    def _axes(self, node: Node) -> tuple[int, int]:
        """How many of the data's axes are indexed, and how many of the updates' list them."""
        indices = node.inputs[1]
        require(indices.constant, "its indices are not constants", Cause.NOT_CONSTANT)
        return indices.one_image[-1], indices.rank - 1

    def _places(self, node: Node, shape: Sequence[int]) -> tuple[np.ndarray, ...]:
        assert node.inputs[1].constant
        known = node.inputs[1].constant.values
        is_inside = ((known >= 0) & (known < np.array(shape[: known.shape[-1]]))).all()
        require(is_inside, "an index is outside its axis")
        return tuple(np.moveaxis(known, -1, 0))

    def fold(self, node: Node) -> Constant | None:
        data, _, updates = (value.constant for value in node.inputs)
        assert data and updates
        result = _plain(data).astype(node.output.dtype)
        with contextlib.suppress(Decline):
            result[self._places(node, result.shape)] = _plain(updates)
            return Constant(result)
        return None

    def natural_layout(self, node: Node) -> str | None:
        return None if node.inputs[0].constant else node.inputs[0].layout

    def batch_axis(self, node: Node) -> int:
        (data, _, updates), (depth, listed) = node.inputs, self._axes(node)
        if not data.constant:
            return data.batch_axis
        axis = updates.batch_axis
        require(axis >= listed or axis < depth, _ACROSS_IMAGES, Cause.BATCH_AXIS)
        return axis if axis < listed else axis - listed + depth

    def batch_run(self, node: Node) -> int:
        assert node.output.shape
        first = self.reads(node)[0]
        return for_each_image(node.output.shape[self.batch_axis(node)], first.batch)

    def _images_of_updates(self, node: Node) -> Images:
        updates, (depth, listed), images = node.inputs[2], self._axes(node), node.output.images
        assert images and updates.shape
        if not updates.constant:
            size = updates.one_image[updates.batch_axis]
            return Images(updates.batch, updates.batch_axis, size, size)
        if images.batch == 1:
            return Images(1, 0, updates.one_image[0], updates.one_image[0])
        axis = images.axis if images.axis < depth else images.axis - depth + listed
        size = axis < updates.rank and for_each_image(updates.shape[axis], images.batch)
        require(size, _ACROSS_IMAGES, Cause.BATCH_AXIS)
        return Images(images.batch, axis, size, size)

    def _sources(self, node: Node) -> np.ndarray:
        """For each of one image's slices, the update that replaces it, or -1."""
        (_, indices, updates), (depth, listed) = node.inputs, self._axes(node)
        shape, given = trial_shape(node.output.shape), trial_shape(updates.shape)
        images, theirs = node.output.images, self._images_of_updates(node)
        require(shape and given and images, _ACROSS_IMAGES, Cause.BATCH_AXIS)
        assert shape and given and images and indices.constant
        is_indexed = images.batch != 1 and images.axis < depth
        if images.batch != 1:
            is_counted = isinstance(images.batch, int) or indices.constant.uncounted is not None
            is_beside = theirs.axis - listed == images.axis - depth and not is_open(indices)
            is_apart = is_counted and theirs.axis < listed if is_indexed else is_beside
            require(is_apart, _ACROSS_IMAGES, Cause.BATCH_AXIS)
        image, update = _numbered(given[:listed], theirs if is_indexed else None)
        places, sources = self._places(node, shape), np.full(shape[:depth], -1)
        sources[places] = update
        if not is_indexed:
            return sources.ravel()
        is_own = (_numbered(shape[:depth], images)[0][places] == image).all()
        require(is_own, _ACROSS_IMAGES, Cause.BATCH_AXIS)
        return Value(sources.shape, "int64", images=images).one_image_of(sources).ravel()

    def _parts(self, node: Node) -> list[Value | np.ndarray]:
        """The data and the updates, of which a constant is cut down to one image."""
        data, _, updates = node.inputs
        like = node.output, Value(updates.shape, "", images=self._images_of_updates(node))
        return [
            model.one_image_of(_plain(value.constant)) if value.constant else value
            for value, model in zip((data, updates), like, strict=True)
        ]

    def check(self, node: Node) -> None:
        require(self._axes(node)[0] and node.inputs[2].rank, "it has a tensor with no known axes")
        require_fixed_sizes(*node.inputs)
        require_rearrangeable(node.output)
        for value in node.inputs:
            _require_narrow(value)
        for value in self.reads(node):
            is_whole = value.batch_run == value.one_image[value.batch_axis]
            require(is_whole, _ACROSS_IMAGES, Cause.BATCH_AXIS)
        self._sources(node)
        self._parts(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        formula, sources, dtype = Formula(node, builder), self._sources(node), node.output.dtype
        width = math.prod(node.output.one_image) // len(sources)

        def as_rows(part: Value | np.ndarray) -> Value | np.ndarray:
            if not isinstance(part, Value):
                return part.reshape(-1, width)
            shape = math.prod(part.one_image) // width, width
            return formula.apply(Reshape(), formula.given(part, dtype), shape=shape)

        data, updates = map(as_rows, self._parts(node))
        shape = len(sources) + int((updates.shape or ())[0]), width
        both = formula.apply(Concat(0), data, updates, shape=shape, dtype=dtype)
        picks = np.where(sources < 0, np.arange(len(sources)), sources + len(sources))
        return formula.result(
            formula.apply(Take(0, "fast"), both, picks, shape=(len(sources), width))
        )
