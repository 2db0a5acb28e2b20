"""Links an exported library, with a cross compiler if it is for a Jetson or another ARM host."""

from __future__ import annotations

import platform
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .native import LIBRARY_FOLDER

_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_ARM_COMPILER = "aarch64-linux-gnu-g++"


def _machine_of(path: str) -> str | None:
    """None for source code."""
    with Path(path).open("rb") as file:
        header = file.read(20)
    if not header.startswith(b"\x7fELF"):
        return None
    return _ELF_MACHINES.get(int.from_bytes(header[18:], "little"), "another processor")


def _arm_runtime() -> Path:
    runtime = LIBRARY_FOLDER / "aarch64" / "runtime.o"
    missing = []
    if not shutil.which(_ARM_COMPILER):
        missing.append(f"install {_ARM_COMPILER} (apt install g++-aarch64-linux-gnu)")
    if not runtime.is_file():
        missing.append(
            "build this package's runtime for ARM too (CMAKE_ARGS=-DALSO_FOR_AARCH64=ON "
            "pip install . in its source folder)"
        )
    if missing:
        raise RuntimeError(
            f"to save a library for an aarch64 host, {', then '.join(missing)}. "
            "Or compile the model on that host"
        )
    return runtime


def link(library: str, files: Sequence[str], **options: Any) -> None:
    """For `export_library`'s `fcompile`."""
    from tvm.support import cc

    here = platform.machine()
    foreign = set(map(_machine_of, files)) - {here, None}
    if foreign == {"aarch64"}:
        # The only object for this machine is our runtime.
        files = [str(_arm_runtime()) if _machine_of(file) == here else file for file in files]
        options["cc"] = _ARM_COMPILER
    elif foreign:
        raise ValueError(
            f"a library for {foreign.pop()} cannot be saved on {here}. Hosts are x86_64 or "
            "aarch64, and x86_64 saves for both"
        )
    cc.create_shared(library, files, **options)
