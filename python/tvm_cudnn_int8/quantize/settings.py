"""The quantizer's choices, and their defaults."""

from __future__ import annotations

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

    @classmethod
    def choose(cls, method: str | None, percentile: float | None, **others: Any) -> Settings:
        """A percentile alone is enough to ask for that method."""
        if percentile is None:
            return cls(method or cls.method, **others)
        if method not in (None, "percentile"):
            raise ValueError(f"the method {method!r} takes no percentile")
        return cls("percentile", percentile, **others)

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"the method is one of {', '.join(METHODS)}, not {self.method!r}")
        if not 50 <= self.percentile <= 100:
            raise ValueError(f"the percentile is between 50 and 100, not {self.percentile}")
