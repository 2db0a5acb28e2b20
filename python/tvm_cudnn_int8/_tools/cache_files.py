"""Moves the tuning cache between hosts. docs/program-format.md describes its entries."""

from __future__ import annotations

import os
import re
import shutil
import stat
import zipfile
import zlib
from pathlib import Path

from .._support.replacing import replacing

VERSION = "v1"
_ENTRY = re.compile(r"[0-9a-f]{24}")


def entries(cache: Path) -> list[Path]:
    return sorted(path for path in (cache / VERSION).glob("*") if _ENTRY.fullmatch(path.name))


def why_ignored(cache: Path) -> str | None:
    """The runtime's rule: entries hold GPU code, so no other user may be able to write them."""
    folder = cache / VERSION
    if not folder.exists():
        return None
    status = folder.stat()
    if status.st_uid not in (0, os.geteuid()):
        return f"{folder} belongs to another user"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"other users can write to {folder}"
    return None


def export_cache(cache: Path, archive: Path) -> int:
    """Returns the number of entries."""
    paths = entries(cache)
    if not paths:
        raise ValueError(f"the cache in {cache} is empty: run the model on the GPU first")
    if reason := why_ignored(cache):
        raise ValueError(f"the cache cannot be trusted, since {reason}")
    with (
        replacing(archive) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as out,
    ):
        for path in paths:
            out.write(path, f"{VERSION}/{path.name}")
    return len(paths)


def _entry_names(archive: zipfile.ZipFile) -> list[str]:
    names = [name.removeprefix(f"{VERSION}/") for name in archive.namelist()]
    if not names or not all(map(_ENTRY.fullmatch, names)) or archive.testzip():
        raise zipfile.BadZipFile
    return names


def import_cache(archive: Path, cache: Path) -> int:
    """Adds to the entries that are there, and returns how many. A damaged archive adds none."""
    if reason := why_ignored(cache):
        raise ValueError(f"the cache would be ignored, since {reason}")
    try:
        with zipfile.ZipFile(archive) as source:
            names = _entry_names(source)
            # Readable by all, so that root can fill the cache of an image that others run.
            (cache / VERSION).mkdir(0o755, parents=True, exist_ok=True)
            for name, member in zip(names, source.infolist(), strict=True):
                with (
                    replacing(cache / VERSION / name) as partial,
                    source.open(member) as entry,
                    partial.open("wb") as file,
                ):
                    shutil.copyfileobj(entry, file)
                    partial.chmod(0o644)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise ValueError(f"{archive} is not an exported cache, or is damaged") from None
    return len(names)
