from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from ..._reasons import Cause, Reason
from ..ir.layers import CHANNEL_ALIGNMENT, FLOATS, Window
from ..ir.op_graph import NCHW, NHWC, Decline, Node, Op, Value
from ..ir.symbolic.arrays import OpenArray, compact
from ..ir.symbolic.expr import is_fixed, smallest, typical

MAX_WINDOW = 2**15
_MAX_EXTENT = 2**24
_MAX_REARRANGED = 2**28
_MAX_PADDED_ELEMENTS = 2**31 - 1
_LAYOUTS = {
    **dict.fromkeys(("NCW", "NCHW", "NCDHW"), NCHW),
    **dict.fromkeys(("NWC", "NHWC", "NDHWC"), NHWC),
}


@dataclass
class Opaque(Op):
    """An op that we have no translation for. Without a reason it is plumbing, and not reported."""

    reason: Reason | None
    is_convolution: bool = False
    # It defines something that later nodes may use without naming it as an input.
    is_barrier: bool = False

    def check(self, node: Node) -> None:
        assert self.reason  # plumbing is never checked
        raise Decline(*self.reason)


def origin(value: Value) -> Value:
    """The value before the ops that only move it."""
    while value.producer and value.producer.op.keeps_quantization:
        value = value.producer.inputs[0]
    return value


def require(holds: object, text: str, cause: Cause = Cause.FORM) -> None:
    if not holds:
        raise Decline(text, cause)


def require_float(value: Value) -> None:
    require(value.dtype in FLOATS, f"it works on {value.dtype}, not floats", Cause.DTYPE)


def require_size(height: int, width: int, channels: int) -> None:
    height, width, channels = map(smallest, (height, width, channels))
    require(
        max(height, width, channels) <= _MAX_EXTENT
        and height * width * (channels + -channels % CHANNEL_ALIGNMENT) <= _MAX_PADDED_ELEMENTS,
        "one image of it has 2^31 elements or more, or over 2^24 along an axis",
        Cause.LIMIT,
    )


def fits_one_window(height: int, width: int) -> bool:
    """An open size is taken to fit if it is a side of an image, and not if it is a length."""
    is_image = is_fixed(height, width) or 1 not in (height, width)
    return is_image and max(typical(height, 4096), typical(width, 4096)) <= MAX_WINDOW


def require_fixed_sizes(*values: Value) -> None:
    sizes = (size for value in values for size in value.shape or ())
    require(is_fixed(*sizes), "it needs sizes that are known at compile time", Cause.SHAPE)


def require_rearrangeable(value: Value) -> None:
    """An index map may take a number for each element."""
    require(
        smallest(math.prod(value.one_image)) <= _MAX_REARRANGED,
        "it rearranges over 2^28 elements",
        Cause.LIMIT,
    )


def plain_layout(layout: str) -> str:
    """NCHW or NHWC for their like of any rank. Any other stays, to be declined."""
    return _LAYOUTS.get(layout, layout)


def require_layout(layout: str) -> None:
    require(layout in _LAYOUTS, f"its layout is {layout}, not NCHW or NHWC", Cause.LAYOUT)


def require_window(window: Window, layout: str) -> None:
    require_layout(layout)
    numbers = [*dataclasses.astuple(window.y), *dataclasses.astuple(window.x)]
    require(
        min(numbers) >= 0 and max(numbers) <= MAX_WINDOW, "its window is out of range", Cause.LIMIT
    )


def channel_axis(value: Value, layout: str | None = None) -> int:
    return value.order(layout)[-1]


def layout_with_channels(axis: int, value: Value) -> str | None:
    """The layout that has this axis for its channels, if one does."""
    return {value.rank - 1: NHWC, 1: NCHW}.get(axis % value.rank)


def with_rank_of(array: np.ndarray, value: Value) -> np.ndarray:
    require(array.ndim <= value.rank, "its constant has more dimensions than its input")
    return value.one_image_of(array)


def by_channel(array: np.ndarray, value: Value) -> np.ndarray | float | None:
    """A constant that broadcasts against `value`, as one number or one for each channel."""
    array = with_rank_of(array, value)
    if isinstance(array, OpenArray) and isinstance(array := compact(array), OpenArray):
        return None
    flat = array.reshape(-1).astype(np.float64)
    if (flat == flat[0]).all():
        return float(flat[0])
    return flat if array.shape[channel_axis(value)] == flat.size else None


def per_channel(array: np.ndarray, value: Value) -> np.ndarray | float:
    """The same, for an op that can use no other."""
    require(np.isfinite(array).all(), "its constant is not finite")
    values = by_channel(array, value)
    if values is None:
        raise Decline("its constant varies along an axis that is not the channels")
    return values
