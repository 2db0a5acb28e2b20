"""Translates convolutions and dense layers, with or without zero points."""

from __future__ import annotations

from typing import Any

from tvm import relay

from ..graph import ops
from ..graph.ops.base import require
from .recipe import Recipe, layout_of, shape_of, window_of


def _settings(call: relay.Call) -> tuple[Any, int, str, str]:
    attrs, kernel_layout = call.attrs, str(call.attrs.kernel_layout)
    require(sorted(kernel_layout) == list("HIOW"), f"its weights are {kernel_layout}")
    sizes = [shape_of(call.args[1])[kernel_layout.index(axis)] for axis in "HW"]
    layout = layout_of(attrs, attrs.data_layout)
    return window_of(attrs, sizes), int(attrs.groups), layout, kernel_layout


def with_multiplier_merged(shape: Any, kernel_layout: str) -> list[Any]:
    """In Relay, a depthwise convolution's O may count the groups, and I each one's filters."""
    sizes = dict(zip(kernel_layout, shape, strict=True))
    sizes.update(O=sizes["O"] * sizes["I"], I=1)
    return list(sizes.values())


def conv2d(call: relay.Call, **zero_points: Any) -> Recipe:
    window, groups, layout, kernel_layout = _settings(call)
    data, weights = call.args[:2]
    shape, dtype = shape_of(weights), weights.checked_type.dtype
    if shape[kernel_layout.index("O")] != shape_of(call)[layout.index("C")]:
        axes = tuple(kernel_layout.index(axis) for axis in "OIHW")
        shape, kernel_layout = tuple(shape[axis] for axis in axes), "OIHW"
        weights = Recipe(ops.Transpose(axes), [weights], dtype, shape)
        weights = Recipe(ops.Reshape(), [weights], dtype, with_multiplier_merged(shape, "OIHW"))
    return Recipe(ops.Conv2d(window, groups, layout, kernel_layout, **zero_points), [data, weights])


def conv2d_transpose(call: relay.Call, **zero_points: Any) -> Recipe:
    return Recipe(ops.Conv2dTranspose(*_settings(call), **zero_points), call.args[:2])


def dense(call: relay.Call, **zero_points: Any) -> Recipe:
    return Recipe(ops.Dense("OI", **zero_points), call.args[:2])


def matmul(call: relay.Call) -> Recipe:
    require(not call.attrs.transpose_a, "its input is transposed")
    return Recipe(ops.Dense("OI" if call.attrs.transpose_b else "IO"), call.args)
