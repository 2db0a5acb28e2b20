"""Quantize a float model to an int8 Q/DQ ONNX one. Needs no GPU."""

from __future__ import annotations

import argparse
from pathlib import Path

from .._data.photo_files import list_skipped
from .._report import first_few
from .._support.replacing import check_destination
from ..quantize.settings import METHODS, Settings
from ..quantize.verdict import describe_samples
from . import common
from .output import print_json, say


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, "MODEL", "a float model: ONNX, TensorFlow, Keras, TFLite or .pt2")
    parser.add_argument(
        "--calibration",
        type=Path,
        required=True,
        metavar="FOLDER_OR_NPY",
        help="a folder of photos, or samples along the first axis of an .npy or .npz file",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.onnx")
    parser.add_argument(
        "--method", choices=METHODS, help=f"how ranges are chosen (default: {Settings.method})"
    )
    parser.add_argument(
        "--percentile",
        type=float,
        metavar="P",
        help=f"the share that the percentile method keeps (default: {Settings.percentile})",
    )
    parser.add_argument(
        "--symmetric",
        action="store_true",
        help="keep every zero point 0, at the price of half the steps after a ReLU",
    )
    parser.add_argument(
        "--float16",
        nargs="+",
        action="extend",
        default=[],
        metavar="LAYER",
        help="keep these layers in float16; a name as `compare` shows it, a pattern with *, "
        "or a kind: depthwise, grouped, pointwise, transposed, convolution or dense",
    )
    parser.add_argument(
        "--target",
        type=float,
        metavar="SHARE",
        help="move layers to float16 until the share with the same class, the mean cosine, or 1 "
        "less the relative error is at least this, such as 0.99",
    )
    for step in ("bias-correction", "equalization"):
        parser.add_argument(f"--no-{step}", action="store_true", help=f"skip {step}")
    common.add_json(parser)
    common.add_photo_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from .._data.onnx_file import describe_inputs
    from ..quantize.accuracy import describe_output
    from ..quantize.pipeline import run_pipeline, save_onnx
    from ..quantize.samples import open_samples
    from ..quantize.session import silence_onnxruntime

    silence_onnxruntime()
    check_destination(arguments.output)
    settings = Settings.choose(
        arguments.method,
        arguments.percentile,
        symmetric=arguments.symmetric,
        float16=tuple(arguments.float16),
        bias_correction=not arguments.no_bias_correction,
        equalization=not arguments.no_equalization,
        target=arguments.target,
    )
    model = common.read_network(arguments.model, dict(arguments.input_shape))
    photos = common.photo_settings(arguments)
    samples = open_samples(arguments.calibration, describe_inputs(model), **photos)
    if samples.skipped and not arguments.json:
        say(samples.describe_skipped())
    result = run_pipeline(model, samples, settings)
    save_onnx(result.model, arguments.output)
    if arguments.json:
        print_json(
            {
                "output": str(arguments.output),
                "method": settings.method,
                "samples": samples.count,
                "skipped": samples.skipped,
                "skipped_files": list_skipped(samples.skipped_files),
                "int8_layers": result.int8_layers,
                "float16_layers": result.float16_layers,
                "accuracy": result.accuracy,
            }
        )
        return
    say(f"{len(result.int8_layers)} layers are int8, and {len(result.float16_layers)} float16.")
    accuracy = result.accuracy
    if accuracy["float16_layers"]:
        say(f"In float16: {first_few(accuracy['float16_layers'], 8)}.")
    for output in accuracy["outputs"]:
        say(f"On {describe_samples(accuracy)}, {describe_output(output)}.")
    if accuracy["target_met"]:
        say(f"The target of {arguments.target} is reached.")
    used = samples.count - accuracy["samples"] * accuracy["held_back"]
    say(f"Calibrated on {used} samples. Wrote {arguments.output}.")
