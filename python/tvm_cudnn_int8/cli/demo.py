"""Quantize a pretrained ResNet50, compile it with -libs=cudnn, and classify a photo."""

from __future__ import annotations

import argparse
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import tvm_cudnn_int8 as ci8

from .._data.images import Preprocessor
from .._data.photo_files import open_photo
from .._support.replacing import check_destination
from . import common
from .output import say

_REPOSITORY = "microsoft/resnet-50"
_CALIBRATION_PHOTOS = (
    "astronaut.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "camera.png",
    "coins.png",
    "grass.png",
    "ihc.png",
)
_PREPROCESS = Preprocessor(224, 224, 3, channels_first=True)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photo", type=Path, help="the photo to classify (default: a cat)")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("resnet50_int8.so"),
        metavar="OUT.so",
        help="where to export the CUDA library (default: %(default)s)",
    )


def _photo_folder() -> Path:
    found = [
        importlib.util.find_spec(name) for name in ("skimage", "huggingface_hub", "safetensors")
    ]
    if not all(found):
        raise ImportError(
            "the demo needs its extra: in the source folder, run pip install '.[demo]'"
        )
    assert found[0] and found[0].origin
    return Path(found[0].origin).parent / "data"


def _download() -> tuple[dict[str, np.ndarray], list[str]] | None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    try:
        config = json.loads(Path(hf_hub_download(_REPOSITORY, "config.json")).read_text("utf-8"))
        checkpoint = load_file(hf_hub_download(_REPOSITORY, "model.safetensors"))
    except Exception as error:  # the hub's and its HTTP client's errors have no common base
        print(f"Could not get {_REPOSITORY} from Hugging Face ({type(error).__name__}).")
        print("Using seeded random weights instead, so the classes below mean nothing.")
        return None
    return checkpoint, [config["id2label"][str(index)] for index in range(1000)]


def _calibration_batches(folder: Path) -> Iterator[dict[str, np.ndarray]]:
    for name in _CALIBRATION_PHOTOS:
        photo = open_photo(folder / name)
        views: list[Image.Image] = [photo, ImageOps.mirror(ImageOps.crop(photo, photo.height // 4))]
        yield {"images": np.stack([_PREPROCESS(view) for view in views])}


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def run(arguments: argparse.Namespace) -> None:
    import tvm

    from .._tools.resnet50 import build_resnet50, checkpoint_parameters, seeded_parameters
    from .._tools.timing import describe_device, time_model

    check_destination(arguments.output)
    folder = _photo_folder()
    photo = arguments.photo or folder / "chelsea.png"
    image = _PREPROCESS.open(photo)[None]

    print(f"Getting {_REPOSITORY}...", flush=True)
    checkpoint, labels = _download() or (None, None)
    network = build_resnet50(
        checkpoint_parameters(checkpoint) if checkpoint else seeded_parameters()
    )
    print(f"Quantizing on {len(_CALIBRATION_PHOTOS)} photos from scikit-image...", flush=True)
    quantized = ci8.quantize(network, _calibration_batches(folder))
    print("Compiling for cuda -libs=cudnn...", flush=True)
    model = ci8.compile(quantized, "cuda -libs=cudnn")
    model.save(arguments.output)
    print(f"{model.report}\nExported {arguments.output}.")

    if not tvm.cuda(0).exist:
        print("There is no GPU here, so the CPU reference runs that library.")
        model = ci8.load(arguments.output, device="cpu")
    say(f"\n{photo.name}\n{common.format_classes(_softmax(model(image)[0]), labels, '9.1%')}\n")
    milliseconds = time_model(model, 1)["milliseconds"]
    print(f"Latency at batch 1 on {describe_device(model)}: {milliseconds:.3f} ms")
