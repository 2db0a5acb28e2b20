"""Calls a model's one region directly, once a call through the VM has shown that it is all.

The VM and the checks around it take most of a call's host time, and hold the GIL meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .exchange import Library, library_of

_MOST_SHAPES = 256


class Shortcut:
    """For one library's tensors of one set of shapes."""

    def __init__(self, run: Callable[..., Any], library: Library, device: Any, results: Any):
        self._run, self._library, self._device = run, library, device
        self._is_tuple = isinstance(results, tuple)
        self._makers = library.makers(results if self._is_tuple else (results,))

    def __call__(self, tensors: Sequence[Any], out: Any) -> Any:
        """None if the tensors do not suit it."""
        library = self._library
        stream = library.stream(tensors[0], self._device)
        if out is not None:
            outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
            if not outputs or any(type(one) is not type(tensors[0]) for one in outputs):
                return None
            return out if self._run(stream, *library.arguments((*tensors, *outputs))) else None
        if self._makers:
            outputs = tuple([make() for make in self._makers])
            if not self._run(stream, *tensors, *outputs):
                return None
            return outputs if self._is_tuple else outputs[0]
        results = self._run(stream, *library.arguments(tensors))
        if results is None:
            return None
        return tuple(map(library.result, results)) if self._is_tuple else library.result(results)


def _key(tensors: Sequence[Any]) -> tuple[Any, ...]:
    key: tuple[Any, ...] = ()
    for tensor in tensors:  # a generator would add a microsecond to each call
        key += type(tensor), tensor.shape
    return key


class Shortcuts:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._kinds: set[type] = set()
        self._known: dict[tuple[Any, ...], Shortcut | None] = {}

    def find(self, tensors: Sequence[Any]) -> Shortcut | None:
        for tensor in tensors:
            if type(tensor) not in self._kinds or getattr(tensor, "requires_grad", False):
                return None
        return self._known.get(_key(tensors))

    def is_worth_tracing(self, tensors: Sequence[Any]) -> bool:
        return (
            len({type(tensor) for tensor in tensors}) == 1
            and library_of(tensors[0]).follows_stream
            and _key(tensors) not in self._known
        )

    def learn(self, tensors: Sequence[Any], run: Callable[..., Any] | None, results: Any) -> None:
        if len(self._known) >= _MOST_SHAPES:
            self._known.clear()
        library = library_of(tensors[0])
        self._known[_key(tensors)] = run and Shortcut(run, library, self._device, results)
        self._kinds.add(type(tensors[0]))
