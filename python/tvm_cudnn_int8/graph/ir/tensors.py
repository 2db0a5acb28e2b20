"""What layers read and write."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .symbolic.expr import is_fixed

_HELD_IN = {"bool": "uint8", "int64": "int32"}


@dataclass(eq=False)
class Tensor:
    dtype: str
    height: int
    width: int
    channels: int
    storage: str = "arena"  # or the caller's dense "nhwc" or "nchw", or "constant"
    batched: bool = True
    within: tuple[Tensor, int] | None = None  # a slice's host, and its first channel there
    data: np.ndarray | None = None  # a constant's, as HWC
    is_bool: bool = False  # to the caller, whose port it is

    def __post_init__(self) -> None:
        """Only the caller's tensors are int64, and to layers a bool is a uint8."""
        is_port = self.storage in ("nhwc", "nchw")
        self.is_bool |= is_port and self.dtype == "bool"
        if not (is_port and self.dtype == "int64"):
            self.dtype = _HELD_IN.get(self.dtype, self.dtype)

    @property
    def hwc(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def is_open(self) -> bool:
        return not is_fixed(*self.hwc)

    def like(self, dtype: str | None = None, channels: int | None = None) -> Tensor:
        """A new arena tensor that differs only as stated."""
        return Tensor(dtype or self.dtype, self.height, self.width, channels or self.channels)
