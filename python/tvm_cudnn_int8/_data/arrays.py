"""A model's inputs and outputs in numpy's files."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO

import numpy as np

from .._report import first_few
from .._support.memory import require_memory
from .._support.replacing import replacing
from .signature import Input


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") and not path.is_dir()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except Exception:  # a damaged header or archive fails in many ways
        raise ValueError(f"{path} is not a whole .npy or .npz file of plain arrays") from None


def _choose(path: Path, keys: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """The key of each input. Any others, such as labels, are not read."""
    if len(keys) == len(names) == 1:
        return keys
    if not set(names) <= set(keys):
        held = first_few([repr(key) for key in keys], 8) or "nothing"
        raise ValueError(
            f"{path} holds {held}, and the model's inputs are {names}: give them by name"
        )
    return names


def read_arrays(path: Path, inputs: Sequence[Input]) -> dict[str, np.ndarray]:
    """An .npy file holds the one input; an .npz file holds the inputs by name."""
    names = [spec.name for spec in inputs]
    with _reading(path):
        loaded = np.load(path, mmap_mode="r")
    if isinstance(loaded, np.ndarray):
        if len(names) != 1:
            raise ValueError(f"the model's inputs are {names}: give them by name in an .npz file")
        return {names[0]: loaded}
    with loaded:
        keys = _choose(path, loaded.files, names)
        members = [one for one in loaded.zip.infolist() if one.filename[:-4] in keys]
        require_memory(sum(member.file_size for member in members), f"the arrays in {path}")
        with _reading(path):
            # For a member that is no array, numpy gives bytes, which have no `view`.
            return {name: loaded[key].view() for name, key in zip(names, keys, strict=True)}


def check_holds(path: Path, count: int) -> None:
    if count > 1 and path.suffix.lower() != ".npz":
        raise ValueError(f"the model has {count} outputs: save them to an .npz file")


def _write(stream: IO[bytes], array: np.ndarray) -> None:
    # Given a real file, numpy writes by itself, and does not say why that failed.
    np.lib.format.write_array(SimpleNamespace(write=stream.write), array)


def save_arrays(outputs: Mapping[str, np.ndarray], path: Path) -> None:
    check_holds(path, len(outputs))
    with replacing(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() != ".npz":
            _write(file, *outputs.values())
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez reserves some names
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    _write(stream, array)
