"""Progress on a terminal, and nothing anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    if sys.stderr is None or not sys.stderr.isatty():
        return items
    from rich import console, progress

    screen = console.Console(stderr=True)
    return progress.track(items, description, total, console=screen, transient=True)
