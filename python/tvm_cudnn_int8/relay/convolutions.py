"""Translates convolutions and dense layers, with or without zero points."""

from __future__ import annotations

from typing import Any

from tvm import relay

from ..graph import ops
from ..graph.ops.base import require
from .recipe import Recipe, axes_of_window, layout_of, shape_of, window_of


def _window_sizes(call: relay.Call) -> list[int | str]:
    layout, spatial = str(call.attrs.kernel_layout), "DHW"[5 - len(shape_of(call)) :]
    require(sorted(layout) == sorted("OI" + spatial), f"its weights are {layout}")
    return [shape_of(call.args[1])[layout.index(axis)] for axis in spatial]


def _settings(call: relay.Call) -> tuple[Any, int, str, str]:
    attrs, window = call.attrs, window_of(call.attrs, _window_sizes(call))
    return window, int(attrs.groups), layout_of(attrs, attrs.data_layout), str(attrs.kernel_layout)


def other_rank(op: type[ops.Conv2d], call: relay.Call) -> Recipe:
    """A convolution in one or three dimensions."""
    axes = axes_of_window(call.attrs, _window_sizes(call))
    return Recipe(op(*_settings(call), depth=axes[0] if len(axes) == 3 else None), call.args)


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
