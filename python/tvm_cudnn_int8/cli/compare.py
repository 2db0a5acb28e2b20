"""Compare a quantized model with its float one, layer by layer, worst first. Needs no GPU."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .._data.arrays import holds_arrays
from .._data.photo_files import list_skipped
from .._data.photo_settings import overridden, recorded
from .._support.replacing import check_destination
from ..quantize.verdict import float16_flag, most_harmful
from . import common
from .output import percent, print_json, print_table, say, write_page


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, "FLOAT_MODEL", "the float model")
    parser.add_argument("quantized", type=Path, metavar="INT8_MODEL", help="its quantized form")
    common.add_input(parser)
    common.add_json(parser)
    common.add_html(parser)
    common.add_photo_options(parser)


def _suggestion(result: dict[str, Any]) -> str:
    """With the layers that are float16 already, since it replaces the flag that made them so."""
    layers = result["layers"]
    worst = most_harmful({x["label"]: x["effect"] for x in layers if x["precision"] == "int8"})
    already = [layer["label"] for layer in layers if layer["precision"] == "float16"]
    return float16_flag([*already, *worst]) if worst else ""


def _print(result: dict[str, Any]) -> None:
    print_table(
        ("Layer", "Op", "Type", ">Effect", ">Own error", ">dB", ">Accumulated"),
        (
            (
                *(layer[key] for key in ("label", "op", "precision")),
                percent(layer["effect"]),
                percent(layer["error"]),
                "-" if layer["snr_db"] is None else f"{layer['snr_db']:.1f}",
                percent(layer["accumulated_error"]),
            )
            for layer in result["layers"]
        ),
    )
    say()
    if result["unmatched"]:
        say(f"Not found in the float model: {', '.join(result['unmatched'])}")
    for output in result["outputs"]:
        same = output["same_class"]
        classes = "" if same is None else f", and the same class on {same:.1%}"
        error = f"{percent(output['error'])} error on {result['samples']} samples"
        say(f"Output {output['name']}: {error}{classes}.")
        if output["top1"] is not None:
            say(f"Top-1 is {output['top1']:.1%}, and {output['float_top1']:.1%} in float.")
    if suggestion := result["suggestion"]:
        say(f"If that is not enough, quantize again with: {suggestion}")


def run(arguments: argparse.Namespace) -> None:
    from .._data.onnx_file import describe_inputs
    from ..importers.qoperator import expand_qoperators
    from ..quantize.comparison import compare
    from ..quantize.samples import open_samples
    from ..quantize.session import silence_onnxruntime

    silence_onnxruntime()
    if arguments.html:
        check_destination(arguments.html)
    shapes, source = dict(arguments.input_shape), arguments.input
    original = common.read_network(arguments.model, shapes)
    quantized = common.read_network(arguments.quantized, shapes)
    expand_qoperators(quantized.graph)
    if len(source) == 1 and (source[0].is_dir() or holds_arrays(source[0])):
        source = source[0]
    inputs = describe_inputs(original)
    # The quantized model may have been given the sizes that the float one leaves open.
    for index, other in enumerate(describe_inputs(quantized)[: len(inputs)]):
        inputs[index] = inputs[index].narrowed_to(other)
    photos = overridden(recorded(quantized), common.photo_settings(arguments))
    samples = open_samples(source, inputs, **photos)
    result = {**compare(original, quantized, samples), "skipped": samples.skipped}
    result["skipped_files"] = list_skipped(samples.skipped_files)
    result["suggestion"] = _suggestion(result)
    if arguments.html:  # first, since a reader such as `head` may end the printing
        write_page(
            arguments.html,
            "compare.html",
            names=(arguments.model.name, arguments.quantized.name),
            **result,
        )
    if arguments.json:
        print_json(result)
    else:
        if samples.skipped:
            say(samples.describe_skipped())
        _print(result)
