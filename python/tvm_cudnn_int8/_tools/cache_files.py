"""Moves the tuning cache between hosts. docs/program-format.md describes its entries."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import stat
import time
import zipfile
import zlib
from pathlib import Path

from .._support.replacing import replacing
from .._support.terminal import announce

VERSION = "v1"
_ENTRY = re.compile(r"[0-9a-f]{24}")
_ONLY_NEW_ENTRIES = "only-new-entries"  # while it is there, the runtime looks for no older keys
_LONGEST_WAIT_SECONDS = 600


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


def _wait_for_tuning(cache: Path) -> None:
    """A process holds a shared lock on the folder for as long as it tunes in the background."""
    folder = os.open(cache, os.O_RDONLY)
    try:
        for tenth in range(10 * _LONGEST_WAIT_SECONDS):
            try:
                return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if tenth == 0:
                    announce("Waiting for a running model to finish tuning...")
                time.sleep(0.1)
            except OSError:  # this file system has no locks
                return
    finally:
        os.close(folder)


def export_cache(cache: Path, archive: Path) -> int:
    """Returns the number of entries."""
    if not entries(cache):
        raise ValueError(f"the cache in {cache} is empty: run the model on the GPU first")
    if reason := why_ignored(cache):
        raise ValueError(f"the cache cannot be trusted, since {reason}")
    _wait_for_tuning(cache)
    paths = entries(cache)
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
            (cache / VERSION / _ONLY_NEW_ENTRIES).unlink(missing_ok=True)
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
