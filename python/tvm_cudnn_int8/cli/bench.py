"""Time a model, on random inputs that are already on the device."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tvm_cudnn_int8 as ci8

from .._data.signature import require_batch_memory
from .._support.replacing import check_destination
from .._support.terminal import announce
from . import common
from .output import megabytes, on_terminal, print_json, print_table, say, write_page

if TYPE_CHECKING:
    from .._model import Model

_SHOWN_PERCENTILES = "p50", "p90", "p99"


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model_or_library(parser)
    parser.add_argument("--batch", type=_positive, nargs="+", default=[None], metavar="N")
    parser.add_argument(
        "--profile",
        action="store_true",
        help="also show each layer's tactic, time and distance from its floor on the GPU",
    )
    common.add_json(parser)
    common.add_html(parser)
    common.add_device(parser)


def _models(arguments: argparse.Namespace) -> Iterator[Model]:
    """One for each batch. A model file whose own batch is fixed is compiled for each."""
    from .._data.onnx_file import describe_inputs

    given = dict(arguments.input_shape)
    if arguments.batch == [None] or common.is_library(arguments.model):
        yield from [common.open_model(arguments.model, given, arguments.device)] * len(
            arguments.batch
        )
        return
    network = common.read_network(arguments.model, given)
    fixed = {
        spec.name: [int(size) for size in spec.shape[1:]]
        for spec in describe_inputs(network)
        if spec.shape and all(isinstance(size, int) for size in spec.shape)
    }
    model = None
    for batch in arguments.batch:
        if model is None or fixed:
            shapes = {name: [batch, *sizes] for name, sizes in fixed.items()}
            model = ci8.compile(network, device=arguments.device, input_shapes=shapes)
        yield model


def _print_times(results: list[dict[str, Any]]) -> None:
    rows = [
        (
            result["batch"],
            f"{result['milliseconds']:.3f}",
            f"{result['images_per_second']:,.1f}",
            *(f"{result['latency_milliseconds'][name]:.3f}" for name in _SHOWN_PERCENTILES),
        )
        for result in results
    ]
    if on_terminal():
        latencies = (f">Latency {name}, ms" for name in _SHOWN_PERCENTILES)
        print_table((">Batch", ">ms a call", ">Images/s", *latencies), rows)
        return
    for row in rows:
        say("batch {}: {} ms, {} images/s; latency p50 {}, p90 {}, p99 {} ms".format(*row))


def _print_profile(region: dict[str, Any]) -> None:
    arena = megabytes(region["arena_bytes"])
    say(f"\nBatch {region['batch']} on {region['environment']}; {arena} of arena")
    rows = []
    for stage in region["stages"]:
        time, floor = stage["microseconds"], stage["floor_microseconds"]
        numbers = (f"{number:.1f}" for number in (time, floor, time / floor))
        rows.append((*numbers, stage["tactic"], ", ".join(stage["layers"])))
    print_table((">us", ">Floor", ">Ratio", "Tactic", "Layers"), rows)


def run(arguments: argparse.Namespace) -> None:
    from .._tools.timing import describe_device, time_model

    if arguments.html:
        check_destination(arguments.html, arguments.model)
    results = []
    for batch, model in zip(arguments.batch, _models(arguments), strict=True):
        require_batch_memory(model._inputs, batch or 1)
        announce(f"Timing batch {batch}..." if batch else "Timing...")
        results.append(time_model(model, batch, arguments.profile))
        results[-1]["device"] = describe_device(model)
    if arguments.html:  # first, since a reader such as `head` may end the printing
        write_page(arguments.html, "bench.html", name=arguments.model.name, results=results)
    if arguments.json:
        print_json(results)
    else:
        _print_times(results)
        regions = [region for result in results for region in result.get("regions", ())]
        for region in regions:
            _print_profile(region)
        if arguments.profile and not regions:
            say("There is no profile, since no layer ran on a GPU.")
