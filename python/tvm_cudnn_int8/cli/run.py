"""Run a model on arrays or photos."""

from __future__ import annotations

import argparse
import itertools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._data.arrays import check_holds, holds_arrays, read_arrays, save_arrays
from .._data.images import Preprocessor
from .._data.photo_files import Skipped, describe_skipped, list_skipped, none_found, read_photos
from .._data.photo_settings import overridden
from .._data.signature import require_batch_memory
from .._data.structure import tensors_of
from .._support.replacing import check_destination
from .._support.terminal import track
from . import common
from .output import print_json, say

if TYPE_CHECKING:
    from .._model import Model

_PHOTOS_PER_CALL = 32


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model_or_library(parser)
    common.add_input(parser)
    parser.add_argument(
        "--output", type=Path, metavar="Y.npy|Y.npz", help="where to save the result"
    )
    common.add_json(parser)
    common.add_device(parser)
    common.add_photo_options(parser)


def _join(parts: tuple[np.ndarray, ...], batch: int, count: int) -> np.ndarray:
    """One output of every call, with a row for each of `count` samples."""
    if len(parts) == 1 and count == batch:
        return parts[0]
    if len({part.shape for part in parts}) == 1:
        if parts[0].shape[:1] == (batch,):
            return np.concatenate(parts)[:count]
        if batch == 1:
            return np.stack(parts)
    raise ValueError(
        f"an output of shape {list(parts[-1].shape)} at batch {batch} has no row for each sample, "
        f"so several calls cannot be joined: give {batch} at a time"
    )


def _run_in_batches(
    model: Model, batches: Iterable[list[np.ndarray]], batch: int
) -> list[np.ndarray]:
    require_batch_memory(model._inputs, batch)
    sizes = []

    def filled(arrays: list[np.ndarray]) -> list[np.ndarray]:
        """A short last batch is filled up, which also spares tuning for its size."""
        sizes.append(len(arrays[0]))
        return [x if len(x) == batch else np.resize(x, (batch, *x.shape[1:])) for x in arrays]

    results = [tensors_of(result) for result in model.map(map(filled, batches))]
    return [_join(parts, batch, sum(sizes)) for parts in zip(*results, strict=True)]


def _photo_settings(model: Model, given: dict[str, Any]) -> dict[str, Any]:
    saved = model._query("metadata").get("photos", {})
    settings = overridden(saved, given)
    for name in ("mean", "std", "bgr") if "pixels" in saved else ():
        if settings[name] != saved[name]:
            raise ValueError(f"this library has {name} {saved[name]} built in: compile it again")
    return settings


def _run_on_photos(
    model: Model, paths: list[Path], given: dict[str, Any]
) -> tuple[list[np.ndarray], list[Path], list[Skipped]]:
    """The outputs, the photo of each row, and the files that were skipped."""
    preprocess = Preprocessor.for_inputs(model._inputs, **_photo_settings(model, given))
    photos: list[Path] = []
    skipped: list[Skipped] = []
    fixed = model._inputs[0].fixed_batch

    def batches() -> Iterator[list[np.ndarray]]:
        decoded = read_photos(paths, preprocess, skipped, "Running")
        while group := list(itertools.islice(decoded, fixed or _PHOTOS_PER_CALL)):
            photos.extend(path for path, _ in group)
            yield [np.stack([image for _, image in group])]

    rest = batches()
    if (first := next(rest, None)) is None:
        raise none_found(paths[0], "photos", skipped)
    results = _run_in_batches(model, itertools.chain([first], rest), fixed or len(photos))
    if skipped:
        warnings.warn(describe_skipped(skipped, len(photos)), stacklevel=1)
    return results, photos, skipped


def _run_on_arrays(model: Model, path: Path) -> list[np.ndarray]:
    """A model whose batch is fixed takes any number of samples, in several calls."""
    arrays = list(read_arrays(path, model._inputs).values())
    # For each input: the model's batch, and the number of samples if it has the axis for them.
    sizes = {
        (spec.fixed_batch, len(array) if spec.shape and array.ndim == len(spec.shape) else 0)
        for spec, array in zip(model._inputs, arrays, strict=True)
    }
    batch, count = sizes.pop() if len(sizes) == 1 else (None, 0)
    if not batch or count in (0, batch):
        return tensors_of(model(*arrays))
    starts = track(range(0, count, batch), "Running")
    return _run_in_batches(model, ([x[n : n + batch] for x in arrays] for n in starts), batch)


def _print(outputs: dict[str, np.ndarray], photos: list[Path], is_saved: bool) -> None:
    first, *others = outputs.values()
    if photos and not others and first.ndim == 2 and len(first) == len(photos):
        for path, scores in zip(photos, first, strict=True):
            say(f"{path}\n{common.format_classes(scores)}")
        return
    for row, path in enumerate(photos):
        say(f"Row {row}: {path}")
    for name, array in outputs.items():
        say(f"{name}: {array.dtype}{list(array.shape)}")
        if not is_saved:
            say(np.array2string(array, threshold=64))


def run(arguments: argparse.Namespace) -> None:
    if arguments.output:
        check_destination(arguments.output, arguments.model)
    model = common.open_model(arguments.model, dict(arguments.input_shape), arguments.device)
    if arguments.output:
        check_holds(arguments.output, len(model.outputs))
    if not any(map(holds_arrays, arguments.input)):
        settings = common.photo_settings(arguments)
        results, photos, skipped = _run_on_photos(model, arguments.input, settings)
    elif len(arguments.input) == 1:
        results, photos, skipped = _run_on_arrays(model, arguments.input[0]), [], []
    else:
        raise ValueError("give one .npy or .npz file, or any number of photos")
    names = model._output_names or [f"output{index}" for index in range(len(results))]
    outputs = dict(zip(names, results, strict=True))
    if arguments.output:
        save_arrays(outputs, arguments.output)
    if not arguments.json:
        _print(outputs, photos, arguments.output is not None)
        return
    described = [
        {"name": name, "shape": array.shape, "dtype": str(array.dtype)}
        for name, array in outputs.items()
    ]
    files = list(map(str, photos))
    print_json({"outputs": described, "files": files, "skipped_files": list_skipped(skipped)})
