"""Show what is offloaded, as which layers, and why the rest is not. Needs no GPU."""

from __future__ import annotations

import argparse
from typing import Any

from .._data.signature import Input
from .._report import Report, counted, first_few, group_declined, summary
from .._runtime.native import query, saved_report
from . import common
from .output import megabytes, on_terminal, print_json, print_table, say

_LAYER_FIELDS = "name", "signature", "op", "fused", "input", "output", "input_dtype", "output_dtype"
_LISTED_UNASKED = 30  # layers; more would push the verdict off the screen


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model_or_library(parser)
    parser.add_argument("--layers", action="store_true", help="list every layer, however many")
    common.add_json(parser)


def _totals(regions: list[dict[str, Any]]) -> str:
    layers = counted(sum(len(region["layers"]) for region in regions), "layer")
    constants = megabytes(sum(region["constant_bytes"] for region in regions))
    arena = megabytes(sum(region["arena_bytes_per_image"] for region in regions))
    return f"{layers}, {constants} of constants, {arena} of arena an image"


def _print_region(index: int, region: dict[str, Any]) -> None:
    layers = region["layers"]
    say(f"\nRegion {index}: {_totals([region])}")
    if not on_terminal():
        say("\n".join(f"  {layer['name']}\n      {layer['signature']}" for layer in layers))
        return
    print_table(
        ("Layer", "Op and fused steps", "Input [H,W,C]", "Output"),
        (
            (one["name"], ", ".join([one["op"], *one["fused"]]), one["input"], one["output"])
            for one in layers
        ),
    )


def _print_regions(regions: list[dict[str, Any]], all_layers: bool) -> None:
    count = sum(len(region["layers"]) for region in regions)
    if all_layers or count <= _LISTED_UNASKED:
        for index, region in enumerate(regions):
            _print_region(index, region)
        return
    say(f"\nIn all: {_totals(regions)}. --layers lists them.")


def _print_declined(report: Report) -> None:
    say("Left to TVM:" if report.declined else "Nothing is left to TVM.")
    rows = [
        (first_few(names), node.op, node.reason, node.cause.advice)
        for node, names in group_declined(report)
    ]
    if rows and on_terminal():
        print_table(("Nodes", "Op", "Reason", "What to do"), rows)
        return
    for names, op, reason, advice in rows:
        say(f"  {op} ({names}): {reason}\n      {advice}")


def run(arguments: argparse.Namespace) -> None:
    from .._runtime import ffi

    if common.is_library(arguments.model):
        program = ffi.read_program(arguments.model)
    else:
        program = common.open_model(arguments.model, dict(arguments.input_shape), None)._program
    metadata = query(program, "metadata")
    report = saved_report(metadata["report"], [program])
    declined = [
        {**fields, "advice": node.cause.advice}
        for node, fields in zip(report.declined, report.to_dict()["declined"], strict=True)
    ]
    regions = [
        {
            "layers": [{key: one[key] for key in _LAYER_FIELDS} for one in region["layers"]],
            "constant_bytes": region["constant_bytes"],
            "arena_bytes_per_image": region["arena_bytes"],
        }
        for region in query(program, "describe", 1)
    ]
    if arguments.json:
        details = {"declined": declined, "inputs": metadata["inputs"], "region_details": regions}
        print_json({**report.to_dict(), **details})
        return
    say(summary(report))
    _print_declined(report)
    say()
    for spec in map(Input.from_dict, metadata["inputs"]):
        say(f"Input {spec.name}: {spec}")
    if example := metadata.get("example_sizes"):
        say("The figures below are for " + ", ".join(f"{k} {n}" for k, n in example.items()) + ".")
    _print_regions(regions, arguments.layers)
