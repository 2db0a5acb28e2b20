from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import (
    BYTE_RANGES,
    FLOATS,
    INTEGER_RANGES,
    Axis,
    Gather,
    GivenWeights,
    Pointwise,
    Window,
)
from ..ir.op_graph import NCHW, NHWC, Constant, Decline, Node, Op, Value, trial_shape
from ..ir.steps import Affine, Round, Step
from ..ir.symbolic.expr import is_fixed
from ..ir.tensors import Tensor
from .arithmetic import widened_bytes
from .base import channel_axis, origin, plain_layout, require, require_size, require_window
from .conv_geometry import Geometry, Weights, count_shares
from .elementwise import wrap_to
from .phases import for_each_phase, phase_axis, phase_weights
from .quantization import Dequantize

_MAX_SHARES = 3  # enough for any byte less any zero point


def _require_exact_sums(weights: np.ndarray | int, dtype: str, zero_point: int) -> None:
    """`weights` are OHWI, or for given ones the number in a filter."""
    if isinstance(weights, int):
        mass = 128 * weights
    else:
        require(
            count_shares(weights) <= _MAX_SHARES,
            "its weights, less their zero point, are too large",
            Cause.QUANTIZATION,
        )
        mass = np.abs(weights.astype(np.int16)).sum(axis=(1, 2, 3), dtype=np.int64).max()
    low, high = BYTE_RANGES[dtype]
    require(low <= zero_point <= high, "its zero point is outside its type", Cause.QUANTIZATION)
    largest_input = max(zero_point - low, high - zero_point)
    require(mass * largest_input < 2**31, "its sums could overflow int32", Cause.OVERFLOW)


def _dequantizer(value: Value) -> tuple[Node, np.ndarray, np.ndarray] | None:
    """The node that makes the value from bytes, with its scale and zero point."""
    node = value.producer
    if node and isinstance(node.op, Dequantize) and node.inputs[0].dtype in BYTE_RANGES:
        try:
            node.op.check_types(node)
            return node, *node.op.parameters(node)
        except Decline:
            pass
    return None


def _as_stated(builder: Builder, node: Node, data: Stored) -> Stored:
    """The input as the bytes that the model has. They may be stored shifted, or dequantized."""
    source = _dequantizer(origin(node.inputs[0]))
    if source and data.tensor.dtype in FLOATS:
        dtype, scale = source[0].inputs[0].dtype, source[1].item()
        steps = [*data.steps_to_value(), Affine(1 / scale), Round(*BYTE_RANGES[dtype])]
        data = builder.compute(node.name, Pointwise(), data, data.tensor.like(dtype), steps)
        return dataclasses.replace(data, scale=scale)
    if not data.zero_point:
        return data
    dtype = "int8" if data.tensor.dtype == "uint8" else "uint8"
    integers = builder.widened(node.name, dataclasses.replace(data, scale=1), dtype)
    return dataclasses.replace(integers, scale=data.scale)


@dataclass
class Conv2d(Op):
    """Of floats, of dequantized tensors, or of integers less their zero points.

    With one spatial axis the window's y is idle, and with three there is a `depth`.
    """

    window: Window
    groups: int
    layout: str
    kernel_layout: str
    zero_point: int = 0
    weight_zero_point: np.ndarray | int = 0  # or one for each output channel
    depth: Axis | None = None
    is_convolution = True
    is_anchor = True
    is_transposed = False

    def layouts(self, node: Node) -> tuple[str, str]:
        return plain_layout(self.layout), plain_layout(self.layout)

    def reads(self, node: Node) -> list[Value]:
        return node.inputs[:1]

    def given_weights(self, node: Node) -> list[Value]:
        if node.inputs[1].constant:
            return []
        dequantized = self._given_integers(node)
        return [dequantized[0] if dequantized else node.inputs[1]]

    def keeps_rows_apart(self, node: Node) -> bool:
        data, y = node.inputs[0], self.window.y
        if self.is_transposed or self.depth or y.pad_before or y.pad_after or y.extent > y.stride:
            return False
        return data.rank == 3 or data.sizes(self.layouts(node)[0])[0] % y.stride == 0

    def for_stack(self, node: Node, count: int) -> tuple[Op, Value] | None:
        weights, layout = node.inputs[1], self.kernel_layout
        is_plain = not self.is_transposed and np.ndim(self.weight_zero_point) == 0
        if not (weights.constant and is_plain and weights.rank == len(layout) and self.groups > 1):
            return None
        if weights.one_image[layout.index("I")] > 1:
            return None
        repeats = [count if axis == "O" else 1 for axis in layout]
        tiled = weights.constant.rearranged(lambda array: np.tile(array, repeats))
        op = dataclasses.replace(self, groups=self.groups * count)
        return op, dataclasses.replace(weights, shape=tiled.values.shape, constant=tiled)

    def for_column(self, node: Node) -> tuple[Op, int, int] | None:
        (data, weights), y = node.inputs, self.window.y
        is_plain = not self.is_transposed and not self.zero_point and y.pad_before < y.extent
        if not (is_plain and weights.constant and data.rank == 4):
            return None
        axis = 2 if self.layouts(node)[0] == NCHW else 1
        height, results = ((value.shape or ())[axis] for value in (data, node.output))
        if isinstance(height, str) or isinstance(results, str) or not is_fixed(height):
            return None
        rows = max(results, -(-(height + max(y.pad_before, y.pad_after)) // y.stride))
        tall = dataclasses.replace(y, pad_after=max(y.extent - y.stride - y.pad_before, 0))
        return dataclasses.replace(self, window=Window(tall, self.window.x)), rows * y.stride, rows

    def fold(self, node: Node) -> Constant | None:
        """Networks project their constant positions with a window of one pixel."""
        data, weights = (value.constant for value in node.inputs)
        is_plain = self.window == Window() and self.groups == 1 and not self.depth
        layout, shape = self.layouts(node)[0], trial_shape(node.output.shape)
        if not (data and weights and is_plain and node.output.dtype in FLOATS):
            return None
        if layout not in (NCHW, NHWC) or weights.values.ndim != len(self.kernel_layout):
            return None
        axis, matrix = channel_axis(node.inputs[0], layout), self._as_ohwi(weights.real())[:, 0, 0]
        sums = np.moveaxis(np.tensordot(data.real(), matrix, (axis, 1)), -1, axis)
        return Constant(sums.astype(node.output.dtype)) if sums.shape == shape else None

    def check(self, node: Node) -> None:
        data, weights = node.inputs
        require_window(self.window, self.layout)
        require(
            sorted(self.kernel_layout) in map(sorted, ("OI", "OIW", "OIHW", "OIDHW"))
            and weights.rank == len(self.kernel_layout),
            f"its weights are not {self.kernel_layout} with a known layout",
            Cause.LAYOUT,
        )
        assert weights.shape
        require(0 not in weights.shape, "it has an empty tensor")
        require(
            all(isinstance(n, int) for n in weights.shape),
            "its weights' shape is not known",
            Cause.SHAPE,
        )
        if data.dtype in FLOATS:
            agree = weights.dtype == data.dtype and node.output.dtype in FLOATS
            require(agree, "its input, weights and result differ in type", Cause.DTYPE)
        else:
            self._check_integers(node)
        if not weights.constant:
            self._given_strides(node)
        is_integral = weights.constant and weights.constant.values.dtype.kind in "iu"
        shares = min(count_shares(self._integers(node)), _MAX_SHARES) if is_integral else 1
        rows, columns, window = self._geometry(node).plan(shares)
        require_size(rows.size, columns.size, data.hwc(self.layouts(node)[0])[2])
        require_window(window, self.layout)

    def lower(self, node: Node, builder: Builder) -> Stored:
        data = builder.read(node.inputs[0], self.layouts(node)[0])
        dtype, constant = node.inputs[0].dtype, node.inputs[1].constant
        if not constant and self.given_weights(node)[0].dtype == "int8":
            data = _as_stated(builder, node, data)
        steps: list[Step] = wrap_to(node.output.dtype)
        in_integers = True
        if dtype in FLOATS:
            try:
                integers, scales = self._scaled_by_filter(node, builder) or (data, data.scale)
                steps, data = [Affine(self._weight_scales(node, integers) * scales)], integers
            except Decline as why:
                builder.in_float[node] = str(why)
                data, in_integers = builder.widened(node.name, data, dtype), False
        weights: Weights
        if constant is None:
            tensor = builder.given_weights[self.given_weights(node)[0]]
            weights = GivenWeights(tensor, *self._given_strides(node))
        elif in_integers:
            weights = self._integers(node)
        else:
            floats = constant.values if constant.scale is None else constant.real()
            weights = self._as_ohwi(floats).astype(dtype)
        data = dataclasses.replace(data, zero_point=data.zero_point + self.zero_point)
        return self._add_layers(node, builder, data, weights, steps)

    def _add_layers(
        self, node: Node, builder: Builder, data: Stored, weights: Weights, steps: list[Step]
    ) -> Stored:
        data, conv = self._geometry(node).prepare(builder, node.name, data, weights)
        return builder.layer(node, conv, data, steps)

    def _geometry(self, node: Node) -> Geometry:
        axes = [*([self.depth] if self.depth else []), self.window.y, self.window.x]
        layout = self.layouts(node)[0]
        sizes, counts = (
            (value.sizes(layout) if self.depth else value.hwc(layout))[:-1]
            for value in (node.inputs[0], node.output)
        )
        return Geometry(axes, sizes, counts, self.groups, self.is_transposed)

    def _as_odhwi(self, array: np.ndarray) -> np.ndarray:
        """A view, in which a transposed convolution still has its own meaning of O and I."""
        absent = "".join(axis for axis in "DHW" if axis not in self.kernel_layout)
        layout = self.kernel_layout + absent
        array = array.reshape(array.shape + (1,) * len(absent))
        return array.transpose([layout.index(axis) for axis in "ODHWI"])

    def _grouped(self, array: np.ndarray) -> np.ndarray:
        """A view by group, filter, depth, y, x and input channel."""
        array = self._as_odhwi(array)
        return array.reshape(self.groups, -1, *array.shape[1:])

    def _as_ohwi(self, array: np.ndarray) -> np.ndarray:
        groups, filters, depth, height, width, channels = (array := self._grouped(array)).shape
        return array.reshape(groups * filters, depth * height, width, channels)

    def _integers(self, node: Node) -> np.ndarray:
        assert node.inputs[1].constant
        weights = self._as_ohwi(node.inputs[1].constant.values)
        if not np.any(self.weight_zero_point):
            return weights
        return weights - np.asarray(self.weight_zero_point, np.int64).reshape(-1, 1, 1, 1)

    def _filter_size(self, node: Node) -> int:
        return math.prod(_shape(node.inputs[1])) // node.output.hwc(self.layouts(node)[0])[2]

    def _check_integers(self, node: Node) -> None:
        data, weights = node.inputs
        require(node.output.dtype in INTEGER_RANGES, "its sums are not integers", Cause.DTYPE)
        dtype, zero_point = widened_bytes(data) or (data.dtype, 0)
        require(dtype in BYTE_RANGES, "its input is not 8-bit", Cause.QUANTIZATION)
        zero_point += self.zero_point
        if weights.constant:
            require(
                weights.constant.values.dtype.kind in "iu",
                "its weights are not integers",
                Cause.DTYPE,
            )
            _require_exact_sums(self._integers(node), dtype, zero_point)
            return
        require(weights.dtype == "int8", "its weights are neither constants nor int8")
        require(
            zero_point == 0 and not np.any(self.weight_zero_point),
            "it has a zero point and its weights are not constants",
            Cause.QUANTIZATION,
        )
        _require_exact_sums(self._filter_size(node), dtype, zero_point)

    def _by_filter(self, node: Node, scale: np.ndarray) -> np.ndarray:
        scales = self._grouped(np.broadcast_to(scale, _shape(node.inputs[1])))
        # Along the axes that it was broadcast over, one element stands for all.
        taps = (slice(None) if stride else slice(1) for stride in scales.strides[2:])
        scales = scales[(slice(None), slice(None), *taps)]
        first = scales[:, :, :1, :1, :1, :1]
        require(
            (scales == first).all(),
            "its weights' scales are not by output channel",
            Cause.QUANTIZATION,
        )
        return first.reshape(-1)

    def _given_integers(self, node: Node) -> tuple[Value, np.ndarray] | None:
        """The int8 weights behind a dequantize, and their scales, if they can be used as such."""
        data, weights = _dequantizer(origin(node.inputs[0])), _dequantizer(node.inputs[1])
        if not data or not weights or data[1].size > 1 or data[2].any() or weights[2].any():
            return None
        integers = weights[0].inputs[0]
        try:
            require(integers.dtype == "int8", "they are not int8", Cause.QUANTIZATION)
            _require_exact_sums(self._filter_size(node), data[0].inputs[0].dtype, 0)
            return integers, self._by_filter(node, weights[1])
        except Decline:
            return None

    def _scaled_by_filter(self, node: Node, builder: Builder) -> tuple[Stored, np.ndarray] | None:
        """The bytes behind an input with a scale for each channel, if no sum mixes two scales."""
        value, layout = node.inputs[0], self.layouts(node)[0]
        source = builder.computes(value) and node.inputs[1].constant and _dequantizer(value)
        if not source or source[1].shape[channel_axis(value, layout)] == 1:
            return None
        integers, zero_point = source[0].inputs[0], int(source[2].flat[0])
        by_group = source[1].astype(np.float64).reshape(self.groups, -1)
        if (by_group != by_group[:, :1]).any() or (source[2] != zero_point).any():
            return None
        data, filters = builder.read(integers, layout), node.output.hwc(layout)[2]
        data = dataclasses.replace(data, zero_point=data.zero_point + zero_point)
        return data, by_group[:, 0].repeat(filters // self.groups)

    def _weight_scales(self, node: Node, data: Stored) -> np.ndarray:
        """Raises Decline unless this convolution of floats can be done in integers."""
        constant = node.inputs[1].constant
        if constant is None:
            if given := self._given_integers(node):
                return given[1]
            raise Decline("its weights are not constants with a valid scale", Cause.QUANTIZATION)
        if constant.scale is None:
            raise Decline("its weights are not quantized", Cause.QUANTIZATION)
        require(
            data.tensor.dtype in BYTE_RANGES,
            "its input is not 8-bit with one zero point, and one scale for each group",
            Cause.QUANTIZATION,
        )
        _require_exact_sums(self._integers(node), data.tensor.dtype, data.zero_point)
        return self._by_filter(node, constant.scale)

    def _given_strides(self, node: Node) -> tuple[int, tuple[int, ...]]:
        """The offset and strides of GivenWeights, read off a view of as many bytes."""
        shape = _shape(node.inputs[1])
        require_size(1, shape[0], math.prod(shape[1:]))
        whole = np.empty(shape, np.int8)
        view = self._grouped(whole)
        group, filters, z, y, x, channel = view.strides
        depth, height = view.shape[2:4]
        require(1 in (depth, height) or z == y * height, "its weights' D and H are apart")
        strides = group, filters, y if height > 1 else z, x, channel
        return view.ctypes.data - whole.ctypes.data, strides


def _shape(weights: Value) -> tuple[int, ...]:
    return int(weights.batch), *weights.image_shape


class Conv2dTranspose(Conv2d):
    """The output's shape gives the output padding.

    In the weights, I counts all input channels and O the output channels of one group.
    """

    is_transposed = True

    def _grouped(self, array: np.ndarray) -> np.ndarray:
        array = self._as_odhwi(array)[:, ::-1, ::-1, ::-1]
        return np.moveaxis(array.reshape(*array.shape[:-1], self.groups, -1), -2, 0)

    def _add_layers(
        self, node: Node, builder: Builder, data: Stored, weights: Weights, steps: list[Step]
    ) -> Stored:
        y, x = self.window.y, self.window.x
        phases, hwc = (y.stride, x.stride), node.output.hwc(data.layout)
        is_plain = self.groups == y.dilation == x.dilation == 1 and not self.depth
        if phases == (1, 1) or not is_plain or isinstance(weights, GivenWeights):
            return super()._add_layers(node, builder, data, weights, steps)
        y, height, rows = phase_axis(y, hwc[0])
        x, width, columns = phase_axis(x, hwc[1])
        weights = phase_weights(weights, phases)
        geometry = Geometry((y, x), data.tensor.hwc[:2], (height, width))
        data, conv = geometry.prepare(builder, node.name, data, weights)
        folded = Tensor(node.output.dtype, height, width, len(weights))
        data = builder.compute(node.name, conv, data, folded, for_each_phase(steps, phases))
        return builder.move(node.name, Gather(rows, columns, phases=phases), data, hwc)


class Dense(Conv2d):
    """The last axis times a matrix, which is a convolution with a window of one pixel."""

    is_convolution = False

    def __init__(
        self,
        kernel_layout: str = "IO",
        zero_point: int = 0,
        weight_zero_point: np.ndarray | int = 0,
    ) -> None:
        super().__init__(Window(), 1, NHWC, kernel_layout, zero_point, weight_zero_point)

    def layouts(self, node: Node) -> tuple[str, str]:
        return (NCHW, NCHW) if node.output.rank == 2 else (NHWC, NHWC)

    def batch_axis(self, node: Node) -> int:
        axis = node.inputs[0].batch_axis
        require(axis < node.inputs[0].rank - 1, "it sums over the batch axis", Cause.BATCH_AXIS)
        require(node.inputs[1].rank == 2, "its weights are not a matrix")
        return axis

    def check(self, node: Node) -> None:
        require(node.inputs[1].rank == 2, "its weights are not a matrix")
        super().check(node)
