"""Samples as people have them, as batches that can be read again and again in constant memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .._data.arrays import read_arrays
from .._data.images import Preprocessor
from .._data.photo_files import Skipped, describe_skipped, find_photos, has_photo_suffix, none_found
from .._data.signature import Input, require_batch_memory
from .._support.terminal import track

Feeds = dict[str, np.ndarray]


@dataclass
class Samples:
    inputs: Sequence[Input]
    count: int
    read: Callable[[], Iterator[Feeds]]  # gives each sample, with no batch axis
    skipped_files: Sequence[Skipped] = ()
    labels: Sequence[int] = ()  # each sample's class, if the photos' names tell
    photos: Mapping[str, Any] | None = None  # how photos are prepared, if the samples tell

    @property
    def skipped(self) -> int:
        return len(self.skipped_files)

    @property
    def batch_size(self) -> int:
        return self.inputs[0].fixed_batch or 1

    def describe_skipped(self) -> str:
        return describe_skipped(self.skipped_files, self.count)

    def batches(self, description: str) -> Iterator[Feeds]:
        """A short last batch repeats its samples."""
        size = self.batch_size
        require_batch_memory(self.inputs, size)
        group = []
        for index, sample in enumerate(track(self.read(), description, self.count), 1):
            group.append(sample)
            if len(group) == size or index == self.count:
                full = [group[i % len(group)] for i in range(size)]
                yield {
                    spec.name: spec.from_host(np.stack([one[spec.name] for one in full]))
                    for spec in self.inputs
                }
                group.clear()


def _as_array(data: Any, inputs: Sequence[Input], photos: Mapping[str, Any]) -> np.ndarray:
    if isinstance(data, str | os.PathLike | Image.Image):
        source = data if isinstance(data, Image.Image) else Path(data)
        return Preprocessor.for_inputs(inputs, **photos).open(source)
    return np.asarray(data.detach().cpu() if hasattr(data, "detach") else data)


def _by_name(item: Any, inputs: Sequence[Input], **photos: Any) -> Feeds:
    """One sample or a batch, as a batch."""
    names = [spec.name for spec in inputs]
    if not isinstance(item, Mapping):
        # What follows the inputs in a data loader's tuple is labels.
        item = dict(zip(names, item if isinstance(item, tuple | list) else [item], strict=False))
    if not set(names) <= set(item):
        raise ValueError(f"the model's inputs are {names}, and a sample has {list(item)}")
    arrays = {name: _as_array(item[name], inputs, photos) for name in names}
    for spec in inputs:
        if arrays[spec.name].ndim == (len(spec.shape) - 1 if spec.shape else 0):
            arrays[spec.name] = arrays[spec.name][None]
    if len({len(array) if array.ndim else 0 for array in arrays.values()}) > 1:
        raise ValueError("the inputs do not all have the same number of samples")
    return arrays


def _length(arrays: Feeds) -> int:
    first = next(iter(arrays.values()))
    return len(first) if first.ndim else 0


def _split(arrays: Feeds) -> Iterator[Feeds]:
    for index in range(_length(arrays)):
        yield {name: array[index] for name, array in arrays.items()}


def _from_iterable(items: Iterable[Any], inputs: Sequence[Input], **photos: Any) -> Samples:
    """An iterator can be read only once, so its samples wait in a temporary file."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the samples)
    count = 0

    def read() -> Iterator[Feeds]:
        spool.seek(0)
        for _ in range(count):
            yield {spec.name: np.load(spool) for spec in inputs}

    weakref.finalize(read, spool.close)
    for item in items:
        for sample in _split(_by_name(item, inputs, **photos)):
            count += 1
            for array in sample.values():
                np.save(spool, array, allow_pickle=False)
    return Samples(inputs, count, read)


def _labels(paths: Sequence[Path]) -> list[int]:
    """From names such as 281/cat.jpg or 281_cat.jpg, if all photos have one of these forms."""
    folders = [path.parent.name for path in paths]
    prefixes = [path.name.partition("_")[0] for path in paths]
    for names in (folders, prefixes):
        if all(name.isdecimal() for name in names):
            return list(map(int, names))
    return []


def _from_photos(sources: Sequence[Path], inputs: Sequence[Input], **photos: Any) -> Samples:
    preprocess = Preprocessor.for_inputs(inputs, **photos)
    paths, skipped = find_photos(sources)

    def read() -> Iterator[Feeds]:
        return ({inputs[0].name: preprocess.open(path)} for path in paths)

    return Samples(inputs, len(paths), read, skipped, _labels(paths), photos)


def _are_paths(source: Any) -> bool:
    is_list = isinstance(source, list | tuple) and len(source) > 0
    return is_list and all(isinstance(item, str | os.PathLike) for item in source)


def open_samples(source: Any, inputs: Sequence[Input], **photos: Any) -> Samples:
    """`photos` are the settings of a Preprocessor. A list may mix photos and their folders."""
    if not inputs:
        raise ValueError("the model has no inputs")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and (path.is_dir() or has_photo_suffix(path)):
        samples = _from_photos([path], inputs, **photos)
    elif _are_paths(source):
        samples = _from_photos(list(map(Path, source)), inputs, **photos)
    elif path or isinstance(source, Mapping | Image.Image) or hasattr(source, "shape"):
        arrays = _by_name(read_arrays(path, inputs) if path else source, inputs, **photos)
        samples = Samples(inputs, _length(arrays), lambda: _split(arrays))
    elif isinstance(source, Iterable):
        samples = _from_iterable(source, inputs, **photos)
    else:
        raise TypeError(f"samples are a path, arrays or an iterable, not {type(source)}")
    if samples.count == 0:
        raise none_found(path or "the calibration data", "samples", samples.skipped_files)
    if any(setting is not None and setting is not False for setting in photos.values()):
        samples.photos = photos
    return samples
