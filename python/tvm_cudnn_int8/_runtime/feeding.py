"""Feeds a model a stream of batches, so that copies to the GPU overlap the work on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._support.in_order import map_in_order


def _bound(model: Callable[..., Any], batch: Any) -> Callable[[], Any]:
    """The call for one batch."""
    named = dict(batch) if isinstance(batch, Mapping) else {}
    positional = () if named else tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    if all(isinstance(data, np.ndarray) for data in (*positional, *named.values())):
        return functools.partial(model, *positional, **named)
    # Other tensors follow this thread's current stream, and have no copy to hide.
    result = model(*positional, **named)
    return lambda: result


def feed(model: Callable[..., Any], batches: Iterable[Any], ahead: int) -> Iterator[Any]:
    if not isinstance(ahead, int) or ahead < 1:
        raise ValueError(f"ahead is a number of batches, 1 or more, not {ahead!r}")
    if isinstance(batches, Mapping):
        raise TypeError("map takes an iterable of batches: for one batch, call the model")
    calls = (_bound(model, batch) for batch in batches)
    return map_in_order(lambda call: call(), calls, ahead, ahead)
