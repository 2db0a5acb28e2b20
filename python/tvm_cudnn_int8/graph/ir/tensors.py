"""What layers read and write."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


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

    @property
    def hwc(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def pixels(self) -> int:
        return self.height * self.width

    def like(self, dtype: str | None = None, channels: int | None = None) -> Tensor:
        """A new arena tensor that differs only as stated."""
        return Tensor(dtype or self.dtype, self.height, self.width, channels or self.channels)
