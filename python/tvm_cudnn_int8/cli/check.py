"""Check every tactic on this GPU against the CPU reference, and print a report to send."""

from __future__ import annotations

import argparse
import dataclasses

from .._support.terminal import announce
from .._tools.doctor import examine
from . import common
from .output import print_json, print_table, say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tactics", nargs="*", metavar="TACTIC", help="check only these")
    parser.add_argument("--device", default="cuda", help="cuda:N names another GPU")
    common.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from .._runtime import ffi
    from .._runtime.targets import parse_device
    from .._tools.card_check import check_tactics

    known = ffi.environment()["tactics"]
    if unknown := sorted({*arguments.tactics} - {*known}):
        raise ValueError(f"there is no tactic {unknown[0]!r}; the tactics are {', '.join(known)}")
    if arguments.device == "cpu" or not parse_device(arguments.device).exist:
        raise ValueError(f"{arguments.device} is no usable GPU: see tvm-cudnn-int8 doctor")
    # Paths are left out, since the report is for strangers.
    machine = {one.name: one.found for one in examine() if one.name != "Cache"}
    verdicts = []
    for verdict in check_tactics(arguments.tactics or known, arguments.device):
        announce(f"Checked {verdict.tactic}.")
        verdicts.append(verdict)
    problems = [f"{one.tactic}: {problem}" for one in verdicts for problem in one.problems]
    if arguments.json:
        tactics = list(map(dataclasses.asdict, verdicts))
        print_json({"ok": not problems, "machine": machine, "tactics": tactics})
        return 1 if problems else 0
    print_table(("Part", "Found"), ((name, found or "-") for name, found in machine.items()))
    say()
    print_table(
        ("Tactic", "Result", ">Layers", ">Kernels", ">Largest error"),
        (
            (
                one.tactic,
                "FAILED" if one.problems else "ok" if one.layers else "not used here",
                one.layers,
                one.candidates,
                f"{one.error:.1e}" if one.layers else "-",
            )
            for one in verdicts
        ),
    )
    say("\n" + "\n".join(problems or ["Every tactic that ran agrees with the reference."]))
    return 1 if problems else 0
