"""Slices, pads and resizes: each output index along an axis comes from an input index."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import BYTE_RANGES, FLOATS, Gather, Interpolate, Split
from ..ir.op_graph import NCHW, NHWC, Constant, Decline, Node, Op, axis_order
from ..ir.steps import Affine
from .base import channel_axis, plain_layout, require, require_float, require_layout


def flat_rows(indices: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    """Indices into the height, from broadcastable ones into the axes that make it up."""
    rows = np.zeros((), np.int64)
    for index, size in zip(indices, sizes, strict=True):
        rows = np.where((rows < 0) | (index < 0), -1, rows * size + index)
    return rows.ravel()


def gather(builder: Builder, name: str, data: Stored, op: Gather) -> Stored:
    height, width, channels = data.tensor.hwc
    if np.array_equal(op.rows, np.arange(height)) and np.array_equal(op.columns, np.arange(width)):
        return data
    return builder.move(name, op, data, (len(op.rows), len(op.columns), channels))


class _Sampling(Op):
    is_elementwise = True
    keeps_quantization = True

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        """For each index of the output along an axis, that of the input, or -1 for the fill."""
        raise NotImplementedError

    def filled(self, node: Node, builder: Builder, data: Stored) -> tuple[Stored, float]:
        """The data in a form that can hold the fill, and the fill in that form."""
        return data, data.zero_point

    def _sources(self, node: Node, axis: int) -> np.ndarray:
        return self.sources(node, axis, node.inputs[0].image_shape[axis - 1])

    def _layout(self, node: Node) -> str:
        """One in which the channels that remain are neighbours."""
        for layout in (node.output.layout, NCHW, NHWC):
            channels = self._sources(node, channel_axis(node.output, layout))
            if channels[0] >= 0 and (np.diff(channels) == 1).all():
                return layout
        raise Decline("it rearranges both the first axis after the batch and the last")

    def check(self, node: Node) -> None:
        for axis, count in enumerate(node.output.image_shape, 1):
            require(
                len(self._sources(node, axis)) == count,
                "its output has an unexpected shape",
                Cause.SHAPE,
            )
        self._layout(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        value, layout = node.inputs[0], self._layout(node)
        data, fill = self.filled(node, builder, builder.read(value, layout))
        *spatial, channels = (self._sources(node, a) for a in axis_order(value.rank, layout))
        if len(channels) < data.tensor.channels:
            hwc = *data.tensor.hwc[:2], len(channels)
            data = builder.move(node.name, Split(int(channels[0])), data, hwc)
        if not spatial:
            return data
        rows = flat_rows(np.ix_(*spatial[:-1]), value.sizes(layout)[:-2])
        return gather(builder, node.name, data, Gather(rows, spatial[-1], fill))


@dataclass
class Slice(_Sampling):
    ranges: Mapping[int, slice]  # by axis, which is not negative

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        return np.arange(size)[self.ranges.get(axis, slice(None))]

    def fold(self, node: Node) -> Constant | None:
        constant = node.inputs[0].constant
        assert constant
        values, scale = constant.values, constant.scale
        index = tuple(self.ranges.get(axis, slice(None)) for axis in range(values.ndim))
        scale = None if scale is None else np.broadcast_to(scale, values.shape)[index]
        return Constant(values[index], scale)

    def check(self, node: Node) -> None:
        batch = self.ranges.get(0, slice(None))
        require(
            not batch.start and batch.step in (None, 1),
            "it changes the batch axis",
            Cause.BATCH_AXIS,
        )
        super().check(node)


@dataclass
class Pad(_Sampling):
    widths: Sequence[tuple[int, int]]  # before and after each axis
    mode: str = "constant"
    value: float = 0.0

    def __post_init__(self) -> None:
        self.keeps_quantization = self.mode != "constant" or self.value == 0

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        indices, widths = np.arange(size), self.widths[axis]
        if self.mode == "constant":
            return np.pad(indices, widths, constant_values=-1)
        return np.pad(indices, widths, self.mode)  # type: ignore[call-overload]

    def filled(self, node: Node, builder: Builder, data: Stored) -> tuple[Stored, float]:
        dtype = node.output.dtype
        if self.keeps_quantization:
            return data, data.zero_point
        if dtype in BYTE_RANGES:
            return data, int(self.value) + data.zero_point
        return builder.widened(node.name, data, dtype), np.array(self.value).astype(dtype).item()

    def check(self, node: Node) -> None:
        require(self.mode in ("constant", "reflect", "edge", "wrap"), f"its mode is {self.mode}")
        require(np.min(self.widths) >= 0, "it pads by a negative width")
        dtype = node.output.dtype
        most = float(np.finfo(dtype).max) if dtype in FLOATS else 2**24
        low, high = BYTE_RANGES.get(dtype, (-most, most))
        require(low <= self.value <= high, "its fill is out of range", Cause.LIMIT)
        super().check(node)


_HALF, _SLACK = np.float32(0.5), np.float32(1e-5)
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

    def __post_init__(self) -> None:
        self.keeps_quantization = self.method == "nearest_neighbor"

    def layouts(self, node: Node) -> tuple[str, str]:
        return plain_layout(self.layout), plain_layout(self.layout)

    def _positions(self, size: int, count: int) -> np.ndarray:
        """Where each output index lies on the input."""
        indices, ratio = np.arange(count, dtype=np.float32), np.float32(size) / np.float32(count)
        centres = (indices + _HALF) * ratio
        positions = {
            "asymmetric": indices * ratio,
            "half_pixel": centres - _HALF,
            "pytorch_half_pixel": (centres - _HALF) * (count > 1),
            "tf_half_pixel_for_nn": centres,
            "align_corners": indices * (np.float32(size - 1) / np.float32(max(count - 1, 1))),
        }
        require(self.coordinates in positions, f"its coordinates are {self.coordinates}")
        return np.clip(positions[self.coordinates], 0, size - 1)

    def sources(self, node: Node, axis: int, size: int) -> np.ndarray:
        if axis == channel_axis(node.output):
            return np.arange(size)
        positions = self._positions(size, node.output.image_shape[axis - 1])
        rounding = self.rounding or ("round" if self.coordinates == "align_corners" else "floor")
        require(rounding in _ROUNDINGS, f"it rounds by {rounding}")
        return _ROUNDINGS[rounding](positions).astype(np.int64)

    def check(self, node: Node) -> None:
        require_layout(self.layout)
        require(self.method in ("nearest_neighbor", "linear"), f"its method is {self.method}")
        if self.method == "linear":
            require_float(node.output)
            require(node.output.rank <= 4, "it interpolates in three dimensions")
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        if self.method != "linear":
            return super().lower(node, builder)
        data = builder.read(node.inputs[0], node.output.layout)
        rows, columns = map(self._positions, data.tensor.hwc[:2], node.output.hwc()[:2])
        op = Interpolate(rows, columns, data.zero_point)
        return builder.layer(node, op, data, [Affine(data.scale)])
