"""Refuses what cannot fit. Linux grants such requests, and kills the process that uses them."""

from __future__ import annotations

import os
import resource


def gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"


def require_memory(count: int, what: str) -> None:
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        most = min(most, limit)
    if count > most:
        raise MemoryError(
            f"{what} would take {gigabytes(count)}, and there is {gigabytes(most)} of memory"
        )
