from __future__ import annotations

from dataclasses import dataclass

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.layers import AveragePool, Axis, MaxPool, Window
from ..ir.op_graph import NCHW, NHWC, Node, Op, axis_order
from ..ir.steps import Affine
from .base import plain_layout, require, require_float, require_window


@dataclass
class _Pool(Op):
    def plain_layout(self) -> str:
        raise NotImplementedError

    def layouts(self, node: Node) -> tuple[str, str]:
        return self.plain_layout(), self.plain_layout()

    def lower_maximum(self, node: Node, builder: Builder, window: Window) -> Stored:
        data = builder.read(node.inputs[0], self.plain_layout())
        return builder.move(node.name, MaxPool(window), data, node.output.hwc(data.layout))

    def lower_average(
        self, node: Node, builder: Builder, window: Window, count_padding: bool
    ) -> Stored:
        data = builder.read(node.inputs[0], self.plain_layout())
        pool = AveragePool(window, data.zero_point, count_padding)
        return builder.layer(node, pool, data, [Affine(data.scale)])


@dataclass
class _Pool2d(_Pool):
    """The output's shape says whether a ragged last window counts. In one dimension, y is idle."""

    window: Window
    layout: str

    def plain_layout(self) -> str:
        return plain_layout(self.layout)

    def check(self, node: Node) -> None:
        require_window(self.window, self.layout)
        sizes, counts = (v.hwc(self.plain_layout()) for v in (node.inputs[0], node.output))
        for axis, size, count in zip((self.window.y, self.window.x), sizes, counts, strict=False):
            require(axis.dilation == 1, "it is dilated")
            last_start = (count - 1) * axis.stride - axis.pad_before
            require(
                axis.pad_before < axis.size and last_start < size, "a window holds only padding"
            )


class MaxPool2d(_Pool2d):
    keeps_quantization = True

    def check(self, node: Node) -> None:
        require(node.output.dtype != "int32", "it works on int32", Cause.DTYPE)
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        return self.lower_maximum(node, builder, self.window)


@dataclass
class AveragePool2d(_Pool2d):
    count_padding: bool

    def check(self, node: Node) -> None:
        require_float(node.output)
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        return self.lower_average(node, builder, self.window, self.count_padding)


@dataclass
class _GlobalPool(_Pool):
    axes: tuple[int, ...]  # not negative

    def plain_layout(self) -> str:
        return NHWC if 1 in self.axes else NCHW

    def window(self, node: Node) -> Window:
        height, width, _ = node.inputs[0].hwc(self.plain_layout())
        return Window(Axis(height), Axis(width))

    def check(self, node: Node) -> None:
        spatial = axis_order(node.inputs[0].rank, self.plain_layout())[:-1]
        require(
            spatial and tuple(sorted(self.axes)) == spatial,
            "it is not over an image's height and width",
        )
        require_window(self.window(node), NCHW)


class Mean(_GlobalPool):
    def check(self, node: Node) -> None:
        require_float(node.output)
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        return self.lower_average(node, builder, self.window(node), False)


class Max(_GlobalPool):
    keeps_quantization = True

    def check(self, node: Node) -> None:
        require(node.output.dtype != "int32", "it works on int32", Cause.DTYPE)
        super().check(node)

    def lower(self, node: Node, builder: Builder) -> Stored:
        return self.lower_maximum(node, builder, self.window(node))
