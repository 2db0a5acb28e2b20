"""Compile a quantized model to a shared library. Needs no GPU."""

from __future__ import annotations

import argparse
from pathlib import Path

import tvm_cudnn_int8 as ci8

from .._support.replacing import check_destination
from . import common
from .output import say


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, "MODEL", "a quantized model: ONNX, TFLite or .pt2")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.so")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--target",
        default="cuda -libs=cudnn",
        help="a CUDA target: a tag such as nvidia/nvidia-t4, JSON, or 'cuda -model=t4 -libs=cudnn'."
        " If it names a card, the library carries that card's first kernels",
    )
    where.add_argument("--device", help="cpu compiles for the reference executor")
    common.add_pixel_options(parser)


def run(arguments: argparse.Namespace) -> None:
    check_destination(arguments.output, arguments.model)
    shapes = dict(arguments.input_shape)
    photos = {name: getattr(arguments, name) for name in ("pixels", "mean", "std", "bgr")}
    model = ci8.compile(
        arguments.model, arguments.target, device=arguments.device, input_shapes=shapes, **photos
    )
    model.save(arguments.output)
    say(model.report)
    say(f"Wrote {arguments.output}.")
