"""A model's inputs and outputs in numpy's files."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ._signature import Input


def holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def read_arrays(path: Path, inputs: Sequence[Input]) -> dict[str, np.ndarray]:
    """An .npy file holds the one input; an .npz file holds the inputs by name."""
    try:
        loaded = np.load(path, mmap_mode="r")
        arrays = {inputs[0].name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ValueError(f"{path} is not a whole .npy or .npz file of plain arrays") from None
    names = [spec.name for spec in inputs]
    if len(names) == len(arrays) == 1:
        return {names[0]: next(iter(arrays.values()))}
    if set(arrays) != set(names):
        raise ValueError(f"the model's inputs are {names}: give them by name in an .npz file")
    return arrays


def save_arrays(outputs: Mapping[str, np.ndarray], path: Path) -> None:
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(path, "w") as archive:  # np.savez reserves some names
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    np.save(stream, array)
    elif len(outputs) == 1:
        with path.open("wb") as stream:
            np.save(stream, next(iter(outputs.values())))
    else:
        raise ValueError(f"the model has {len(outputs)} outputs: save them to an .npz file")
