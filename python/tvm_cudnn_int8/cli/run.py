"""Run a model on arrays or photos."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays import holds_arrays, read_arrays, save_arrays
from .._images import Preprocessor, find_photos, open_photo
from . import common
from .output import say

if TYPE_CHECKING:
    from .._model import Model

_PHOTOS_PER_CALL = 32


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model_or_library(parser)
    common.add_input(parser)
    parser.add_argument(
        "--output", type=Path, metavar="Y.npy|Y.npz", help="where to save the result"
    )
    common.add_device(parser)
    common.add_photo_options(parser)


def _flatten(result: Any) -> list[np.ndarray]:
    return [x for part in result for x in _flatten(part)] if isinstance(result, tuple) else [result]


def _photos_in(paths: list[Path]) -> list[Path]:
    photos = [one for path in paths for one in (find_photos(path)[0] if path.is_dir() else [path])]
    if not photos:
        raise ValueError(f"{paths[0]} holds no photos")
    return photos


def _run_on_photos(model: Model, arguments: argparse.Namespace) -> list[np.ndarray]:
    preprocess = Preprocessor.for_inputs(model._inputs, **common.photo_settings(arguments))
    paths = arguments.input
    batch = model._inputs[0].fixed_batch or min(len(paths), _PHOTOS_PER_CALL)
    results = []
    for start in range(0, len(paths), batch):
        images = np.stack([preprocess(open_photo(path)) for path in paths[start : start + batch]])
        # A short last batch is filled up, which also spares tuning for its size.
        results.append(_flatten(model(np.resize(images, (batch, *images.shape[1:])))))
    return [np.concatenate(parts)[: len(paths)] for parts in zip(*results, strict=True)]


def run(arguments: argparse.Namespace) -> None:
    model = common.open_model(arguments.model, dict(arguments.input_shape), arguments.device)
    photos = not any(map(holds_arrays, arguments.input))
    if photos:
        arguments.input = _photos_in(arguments.input)
        results = _run_on_photos(model, arguments)
    elif len(arguments.input) == 1:
        results = _flatten(model(**read_arrays(arguments.input[0], model._inputs)))
    else:
        raise ValueError("give one .npy or .npz file, or any number of photos")
    names = model._output_names or [f"output{index}" for index in range(len(results))]
    outputs = dict(zip(names, results, strict=True))

    if arguments.output:
        save_arrays(outputs, arguments.output)
    if photos and len(results) == 1 and results[0].ndim == 2:
        for path, logits in zip(arguments.input, results[0], strict=True):
            say(f"{path}\n{common.format_classes(logits)}")
        return
    for name, array in outputs.items():
        say(f"{name}: {array.dtype}{list(array.shape)}")
        if not arguments.output:
            say(np.array2string(array, threshold=64))
