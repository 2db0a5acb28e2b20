"""A model's inputs, and the checks that callers' arrays pass."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._support.memory import require_memory

# TVM takes a size of 0 for an open one. This name keeps it from the engine, which refuses 0.
STATED_EMPTY = "stated_empty"


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | str, ...] | None  # a name stands for any size; None for any shape
    dtype: str

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Input:
        shape = fields["shape"]
        return cls(fields["name"], None if shape is None else tuple(shape), fields["dtype"])

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype}[{sizes}]"

    @property
    def fixed_batch(self) -> int | None:
        return self.shape[0] if self.shape and isinstance(self.shape[0], int) else None

    def narrowed_to(self, other: Input) -> Input:
        """With the sizes that it leaves open and the other fixes."""
        if not self.shape or len(self.shape) != len(other.shape or ()):
            return self
        sizes = zip(self.shape, other.shape or (), strict=True)
        shape = tuple(ours if isinstance(ours, int) else theirs for ours, theirs in sizes)
        return dataclasses.replace(self, shape=shape)

    def accepts(self, shape: Sequence[int | str]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            isinstance(wanted, str) or wanted == size
            for wanted, size in zip(self.shape, shape, strict=True)
        )

    def check(self, dtype: str, shape: Sequence[int]) -> None:
        if dtype != self.dtype or not self.accepts(shape):
            raise ValueError(f"input {self.name!r} must be {self}, and is {dtype}{list(shape)}")

    def from_host(self, data: Any) -> np.ndarray:
        """Floats of any width convert. Integers must match, since converting could wrap."""
        array = np.asarray(data)
        if array.dtype.kind == "f" and self.dtype.startswith("float"):
            array = array.astype(self.dtype, copy=False)
        elif not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        self.check(str(array.dtype), array.shape)
        return np.require(array, requirements=["C", "ALIGNED"])

    def lacks_batch_axis(self, data: Any) -> bool:
        if not self.shape or self.fixed_batch not in (None, 1):
            return False
        return (
            hasattr(data, "__getitem__")
            and getattr(data, "ndim", 0) > 0
            and self.accepts((1, *data.shape))
        )


def require_batch_memory(inputs: Sequence[Input], batch: int) -> None:
    """Before a batch is made on the host."""
    for spec in inputs:
        sizes = [batch, *(size for size in (spec.shape or ())[1:] if isinstance(size, int))]
        width = np.dtype(spec.dtype).itemsize
        require_memory(math.prod(sizes) * width, f"input {spec.name!r} at batch {batch}")


def check_named_sizes(inputs: Sequence[Input], tensors: Sequence[Any]) -> None:
    first: dict[str, tuple[str, int]] = {}
    for spec, tensor in zip(inputs, tensors, strict=True):
        for name, size in zip(spec.shape or (), tensor.shape, strict=False):
            if isinstance(name, str):
                other, other_size = first.setdefault(name, (spec.name, size))
                if size != other_size:
                    raise ValueError(
                        f"{name} is {other_size} in input {other!r}, and {size} in {spec.name!r}"
                    )


def bind_arguments(
    inputs: Sequence[Input], positional: Sequence[Any], named: Mapping[str, Any]
) -> Sequence[Any]:
    if len(positional) == len(inputs) and not named:
        return positional
    names = [spec.name for spec in inputs]
    rest = names[len(positional) :]
    if len(positional) > len(names) or set(named) != set(rest):
        given = [f"{len(positional)} by position", *map(repr, named)]
        raise ValueError(f"the model's inputs are {names}, and it got {', '.join(given)}")
    return [*positional, *(named[name] for name in rest)]
