"""Progress on a terminal, and nothing anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def _is_watched() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def announce(step: str) -> None:
    """For a step that a moving bar would disturb."""
    if _is_watched():
        print(step, file=sys.stderr)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    if not _is_watched():
        return items
    from rich import console, progress

    screen = console.Console(stderr=True)
    return progress.track(items, description, total, console=screen, transient=True)
