"""Arguments that several commands share."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import tvm_cudnn_int8 as ci8

from .._data.images import WHOLE_PHOTO_MODES
from .._data.photo_settings import PIXEL_FORMATS

if TYPE_CHECKING:
    import onnx

    from .._model import Model


def _input_shape(text: str) -> tuple[str, list[int | str]]:
    name, _, sizes = text.rpartition(":")  # TensorFlow's names hold a colon too
    words = [word.strip() for word in re.split(r",|(?<=\d)x(?=[-\d])", sizes)]
    if name and all(re.fullmatch(r"-?[0-9]+", word) or word.isidentifier() for word in words):
        return name, [word if word.isidentifier() else int(word) for word in words]
    raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME:1,3,224,224")


def add_model(parser: argparse.ArgumentParser, metavar: str, description: str) -> None:
    parser.add_argument("model", type=Path, metavar=metavar, help=description)
    parser.add_argument(
        "--input-shape",
        type=_input_shape,
        action="append",
        default=[],
        metavar="NAME:1,3,224,224",
        help="an input's shape, in place of the model's; once for each input. "
        "-1 or a name leaves a size open",
    )


def add_model_or_library(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "MODEL_OR_SO", "a model file, or a compiled library")


def add_input(parser: argparse.ArgumentParser) -> None:
    description = "an .npy file, an .npz file of inputs by name, photos, or a folder of them"
    parser.add_argument(
        "--input", type=Path, nargs="+", required=True, metavar="FILE", help=description
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda, cuda:N, or cpu for the reference executor")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_html(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--html", type=Path, metavar="OUT.html", help="also write one page, with charts"
    )


def add_photo_options(parser: argparse.ArgumentParser) -> None:
    photos = parser.add_argument_group("photos")
    photos.add_argument(
        "--resize",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="|".join(("N", *WHOLE_PHOTO_MODES)),
        help="the short side before the centre crop, or how to fit the whole photo "
        "(default: the central 87.5%% fills the input)",
    )
    _add_normalization(photos)


def add_pixel_options(parser: argparse.ArgumentParser) -> None:
    photos = parser.add_argument_group("photos")
    photos.add_argument(
        "--pixels",
        type=str.lower,
        choices=PIXEL_FORMATS,
        help="build the preprocessing in, and take uint8 images in this form",
    )
    _add_normalization(photos)


def _add_normalization(photos: argparse._ArgumentGroup) -> None:
    for flag in ("--mean", "--std"):
        photos.add_argument(
            flag,
            type=float,
            nargs=3,
            metavar=("R", "G", "B"),
            help="normalizes pixels that run from 0 to 1; one number stands for all three "
            "(default: what the model was calibrated with, or else ImageNet's)",
        )
    photos.add_argument(
        "--bgr", action=argparse.BooleanOptionalAction, help="the network wants blue first"
    )


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def with_three_channels(argv: Sequence[str]) -> list[str]:
    """Repeats a lone mean or deviation. A flag of any length would swallow a model's name."""
    words: list[str] = []
    for word in argv:
        words += word.split("=", 1) if word.startswith(("--mean=", "--std=")) else [word]
    for index in reversed(range(len(words))):
        numbers = list(itertools.takewhile(_is_number, words[index + 1 : index + 3]))
        if words[index] in ("--mean", "--std") and len(numbers) == 1:
            words[index + 1 : index + 2] = numbers * 3
    return words


def photo_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("resize", "mean", "std", "bgr")}


def is_library(path: Path) -> bool:
    from .._runtime.ffi import is_elf

    return not path.is_dir() and (is_elf(path) or path.suffix == ".so")


def read_network(path: Path, input_shapes: dict[str, list[int | str]]) -> onnx.ModelProto:
    from ..importers import read_model

    if is_library(path):
        raise ValueError(
            f"{path} is a compiled library, and this needs the model that it came from"
        )
    return read_model(path, input_shapes)


def open_model(path: Path, input_shapes: dict[str, list[int | str]], device: str | None) -> Model:
    if not is_library(path):
        return ci8.compile(path, device=device, input_shapes=input_shapes)
    model = ci8.load(path, device=device)
    names = [spec.name for spec in model._inputs]
    for name, sizes in input_shapes.items():
        spec = model._inputs[names.index(name)] if name in names else None
        if not spec or not spec.accepts(sizes):
            raise ValueError(
                "--input-shape cannot change a compiled library, but for its open sizes"
            )
        chosen = tuple(
            own if size == -1 else size
            for own, size in zip(spec.shape or sizes, sizes, strict=True)
        )
        model._inputs[names.index(name)] = dataclasses.replace(spec, shape=chosen)
    return model


def format_classes(
    scores: np.ndarray, labels: Sequence[str] | None = None, form: str = "9.3f"
) -> str:
    """The five highest scores of one image."""
    lines = []
    for index in np.argsort(-scores.astype(np.float64), kind="stable")[:5]:
        lines.append(f"  {scores[index]:{form}}  {labels[index] if labels else f'class {index}'}")
    return "\n".join(lines)
