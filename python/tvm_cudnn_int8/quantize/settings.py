"""The quantizer's choices, and their defaults."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

METHODS = ("mse", "percentile", "entropy", "minmax")


@dataclass(frozen=True)
class Settings:
    method: str = "mse"
    percentile: float = 99.999
    symmetric: bool = False
    float16: tuple[str, ...] = ()
    bias_correction: bool = True
    equalization: bool = True
    target: float | None = None
    metric: Callable[[Any, Any], float] | None = None

    @classmethod
    def choose(cls, method: str | None, percentile: float | None, **others: Any) -> Settings:
        """A percentile alone is enough to ask for that method."""
        if others.get("target") is not None:
            others["target"] = float(others["target"])
        if percentile is None:
            return cls(method or cls.method, **others)
        if method not in (None, "percentile"):
            raise ValueError(f"the method {method!r} takes no percentile")
        return cls("percentile", percentile, **others)

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"the method is one of {', '.join(METHODS)}, not {self.method!r}")
        if self.metric is not None and not callable(self.metric):
            raise TypeError("the metric is a function of the float and the quantized outputs")
        low, high = (-math.inf, math.inf) if self.metric else (0, 1)
        if self.target is not None and not (low < self.target <= high):
            raise ValueError(
                f"the target is a share between 0 and 1, such as 0.99, not {self.target}"
            )
        if not 50 <= self.percentile <= 100:
            raise ValueError(f"the percentile is between 50 and 100, not {self.percentile}")
