from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def check_destination(path: Path) -> None:
    """For a command to call before it does its long work."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], name: str = "partial") -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds."""
    destination = Path(path)
    check_destination(destination)
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        partial = Path(folder, name)
        yield partial
        partial.replace(destination)
