"""What `Model` does about kernels, for Relay's libraries."""

from __future__ import annotations

import re
from typing import Any

from .._runtime.native import query
from .._runtime.targets import architecture_number
from .reporting import programs_of


def add_kernels(built: Any, arch: str) -> None:
    """Compiles the kernels of first calls for a card, so that `export_library` saves them.

    Args:
        built: what `relay.build` or `relay.vm.compile` returned.
        arch: as in "sm_90". The card need not be at hand.
    """
    if not re.fullmatch(r"sm_\d{2,3}[a-z]?", arch):
        raise ValueError(f"the architecture is written as in 'sm_90', not {arch!r}")
    for program in programs_of(built):
        query(program, "build_kernels", architecture_number(arch))


def wait_for_tuning(built: Any) -> None:
    """Finishes tuning for the sizes of recent runs, and takes the fastest kernels.

    Args:
        built: what the executor was made from: a build's result, or an exported library, loaded.
    """
    for program in programs_of(built):
        query(program, "wait_for_tuning")
