"""What a Relay call translates to, and the readers of its types and attributes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relay

from .._reasons import Cause
from ..graph import ops
from ..graph.ir.layers import Axis, Window
from ..graph.ops.base import require, require_layout

ANY_SIZE = "any"


@dataclass(eq=False)
class Recipe:
    """An op, on Relay expressions, arrays and the results of other recipes.

    The outermost has the call's type. For the others, `shape` is that of the first input unless it
    is given.
    """

    op: ops.Op
    inputs: Sequence[Any]
    dtype: str = "float32"
    shape: Sequence[int | str] | None = None

    def expressions(self) -> list[relay.Expr]:
        found = []
        for item in self.inputs:
            if isinstance(item, Recipe):
                found += item.expressions()
            elif not isinstance(item, np.ndarray | np.generic):
                found.append(item)
        return found


def sizes_of(shape: Sequence[Any]) -> tuple[int | str, ...]:
    return tuple(int(size) if isinstance(size, tvm.tir.IntImm) else ANY_SIZE for size in shape)


def shape_of(expr: relay.Expr) -> tuple[int | str, ...]:
    return sizes_of(expr.checked_type.shape)


def constant_of(expr: relay.Expr, what: str) -> np.ndarray:
    require(isinstance(expr, relay.Constant), f"its {what} is not a constant", Cause.NOT_CONSTANT)
    return np.asarray(expr.data.numpy())


def one_number(expr: relay.Expr, what: str) -> Any:
    values = np.unique(constant_of(expr, what))
    require(values.size == 1, f"its {what} is not one number")
    return values.item()


def axis_of(axis: Any, expr: relay.Expr) -> int:
    return int(axis) % max(len(shape_of(expr)), 1)


def axes_of_window(attrs: Any, sizes: Sequence[Any]) -> list[Axis]:
    require(
        not any(isinstance(size, str) for size in sizes),
        "its window is not constant",
        Cause.NOT_CONSTANT,
    )
    # One number pads all sides, and one for each axis pads both its ends.
    rank = len(sizes)
    pads = [int(pad) for pad in attrs.padding] * (2 * rank // len(attrs.padding))
    return [
        Axis(int(sizes[i]), int(attrs.strides[i]), int(attrs.dilation[i]), pads[i], pads[i + rank])
        for i in range(rank)
    ]


def window_of(attrs: Any, sizes: Sequence[Any]) -> Window:
    """Of the last two axes. With only one, y is idle."""
    *_, y, x = Axis(), *axes_of_window(attrs, sizes)
    return Window(y, x)


def layout_of(attrs: Any, layout: str) -> str:
    require(attrs.out_layout in ("", layout), "it changes the layout", Cause.LAYOUT)
    require_layout(str(layout))
    return str(layout)
