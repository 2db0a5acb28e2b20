"""Which TVM is installed."""

from __future__ import annotations

import re

RELAY_RELEASE, OLDEST_RELAX_RELEASE = (0, 19), (0, 27)


def tvm_release() -> tuple[int, ...]:
    """Imports TVM. It is empty if that fails, as an old one does beside today's numpy."""
    try:
        import tvm
    except Exception:
        return ()
    return tuple(map(int, re.findall(r"\d+", tvm.__version__)[:2]))
