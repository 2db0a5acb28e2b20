"""Brings any convolution to the one that the engine has, with a gather before it if need be.

- Transposed: zero points go between the pixels, and the weights are flipped.
- Three-dimensional: the rows that each output row sees are listed one after another.
- Weights that do not fit int8: each row is listed again for each further share of the weights.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..builder import Builder, Stored
from ..ir.layers import Axis, Conv, Gather, GivenWeights, Window
from ..ir.symbolic.arrays import arange, scalar
from ..ir.symbolic.expr import is_fixed
from .sampling import flat_rows, gather

Weights = np.ndarray | GivenWeights  # OHWI floats or integers, or the caller's


def _spread(axis: Axis, size: int, count: int, transposed: bool) -> tuple[np.ndarray, Axis]:
    """The input's indices with -1 for each zero, and the window that needs no padding on them."""
    spacing, stride = (axis.stride, 1) if transposed else (1, axis.stride)
    before = axis.extent - 1 - axis.pad_before if transposed else axis.pad_before
    indices, between = np.divmod(arange((count - 1) * stride + axis.extent) - before, spacing)
    is_inside = (between == 0) & (indices > -1) & (indices < scalar(size))
    return np.where(is_inside, indices, -1), Axis(axis.size, stride, axis.dilation)


def _seen_rows(
    spread: Sequence[tuple[np.ndarray, Axis]], sizes: Sequence[int], counts: Sequence[int]
) -> np.ndarray:
    """By output row, and then by tap."""
    grids = np.ix_(*map(np.arange, [*counts, *(axis.size for _, axis in spread)]))
    outputs, taps = grids[: len(spread)], grids[len(spread) :]
    seen = [
        indices[output * axis.stride + tap * axis.dilation]
        for (indices, axis), output, tap in zip(spread, outputs, taps, strict=True)
    ]
    return flat_rows(seen, sizes)


def _fits(axis: Axis, size: int, count: int) -> bool:
    """Whether the window's own padding gives that many outputs."""
    plain = (size + axis.pad_before + axis.pad_after - axis.extent) // axis.stride + 1
    # A rule may have given an open count another formula. The runtime checks it for each size.
    return axis.pad_before >= 0 and (plain == count or not is_fixed(plain - count))


@dataclass(frozen=True)
class Geometry:
    """Two or three `axes`, with the input's `sizes` and the output's `counts` along them."""

    axes: Sequence[Axis]
    sizes: Sequence[int]
    counts: Sequence[int]
    groups: int = 1
    transposed: bool = False

    def _is_plain(self) -> bool:
        return (
            len(self.axes) == 2
            and not self.transposed
            and all(map(_fits, self.axes, self.sizes, self.counts))
        )

    def plan(self, shares: int) -> tuple[np.ndarray, np.ndarray, Window]:
        """The rows and columns to gather, and the window over them."""
        if shares == 1 and self._is_plain():
            return arange(self.sizes[0]), arange(self.sizes[1]), Window(*self.axes)
        along = zip(self.axes, self.sizes, self.counts, strict=True)
        *spread, (columns, x) = (_spread(*each, self.transposed) for each in along)
        rows, y = spread[0]
        if len(spread) > 1 or (shares > 1 and y.dilation > 1):
            taps = math.prod(axis.size for _, axis in spread)
            rows, y = _seen_rows(spread, self.sizes[:-1], self.counts[:-1]), Axis(taps, taps)
        y = dataclasses.replace(y, size=y.size * shares, stride=y.stride * shares)
        return rows.take(arange(rows.size * shares) // shares, 0), columns, Window(y, x)

    def prepare(
        self, builder: Builder, name: str, data: Stored, weights: Weights
    ) -> tuple[Stored, Conv]:
        """The engine's convolution, and the data as it must read them."""
        shares = 1
        if isinstance(weights, np.ndarray) and weights.dtype.kind != "f":
            shares = count_shares(weights)
            weights = _share_out(weights, shares)
        rows, columns, window = self.plan(shares)
        data = gather(builder, name, data, Gather(rows, columns, data.zero_point))
        return builder.in_arena(data), Conv(weights, window, self.groups, data.zero_point)


def count_shares(weights: np.ndarray) -> int:
    """How many int8 numbers it takes to add up to any of these."""
    return max(1, math.ceil(int(weights.max()) / 127), math.ceil(int(weights.min()) / -128))


def _share_out(weights: np.ndarray, count: int) -> np.ndarray:
    """OHWI integers as int8, with each row's shares one after another."""
    if count == 1:
        return weights.astype(np.int8)
    rest, shares = weights.astype(np.int16), []
    for _ in range(count):
        shares.append(np.clip(rest, -128, 127))
        rest = rest - shares[-1]
    return np.stack(shares, 2).reshape(len(weights), -1, *weights.shape[2:]).astype(np.int8)
