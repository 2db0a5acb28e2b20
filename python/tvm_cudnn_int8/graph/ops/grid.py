"""Samples an image at coordinates that a tensor gives: each corner is a row that is looked up."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause
from ..builder import Builder, Stored
from ..ir.op_graph import NCHW, NHWC, Node, Op, Value
from .arithmetic import Add, Multiply, Subtract
from .base import require, require_fixed_sizes, require_float, require_rearrangeable, require_size
from .elementwise import Cast, Clip
from .formula import Formula
from .functions import Function
from .indexing import TakeAlong
from .logic import Compare
from .reduction import Sum
from .shape import Reshape, Transpose
from .take import Take

# How far right, and how far down, each corner lies from the first.
_CORNERS = {"bilinear": np.array([[0.0, 1, 0, 1], [0, 0, 1, 1]]), "nearest": np.zeros((2, 1))}


def _affine(formula: Formula, x: Value, scale: float, bias: float) -> Value:
    return formula.apply(Add(), formula.apply(Multiply(), x, np.array(scale)), np.array(bias))


def _reflected(formula: Formula, x: Value, low: float, span: float) -> Value:
    """Folds it to and fro between `low` and `low + span`."""
    turns = _affine(formula, x, 0.5 / span, -0.5 * low / span)
    rest = formula.apply(Subtract(), turns, formula.apply(Function("round_even"), turns))
    return _affine(formula, formula.apply(Function("abs"), rest), 2 * span, low)


@dataclass
class GridSample(Op):
    """Takes NCHW data, and a grid [N, 2, H, W] of x and y, which run from -1 to 1."""

    method: str
    padding: str
    aligns_corners: bool

    def layouts(self, node: Node) -> tuple[str, str]:
        return NCHW, NCHW

    def batch_axis(self, node: Node) -> int:
        require(super().batch_axis(node) == 0, "it changes the batch axis", Cause.BATCH_AXIS)
        return 0

    def check(self, node: Node) -> None:
        require(node.output.rank == 4, "it interpolates in three dimensions")
        require(self.method in _CORNERS, f"its method is {self.method}")
        require(self.padding in ("zeros", "border", "reflection"), f"it pads by {self.padding}")
        require_fixed_sizes(*node.inputs)
        for value in node.inputs:
            require_float(value)
            require_rearrangeable(value)
            if value.constant:
                node.output.one_image_of(value.constant.values)
        height, width, channels = node.output.hwc()
        require_size(1, height * width * 4, channels)
        require_size(1, node.inputs[0].hwc()[0] * node.inputs[0].hwc()[1], channels)

    def _along(self, formula: Formula, grid: Value, axis: int, size: int) -> tuple[Value, Value]:
        """Each corner's index and weight along x or y."""
        offsets = _CORNERS[self.method][axis]
        shape = *grid.one_image[:-1], len(offsets)
        given = formula.apply(Take(2, "fast"), grid, np.full(len(offsets), axis), shape=shape)
        span = size - self.aligns_corners
        position = _affine(formula, given, span / 2, (size - 1) / 2)
        if self.padding == "reflection" and span:
            position = _reflected(formula, position, (size - 1 - span) / 2, span)
        margin = 2 * (self.padding == "zeros")
        position = formula.apply(Clip(-margin, size - 1 + margin), position)
        rounding = Function("round_even" if self.method == "nearest" else "floor")
        corner = formula.apply(Add(), formula.apply(rounding, position), offsets)
        index = formula.apply(Clip(0, size - 1), corner)
        weight = formula.apply(Compare("equal"), index, corner)
        if self.method == "bilinear":
            distance = formula.apply(Function("abs"), formula.apply(Subtract(), position, corner))
            weight = formula.apply(Multiply(), _affine(formula, distance, -1, 1), weight)
        return index, weight

    def lower(self, node: Node, builder: Builder) -> Stored:
        formula = Formula(node, builder)

        def by_pixel(value: Value) -> Value:
            images, channels, height, width = value.one_image
            lines = formula.apply(Reshape(), value, shape=(images, channels, height * width))
            shape = images, height * width, channels
            return formula.apply(Transpose((0, 2, 1)), lines, shape=shape, layout=NHWC)

        operands = list(map(formula.given, node.inputs))
        data, grid = map(by_pixel, operands)
        images, channels, height, width = operands[0].one_image
        x, across = self._along(formula, grid, 0, width)
        y, down = self._along(formula, grid, 1, height)
        _, points, corners = x.one_image
        pixel = formula.apply(Add(), formula.apply(Multiply(), y, np.array(float(width))), x)
        pixel = formula.apply(Cast(), pixel, dtype="int32")
        pixel, weight = (
            formula.apply(Reshape(), term, shape=(images, points * corners, 1))
            for term in (pixel, formula.apply(Multiply(), across, down))
        )
        rows = formula.apply(TakeAlong(1), data, pixel, shape=(images, points * corners, channels))
        rows = formula.apply(Multiply(), rows, weight)
        rows = formula.apply(Reshape(), rows, shape=(images, points, corners, channels))
        sums = formula.apply(Sum((2,)), rows, shape=(images, points, channels))
        shape = images, channels, points
        return formula.result(formula.apply(Transpose((0, 2, 1)), sums, shape=shape, layout=NCHW))
