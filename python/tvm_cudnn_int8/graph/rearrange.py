"""Reshapes and transposes of a stored value, in as few layers as the format allows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from .ir.layers import Gather, Reshape
from .ir.op_graph import NCHW, NHWC, Value, as_hwc

if TYPE_CHECKING:
    from .lower import Builder, Stored


def _has_one_order(hwc: tuple[int, int, int]) -> bool:
    """Whether CHW and HWC list the elements alike."""
    return hwc[0] * hwc[1] == 1 or hwc[2] == 1


def reshape(
    builder: Builder, name: str, data: Stored, hwc: tuple[int, int, int], layout: str
) -> Stored:
    """Keeps the order of the elements: that of the data's layout becomes that of `layout`."""
    planar = data.layout == NCHW
    before = builder.writer(data.tensor)
    if (
        before
        and isinstance(before.op, Reshape)
        and (before.op.result_planar == planar or _has_one_order(data.tensor.hwc))
    ):
        data, planar = data.held_in(before.input), before.op.source_planar
    op = Reshape(planar, layout == NCHW)
    if data.tensor.hwc == hwc and (op.source_planar == op.result_planar or _has_one_order(hwc)):
        return data.read_as(layout)
    return builder.move(name, op, data, hwc).read_as(layout)


def permute(
    builder: Builder,
    name: str,
    data: Stored,
    value: Value,
    have: tuple[int, ...],
    want: tuple[int, ...],
) -> Stored:
    """From one nesting of a value's axes in the arena to another. The result reads as NHWC."""

    def sizes(axes: tuple[int, ...]) -> list[int]:
        return [value.image_shape[axis - 1] for axis in axes]

    # A reshape can rotate the axes, which brings the wanted channels to the end.
    data, cut = data.read_as(NHWC), have.index(want[-1]) + 1
    if cut == len(have) - 1:
        data = data.read_as(NCHW)
    elif cut < len(have):
        hwc = 1, math.prod(sizes(have[cut:])), math.prod(sizes(have[:cut]))
        if cut == 1:
            hwc = as_hwc(sizes(have[cut:] + have[:cut]))
        data = reshape(builder, name, data, hwc, NCHW).read_as(NHWC)
    have = have[cut:] + have[:cut]
    # A gather then reorders the pixels, as the rows of an image that is one pixel wide.
    pixels = np.arange(math.prod(sizes(have[:-1])))
    rows = pixels.reshape(sizes(have[:-1])).transpose([have.index(a) for a in want[:-1]]).ravel()
    if (rows != pixels).any():
        column = len(rows), 1, sizes(have)[-1]
        data = reshape(builder, name, data, column, NHWC)
        data = builder.move(name, Gather(rows, np.arange(1)), data, column)
    return reshape(builder, name, data, as_hwc(sizes(want)), NHWC)
