"""Slices, pads and resizes: each output index along an axis comes from an input index."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import BYTE_RANGES, FLOATS, Gather, Interpolate
from ..ir.op_graph import (
    Constant,
    Decline,
    Node,
    Op,
    are_fixed,
    axis_order,
    for_each_image,
    trial_shape,
)
from ..ir.steps import Affine
from ..ir.symbolic.algebra import less, maximum, minimum, select
from ..ir.symbolic.arrays import (
    arange,
    broadcast_to,
    compact,
    from_indices,
    padded_indices,
    scalar,
    take,
)
from ..ir.symbolic.expr import is_fixed
from .arithmetic import Add
from .base import (
    channel_axis,
    plain_layout,
    require,
    require_fixed_sizes,
    require_float,
    require_layout,
)
from .formula import Formula
from .quantization import Quantize
from .taps import Taps, cubic_taps, linear_taps


def flat_rows(indices: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Indices into the height, from broadcastable ones into the axes that make it up."""
    rows = np.zeros((), np.int64)
    for index, size in zip(indices, sizes, strict=True):
        rows = np.where((rows < 0) | (index < 0), -1, rows * size + index)
    return rows.ravel()


def gather(builder: Builder, name: str, data: Stored, op: Gather) -> Stored:
    height, width, channels = data.tensor.hwc
    if np.array_equal(op.rows, arange(height)) and np.array_equal(op.columns, arange(width)):
        return data
    return builder.move(name, op, data, (op.rows.size, op.columns.size, channels))


def _along_each_axis(pick: Callable[..., Any], sources: Sequence[np.ndarray], array: Any) -> Any:
    for axis, along in enumerate(sources):
        array = pick(array, along, axis)
    return array


class _Sampling(Op):
    is_elementwise = True
    keeps_quantization = True

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        """For each index of the output along an axis, that of the input, or -1 for the fill."""
        raise NotImplementedError

    def filled(self, node: Node, builder: Builder, data: Stored) -> tuple[Stored, float]:
        """The data in a form that can hold the fill, and the fill in that form."""
        return data, data.zero_point

    def pads(self) -> bool:
        """Whether any source is -1."""
        return False

    def keeps(self, axis: int) -> bool:
        """Whether the order along an axis stays, given that its size does."""
        return True

    def batch_axis(self, node: Node) -> int:
        axis = node.inputs[0].batch_axis
        require(self.keeps(axis), "it changes the batch axis", Cause.BATCH_AXIS)
        return axis

    def _sources(self, node: Node) -> list[np.ndarray]:
        return [self.sources(node, *each) for each in enumerate(node.inputs[0].one_image)]

    def fold(self, node: Node) -> Constant | None:
        constant, shape = node.inputs[0].constant, trial_shape(node.output.shape)
        assert constant
        try:
            sources = self._sources(node)
        except Decline:
            return None
        if tuple(along.size for along in sources) != shape:
            return None
        return constant.rearranged(lambda array: _along_each_axis(take, sources, array))

    def check(self, node: Node) -> None:
        counts = tuple(along.size for along in self._sources(node))
        require(counts == node.output.one_image, "its output has an unexpected shape", Cause.SHAPE)

    def lower(self, node: Node, builder: Builder) -> Stored:
        value, sources = node.inputs[0], self._sources(node)
        data, fill = self.filled(node, builder, builder.read(value))
        data, move = builder.elements(value, data, fill if self.pads() else None)
        pick = functools.partial(_along_each_axis, lambda at, *how: at.take(*how), sources)
        return builder.moved(node, data, move, pick)


def _output_shape(node: Node) -> tuple[int, ...]:
    shape = node.output.one_image if node.activations() else trial_shape(node.output.shape)
    require(shape and len(shape) == node.inputs[0].rank, "it changes the rank")
    assert shape
    return shape


@dataclass
class Slice(_Sampling):
    ranges: Mapping[int, slice]  # by axis, which is not negative

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        part = self.ranges.get(axis, slice(None))
        if is_fixed(size, part.start, part.stop):
            return np.arange(size)[part]
        step, shape = part.step or 1, _output_shape(node)
        first = -(step < 0) if part.start is None else part.start
        first = select(less(first, 0), first + size, first)
        # It cannot start past the other end, since a region has no empty tensor.
        first = maximum(first, 0) if step > 0 else minimum(first, size - 1)
        return from_indices([shape[axis]], np.int64, lambda at: first + at * step)

    def keeps(self, axis: int) -> bool:
        part = self.ranges.get(axis, slice(None))
        return not part.start and part.step in (None, 1)


@dataclass
class Repeat(_Sampling):
    """To the output's shape, which has the input's rank: each element, or else each whole axis."""

    each_element: bool

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        count = _output_shape(node)[axis]
        return from_indices(
            [count], np.int64, lambda at: at // (count // size) if self.each_element else at % size
        )

    def batch_run(self, node: Node) -> int:
        data = node.inputs[0]
        assert data.shape and node.output.shape
        times = for_each_image(node.output.shape[data.batch_axis], data.shape[data.batch_axis])
        return data.batch_run * (times if self.each_element else 1)


@dataclass
class Pad(_Sampling):
    widths: Sequence[tuple[int, int]]  # before and after each axis
    mode: str = "constant"
    value: float = 0.0

    def __post_init__(self) -> None:
        self.keeps_quantization = self.mode != "constant" or self.value == 0

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        return padded_indices(size, *self.widths[axis], self.mode)

    def pads(self) -> bool:
        return self.mode == "constant" and any(map(any, self.widths))

    def fold(self, node: Node) -> Constant | None:
        return None

    def filled(self, node: Node, builder: Builder, data: Stored) -> tuple[Stored, float]:
        dtype = node.output.dtype
        if self.keeps_quantization:
            return data, data.zero_point
        if dtype in BYTE_RANGES:
            return data, int(self.value) + data.zero_point
        with np.errstate(over="ignore"):
            is_half = data.tensor.dtype == "float16" and float(np.float16(self.value)) == self.value
        if is_half and data.scale == 1:
            return data, self.value
        return builder.widened(node.name, data, dtype), np.array(self.value).astype(dtype).item()

    def check(self, node: Node) -> None:
        require(self.mode in ("constant", "reflect", "edge", "wrap"), f"its mode is {self.mode}")
        require(np.min(self.widths) >= 0, "it pads by a negative width")
        dtype = node.output.dtype
        most = float(np.finfo(dtype).max) if dtype in FLOATS else 2**24
        low, high = BYTE_RANGES.get(dtype, (-most, most))
        fits = low <= self.value <= high or (dtype in FLOATS and math.isinf(self.value))
        require(fits, "its fill is out of range", Cause.LIMIT)
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        """A layer's own fill is finite. "Same" padding before a max pool is minus infinity."""
        output = node.output
        if not self.pads() or math.isfinite(self.value):
            return super().lower(node, builder)
        saturates = all(isinstance(reader.op, Quantize) for reader in output.consumers)
        if saturates and output.dtype == "float32" and not output.is_output:
            largest = math.copysign(np.finfo(np.float32).max, self.value)
            return Pad(self.widths, value=largest).lower(node, builder)
        border = np.zeros((1,) * output.rank)
        for axis, along in enumerate(self._sources(node)):
            if any(self.widths[axis]):
                is_outside = along.reshape(along.size, *[1] * (output.rank - 1 - axis)) < 0
                border = np.where(is_outside, self.value, border)
        formula = Formula(node, builder)
        x = formula.apply(Pad(self.widths), formula.given(node.inputs[0]), shape=output.one_image)
        return formula.result(formula.apply(Add(), x, border))


_ONE, _HALF, _SLACK = np.float32(1), np.float32(0.5), np.float32(1e-5)
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round": lambda x: np.floor(x + _HALF),
    "round_to_even": np.rint,
    "round_prefer_floor": lambda x: np.ceil(x - _HALF),
    "round_prefer_ceil": lambda x: np.floor(x + _HALF),
    "floor": lambda x: np.floor(x + _SLACK),
    "ceil": lambda x: np.ceil(x - _SLACK),
}


@dataclass
class Resize(_Sampling):
    """To the output's shape. The settings are named as in TVM, and computed in float32 as there."""

    layout: str
    method: str
    coordinates: str
    rounding: str
    cubic_alpha: float = -0.75
    excludes_outside: bool = False
    needs_batch_first = True

    def __post_init__(self) -> None:
        self.keeps_quantization = self.method == "nearest_neighbor"

    def layouts(self, node: Node) -> tuple[str, str]:
        return plain_layout(self.layout), plain_layout(self.layout)

    def for_stack(self, node: Node, count: int) -> tuple[Op]:
        return (self,)

    def fold(self, node: Node) -> Constant | None:
        constant, shape = node.inputs[0].constant, trial_shape(node.output.shape)
        assert constant
        if not shape or not constant.values.size:
            return None
        if not is_fixed(*shape, *constant.values.shape):
            few = compact(constant.values)  # as the mask of ones that DETR makes if given none
            is_even = self.keeps_quantization and few.size == 1 and constant.scale is None
            return Constant(broadcast_to(few, shape)) if is_even else None
        try:
            self._check_settings(node)
            along = self._taps(constant.values.shape, shape)
        except Decline:
            return None
        if not all(are_fixed(value, list(along)) for value in (node.inputs[0], node.output)):
            return None
        for axis, taps in along.items():
            if self.keeps_quantization:
                pick = functools.partial(np.take, indices=taps.indices[0], axis=axis)
                constant = constant.rearranged(pick)
            else:
                constant = Constant(taps.of_array(constant.real(), axis).astype(node.output.dtype))
        return constant

    def _taps(self, before: Sequence[int], after: Sequence[int]) -> dict[int, Taps]:
        """By spatial axis."""

        def along(size: int, count: int) -> Taps:
            if self.method == "cubic":
                positions = self._positions(size, count, reach=1)
                return cubic_taps(positions, size, self.cubic_alpha, self.excludes_outside)
            if self.method == "linear":
                return linear_taps(self._positions(size, count), size)
            return Taps(self._nearest(size, count)[None], np.ones((1, count)))

        axes = axis_order(len(after), plain_layout(self.layout))[:-1]
        return {axis: along(before[axis], after[axis]) for axis in axes}

    def _positions(self, size: int, count: int, reach: int = 0) -> np.ndarray:
        """Where each output index lies on the input, or up to `reach` beyond it."""
        indices, old, new = arange(count, np.float32), scalar(size, "f4"), scalar(count, "f4")
        ratio, last = old / new, old - _ONE
        centres = (indices + _HALF) * ratio
        positions = {
            "asymmetric": indices * ratio,
            "half_pixel": centres - _HALF,
            "pytorch_half_pixel": (centres - _HALF) * (new > _ONE),
            "tf_half_pixel_for_nn": centres,
            "align_corners": indices * (last / np.maximum(new - _ONE, _ONE)),
        }
        require(self.coordinates in positions, f"its coordinates are {self.coordinates}")
        return np.clip(positions[self.coordinates], -reach, last + _ONE * reach if reach else last)

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        if axis in (0, channel_axis(node.output)):
            return arange(size)
        return self._nearest(size, node.output.image_shape[axis - 1])

    def _nearest(self, size: int, count: int) -> np.ndarray:
        positions = self._positions(size, count)
        rounding = self.rounding or ("round" if self.coordinates == "align_corners" else "floor")
        require(rounding in _ROUNDINGS, f"it rounds by {rounding}")
        return _ROUNDINGS[rounding](positions).astype(np.int64)

    def _has_taps(self, node: Node) -> bool:
        """Whether no single layer can do it."""
        return self.method == "cubic" or (self.method == "linear" and node.output.rank > 4)

    def _check_settings(self, node: Node) -> None:
        require_layout(self.layout)
        if not self.keeps_quantization:
            require(self.method in ("linear", "cubic"), f"its method is {self.method}")
            require_float(node.output)

    def check(self, node: Node) -> None:
        self._check_settings(node)
        if self._has_taps(node):
            require_fixed_sizes(node.inputs[0], node.output)
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        if self._has_taps(node):
            formula = Formula(node, builder)
            x = formula.given(node.inputs[0])
            for axis, taps in self._taps(x.one_image, node.output.one_image).items():
                x = taps.of_term(formula, x, axis)
            return formula.result(x)
        if self.method != "linear":
            return super().lower(node, builder)
        data = builder.read(node.inputs[0], node.output.layout)
        rows, columns = map(self._positions, data.tensor.hwc[:2], node.output.hwc()[:2])
        op = Interpolate(rows, columns, data.zero_point)
        return builder.layer(node, op, data, [Affine(data.scale)])
