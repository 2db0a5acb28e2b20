"""What the C++ runtime's bindings for both TVMs have in common. Imports neither."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from .._options import given_options
from .._report import Report, report_from_dict, with_products
from ..graph.serialize import FORMAT_VERSION, serialize_program
from .cuda_wheels import LIBRARY_FOLDER as LIBRARY_FOLDER
from .cuda_wheels import wheel_folders

KIND_PREFIX = "cudnn_int8_v"
PROGRAM_KIND = f"{KIND_PREFIX}{FORMAT_VERSION}"


def settings() -> str:
    """The options in force and where to find NVIDIA's libraries, as the runtime reads them."""
    folders = wheel_folders("cudnn/lib", "cu13/lib", "cuda_nvrtc/lib", "cublas/lib")
    return json.dumps({**given_options(), "library_folders": list(map(str, folders))})


def query(program: Any, name: str, *arguments: Any) -> Any:
    """Calls one of a program's functions that answer in JSON."""
    return json.loads(program[f"cudnn_int8.{name}"](*arguments))


def chosen_executor(program_module: Callable[[bytes], Any]) -> str | None:
    """What the runtime makes of the options and the environment, for a program that names none."""
    return query(program_module(serialize_program({}, "", {})), "executor") or None


def saved_report(fields: dict[str, Any], programs: Iterable[Any]) -> Report:
    """The first release did not count products, so its programs' layers are counted instead."""
    report = report_from_dict(fields)
    if report.int8_products is not None:
        return report
    regions = [region for program in programs for region in query(program, "describe", 1)]
    if len(regions) != report.regions:  # Relay saves equal regions once
        return report
    layers = [layer for region in regions for layer in region["layers"]]
    return with_products(report, [one["input_dtype"] for one in layers if one["op"] == "conv"])
