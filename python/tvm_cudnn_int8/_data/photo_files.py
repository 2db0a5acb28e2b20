"""Photos as people save them, as upright 8-bit RGB."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

from .._report import first_few
from .._support.in_order import map_in_order
from .._support.terminal import track

_NO_IMAGE = "it is in no format that Pillow knows"
_PHONE_SUFFIXES = (".heic", ".heif", ".avif", ".dng", ".jxl")  # Pillow may lack their plugins
_NEARLY_BLACK = 16  # of 255
_MOST_DECODERS = 32  # each holds a whole photo

T = TypeVar("T")


class Skipped(NamedTuple):
    path: Path
    reason: str


def has_photo_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*Image.registered_extensions(), *_PHONE_SUFFIXES)


def _as_bytes(pixels: np.ndarray, has_16_bits: bool) -> np.ndarray:
    """Floats and 32-bit integers do not say what white is, so their range has to."""
    low, high = pixels.min(), pixels.max()
    are_whole = pixels.dtype.kind != "f" or np.array_equal(pixels, np.rint(pixels))
    if low >= 0:
        if has_16_bits or (are_whole and 255 < high <= 65535):
            return (pixels.astype(np.uint16) >> 8).astype(np.uint8)
        if pixels.dtype.kind == "f" and high <= 1:
            return np.rint(pixels * 255).astype(np.uint8)
        if high <= 255 and (are_whole or high >= _NEARLY_BLACK):
            return np.rint(pixels).astype(np.uint8)
    raise ValueError(
        f"its values run from {low:g} to {high:g}, so it is unclear which is white: "
        "save it with 8 or 16 bits, or as floats from 0 to 1"
    )


def _decode(image: Image.Image, name: object) -> Image.Image:
    photo = image.copy()
    with contextlib.suppress(Exception):  # damaged EXIF data do not harm the pixels
        ImageOps.exif_transpose(photo, in_place=True)
    if photo.mode.startswith(("I", "F")):  # Pillow would clip them to 0..255
        has_16_bits = photo.mode.startswith("I;16") or image.format in ("PNG", "PPM")
        pixels = np.asarray(photo)
        narrowed = _as_bytes(pixels, has_16_bits and photo.mode != "F")
        if pixels.any() and narrowed.max() < _NEARLY_BLACK:
            message = f"{name} is nearly black: its brightest value is {pixels.max():g}"
            warnings.warn(message, stacklevel=2)
        photo = Image.fromarray(narrowed)
    # Pillow does not take these straight to RGB.
    return photo.convert({"P": "RGBA", "La": "LA"}.get(photo.mode, photo.mode)).convert("RGB")


def _read(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return _decode(image, path)


def _reason(error: Exception) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        return _NO_IMAGE
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def open_photo(source: Path | Image.Image) -> Image.Image:
    """A file and the image that Pillow opened from it give the same."""
    name = source if isinstance(source, Path) else getattr(source, "filename", "") or "a sample"
    try:
        return _read(source) if isinstance(source, Path) else _decode(source, name)
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(f"{name} cannot be read as an image: {_reason(error)}") from None


def _files_under(folder: Path, skipped: list[Skipped]) -> Iterator[Path]:
    """Follows links to folders, and enters each folder once."""

    def note(error: OSError) -> None:
        skipped.append(Skipped(Path(error.filename), _reason(error)))

    entered = set()
    for parent, subfolders, names in os.walk(folder, onerror=note, followlinks=True):
        subfolders.sort()
        if os.path.realpath(parent) in entered:
            subfolders.clear()
            continue
        entered.add(os.path.realpath(parent))
        yield from (Path(parent, name) for name in sorted(names))


def read_photos(
    paths: Iterable[Path], prepare: Callable[[Image.Image], T], skipped: list[Skipped], task: str
) -> Iterator[tuple[Path, T]]:
    """Decodes and prepares on every core, in order. Each folder stands for the photos under it.

    Its other files are added to `skipped`. A file that is named itself is never skipped.
    """

    def read(file: Path, is_named: bool) -> tuple[Path, T] | Skipped:
        if is_named:
            return file, prepare(open_photo(file))
        try:
            if not file.is_file():
                return Skipped(file, "it is no regular file, or a link to nothing")
            photo = _read(file)
        except Exception as error:
            return Skipped(file, _reason(error))
        return file, prepare(photo)

    files = [
        (file, file is path)
        for path in paths
        for file in (_files_under(path, skipped) if path.is_dir() else [path])
    ]
    threads = min(len(os.sched_getaffinity(0)), _MOST_DECODERS)
    results = map_in_order(lambda entry: read(*entry), files, threads, 4 * threads)
    for result in track(results, task, len(files)):
        if isinstance(result, Skipped):
            skipped.append(result)
        else:
            yield result


def find_photos(paths: Iterable[Path]) -> tuple[list[Path], list[Skipped]]:
    """Those that `read_photos` would give, and the files that it would skip."""
    skipped: list[Skipped] = []
    with warnings.catch_warnings():  # they come when a photo is read for use
        warnings.simplefilter("ignore")
        found = read_photos(paths, lambda _: None, skipped, "Finding photos")
        return [path for path, _ in found], skipped


def describe_skipped(skipped: Sequence[Skipped], used: int) -> str:
    """Names every photo, but only a few of the other files: a data set has labels for each."""
    lines = [f"Skipped {len(skipped)} of {len(skipped) + used} files:"]
    others = []
    for path, reason in skipped:
        if reason == _NO_IMAGE and not has_photo_suffix(path):
            others.append(str(path))
        else:
            lines.append(f"  {path}: {reason}")
    return "\n".join([*lines, f"  not images: {first_few(others)}"] if others else lines)


def list_skipped(skipped: Sequence[Skipped]) -> list[dict[str, str]]:
    """For JSON."""
    return [{"path": str(path), "reason": reason} for path, reason in skipped]


def none_found(where: object, noun: str, skipped: Sequence[Skipped]) -> ValueError:
    message = f"{where} holds no {noun}"
    if skipped:
        path, reason = next((one for one in skipped if has_photo_suffix(one.path)), skipped[0])
        message += f", only {len(skipped)} files that cannot be used, such as {path}: {reason}"
    return ValueError(message)
