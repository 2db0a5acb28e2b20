"""Resizing along one axis, as a weighted sum of a few elements for each result."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ..ir.op_graph import Value
from .arithmetic import Add, Multiply
from .formula import Formula
from .take import Take


class Taps(NamedTuple):
    """Both are [taps, results]."""

    indices: np.ndarray
    weights: np.ndarray

    def _each(self, axis: int, rank: int) -> list[tuple[np.ndarray, np.ndarray]]:
        trailing = [1] * (rank - axis - 1)
        return [(at, weights.reshape(-1, *trailing)) for at, weights in zip(*self, strict=True)]

    def of_array(self, array: np.ndarray, axis: int) -> np.ndarray:
        terms = (array.take(at, axis) * weights for at, weights in self._each(axis, array.ndim))
        return functools.reduce(np.add, terms)

    def of_term(self, formula: Formula, x: Value, axis: int) -> Value:
        shape = *x.one_image[:axis], self.indices.shape[1], *x.one_image[axis + 1 :]
        terms = (
            formula.apply(
                Multiply(), formula.apply(Take(axis, "fast"), x, at, shape=shape), weights
            )
            for at, weights in self._each(axis, x.rank)
        )
        return functools.reduce(functools.partial(formula.apply, Add()), terms)


def linear_taps(positions: np.ndarray, size: int) -> Taps:
    indices = np.floor(positions).astype(np.int64) + np.arange(2)[:, None]
    return Taps(indices.clip(0, size - 1), 1 - np.abs(positions - indices))


def cubic_taps(positions: np.ndarray, size: int, alpha: float, excludes_outside: bool) -> Taps:
    """Keys's kernel. Elements outside repeat the border, or else have no weight."""
    indices = np.floor(positions).astype(np.int64) + np.arange(-1, 3)[:, None]
    d = np.abs(positions - indices)
    near, far = ((alpha + 2) * d - (alpha + 3)) * d * d + 1, alpha * (((d - 5) * d + 8) * d - 4)
    weights = np.where(d <= 1, near, far)
    if excludes_outside:
        weights *= (indices >= 0) & (indices < size)
        weights /= weights.sum(0)
    return Taps(indices.clip(0, size - 1), weights)
