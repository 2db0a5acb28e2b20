"""Writes files so that a failure, or a request to stop, leaves the older file and nothing else."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def _unwinding_before_death() -> Iterator[None]:
    """A signal that would end the process still does, but only once the block has cleaned up."""
    received: list[int] = []

    def unwind(number: int, _frame: Any) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not cut the cleaning short
            raise SystemExit(128 + number)

    may_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if may_handle else ()
    fatal = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    except BaseException as error:
        if received:  # TVM removes its own temporary folder only when nothing refers to it
            traceback.clear_frames(error.__traceback__)
        raise
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A temporary folder that also goes when the process is told to stop."""
    with _unwinding_before_death(), tempfile.TemporaryDirectory(".partial", ".", parent) as folder:
        yield Path(folder)


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a pipe, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def check_destination(path: Path, source: Path | None = None) -> None:
    """For a command to call before it does its long work on `source`."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    if _is_stream(path):
        return
    folder = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write {path}, since its folder is read-only")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only")
    if source and source.exists() and path.exists() and path.samefile(source):
        raise ValueError(f"{path} is the model itself: write to another file")


def _move(partial: Path, target: Path) -> None:
    with partial.open("rb") as file:
        os.fsync(file.fileno())  # some file systems report a full disk only now
    if target.exists():
        older = target.stat()
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(partial, older.st_uid, older.st_gid)
        with contextlib.suppress(OSError):  # nor does every file system have modes
            shutil.copymode(target, partial)
    partial.replace(target)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], name: str = "partial") -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds.

    As with a plain write, a link is followed, and an older file's owner and permissions stay.
    """
    destination, target = Path(path), Path(os.path.realpath(path))
    check_destination(destination)
    is_stream = _is_stream(destination)
    with scratch_folder(None if is_stream else target.parent) as folder:
        partial = folder / name
        try:
            yield partial
            if is_stream:
                with partial.open("rb") as source, destination.open("wb") as stream:
                    shutil.copyfileobj(source, stream)
            else:
                _move(partial, target)
        except OSError as error:
            if error.errno is None or error.filename not in (None, partial, str(partial)):
                raise
            raise OSError(error.errno, error.strerror, str(path)) from None
