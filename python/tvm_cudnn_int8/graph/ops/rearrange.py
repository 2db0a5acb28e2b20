"""Transposes a stored value, in as few layers as the format allows."""

from __future__ import annotations

import math

import numpy as np

from ..builder import Builder, Stored, reshape
from ..ir.layers import Gather
from ..ir.op_graph import NCHW, NHWC, Value, as_hwc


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
