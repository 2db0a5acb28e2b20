"""Reductions over any axes but the batch's. The output's rank says whether those are kept."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir import layers
from ..ir.layers import BYTE_RANGES, FLOATS, AveragePool, Axis, MaxPool, Reduce, ReduceKind, Window
from ..ir.op_graph import NCHW, NHWC, Constant, Node, Op, Value, are_fixed, axis_order, trial_shape
from ..ir.steps import Affine, MultiplyTensor, Step
from ..ir.symbolic.arrays import scalar
from ..ir.symbolic.expr import is_fixed, most, smallest
from ..ir.tensors import Tensor
from .arithmetic import Subtract
from .base import (
    channel_axis,
    fits_one_window,
    layout_with_channels,
    require,
    require_float,
    require_rearrangeable,
)
from .elementwise import Cast
from .formula import Formula
from .functions import Function
from .operands import constant_tensor

_NARROW = ("bool", *BYTE_RANGES)
_LONGEST_OF_INTEGERS = 2**22  # kernels add them in float64


def collapsed(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def divided_by(count: int, node: Node) -> Step:
    if is_fixed(count):
        return Affine(1 / count)
    return MultiplyTensor(constant_tensor(1 / scalar(count, "f4"), node.output, "float32"), 0)


def batch_axis_beside(axes: Sequence[int], value: Value) -> int:
    require(value.batch_axis not in axes, "it is over the batch axis", Cause.BATCH_AXIS)
    return value.batch_axis


@dataclass
class Reduction(Op):
    axes: tuple[int, ...]  # not negative
    folds_by_image = True

    def fold(self, node: Node) -> Constant | None:
        constant, shape = node.inputs[0].constant, trial_shape(node.output.shape)
        reduce = _IN_NUMPY.get(type(self))
        if not (constant and constant.values.size and reduce) or shape is None:
            return None
        if not are_fixed(node.inputs[0], self.axes):
            return None
        array = constant.real() if node.inputs[0].dtype in FLOATS else constant.values
        return Constant(np.reshape(reduce(array, self.axes), shape).astype(node.output.dtype))

    def count(self, node: Node) -> int:
        return math.prod(node.inputs[0].one_image[axis] for axis in self.axes)

    def _sources(self, node: Node) -> list[int]:
        """The input's axis for each of the output's."""
        rank = node.inputs[0].rank
        return [axis for axis in range(rank) if node.output.rank == rank or axis not in self.axes]

    def natural_layout(self, node: Node) -> str | None:
        data, sources = node.inputs[0], self._sources(node)
        if node.output.rank in (data.rank, 0) or channel_axis(data) not in sources:
            return data.layout
        return layout_with_channels(sources.index(channel_axis(data)), node.output)

    def batch_axis(self, node: Node) -> int:
        return self._sources(node).index(batch_axis_beside(self.axes, node.inputs[0]))

    def check(self, node: Node) -> None:
        require_float(node.inputs[0])
        require_rearrangeable(node.inputs[0])

    def reduce(
        self,
        node: Node,
        builder: Builder,
        kind: ReduceKind,
        steps: Sequence[Step] = (),
        value: Value | None = None,
    ) -> Stored:
        """Of the node's input, or of another value with its shape."""
        value, output = value or node.inputs[0], node.output
        data, sources = builder.read(value), self._sources(node)
        kept = [sources[axis] for axis in output.order() if sources[axis] not in self.axes]
        # An index counts the axes in their own order. Other results are read fastest as they lie.
        order = range(value.rank) if "arg" in kind else value.order(data.layout)
        view = builder.view(value, [kept, [axis for axis in order if axis in self.axes]])
        result = Tensor(output.dtype, *output.hwc())
        source = Stored(view.tensor, output.layout)
        if kind in ("max", "min") and view.tensor.dtype in BYTE_RANGES:
            op = Reduce((dataclasses.replace(view, zero_point=0, scale=1.0),), kind)
            stored = builder.move(node.name, op, source, result.hwc)
            return data.held_in(stored.tensor).read_as(output.layout)
        return builder.compute(node.name, Reduce((view,), kind), source, result, steps)


def require_summable(value: Value, count: int) -> None:
    """Sums of integers saturate. That is right for int64, and bytes never get so far."""
    source = value.producer
    is_narrow = source and isinstance(source.op, Cast) and source.inputs[0].dtype in _NARROW
    if value.dtype == "int64" or (value.dtype == "int32" and is_narrow):
        require(smallest(count) <= _LONGEST_OF_INTEGERS, "it sums over 2^22 integers", Cause.LIMIT)
    else:
        require_float(value)


class Sum(Reduction):
    def check(self, node: Node) -> None:
        require_summable(node.inputs[0], self.count(node))
        require_rearrangeable(node.inputs[0])

    def lower(self, node: Node, builder: Builder) -> Stored:
        if node.output.dtype in FLOATS or most(self.count(node)) * 255 < 2**24:
            return self.reduce(node, builder, "sum")
        formula = Formula(node, builder)  # bytes would be summed in float32
        integers = formula.stepped(formula.given(node.inputs[0], "int32"), [], "int32")
        return self.reduce(node, builder, "sum", value=integers)


class _Poolable(Reduction):
    """Over all of an image's pixels, it is a pool."""

    def _pooled_layout(self, node: Node) -> str | None:
        data, layout = node.inputs[0], NHWC if 1 in self.axes else NCHW
        is_pool = data.rank > 2 and tuple(sorted(self.axes)) == axis_order(data.rank, layout)[:-1]
        return layout if is_pool else None

    def layouts(self, node: Node) -> tuple[str, str] | None:
        # Of three axes, the one that is reduced may as well be the channels.
        layout = self._pooled_layout(node)
        return (layout, layout) if layout and node.inputs[0].rank > 3 else None

    def pool_window(self, node: Node, builder: Builder) -> Window | None:
        data = node.inputs[0]
        if not data.has_batch_first or builder.read(data).layout != self._pooled_layout(node):
            return None
        height, width, _ = data.hwc(self._pooled_layout(node))
        return Window(Axis(height), Axis(width)) if fits_one_window(height, width) else None


class Mean(_Poolable):
    def lower(self, node: Node, builder: Builder) -> Stored:
        if not (window := self.pool_window(node, builder)):
            return self.reduce(node, builder, "sum", [divided_by(self.count(node), node)])
        data = builder.read(node.inputs[0])
        pool = AveragePool(window, data.zero_point, False)
        return builder.layer(node, pool, data, [Affine(data.scale)])


def _require_ordered(value: Value) -> None:
    require(value.dtype != "bool", "it works on bool", Cause.DTYPE)
    require_rearrangeable(value)


class Max(_Poolable):
    keeps_quantization = True

    def check(self, node: Node) -> None:
        _require_ordered(node.inputs[0])

    def lower(self, node: Node, builder: Builder) -> Stored:
        data = builder.read(node.inputs[0])
        if data.tensor.dtype == "int32" or not (window := self.pool_window(node, builder)):
            return self.reduce(node, builder, "max")
        return builder.move(node.name, MaxPool(window), data, node.output.hwc(data.layout))


class BatchMax(Op):
    """The maximum over the first axis, broadcast along it again. No other op mixes images."""

    def natural_layout(self, node: Node) -> str | None:
        return node.inputs[0].layout

    def check(self, node: Node) -> None:
        require_float(node.output)

    def lower(self, node: Node, builder: Builder) -> Stored:
        data = builder.widened(node.name, builder.read(node.inputs[0]), node.output.dtype)
        return builder.layer(node, layers.BatchMax(), data, [])


class Min(Reduction):
    keeps_quantization = True

    def check(self, node: Node) -> None:
        _require_ordered(node.inputs[0])

    def lower(self, node: Node, builder: Builder) -> Stored:
        return self.reduce(node, builder, "min")


class ArgMax(Reduction):
    """The first of equals. Several axes count as one."""

    kind: ReduceKind = "argmax"

    def check(self, node: Node) -> None:
        _require_ordered(node.inputs[0])

    def lower(self, node: Node, builder: Builder) -> Stored:
        return self.reduce(node, builder, self.kind)


class ArgMin(ArgMax):
    kind = "argmin"


@dataclass
class SumOfSquares(Reduction):
    divisor: int = 1

    def lower(self, node: Node, builder: Builder) -> Stored:
        return self.reduce(node, builder, "sum_squares", [divided_by(self.divisor, node)])


@dataclass
class Variance(Reduction):
    """With `is_root`, the standard deviation."""

    is_root: bool = False

    def lower(self, node: Node, builder: Builder) -> Stored:
        formula = Formula(node, builder)
        x = formula.given(node.inputs[0])
        shape = collapsed(x.one_image, self.axes)
        deviations = formula.apply(Subtract(), x, formula.apply(Mean(self.axes), x, shape=shape))
        average = SumOfSquares(self.axes, self.count(node))
        result = formula.apply(average, deviations, shape=shape)
        return formula.result(formula.apply(Function("sqrt"), result) if self.is_root else result)


_IN_NUMPY: dict[type, Callable[..., np.ndarray]] = {
    Sum: np.sum,
    Mean: np.mean,
    Max: np.max,
    Min: np.min,
}
# Under the names that Relax and Relay share.
REDUCTIONS: dict[str, type[Reduction]] = {
    kind.__name__.lower(): kind for kind in (Sum, Mean, Max, Min, ArgMax, ArgMin)
}
