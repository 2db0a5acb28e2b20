"""Show the TVM, driver, GPUs, cuDNN and cache that were found, and how to mend each problem."""

from __future__ import annotations

import argparse
import dataclasses

from .._tools.doctor import Finding, examine
from . import common
from .output import print_json, print_table, say


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_json(parser)
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there is a problem")


def _print(findings: list[Finding], problems: list[Finding]) -> None:
    print_table(
        ("Part", "State", "Found", "From"),
        (
            (
                one.name,
                "problem" if one.problem else "note" if one.note else "ok",
                one.found or "-",
                one.path or "",
            )
            for one in findings
        ),
    )
    for finding in findings:
        if finding.note:
            say(f"\n{finding.name}: {finding.note}")
    for finding in problems:
        say(f"\n{finding.name}: {finding.problem}\n  Fix: {finding.fix}")
    if not problems:
        say("\nNo problems were found.")


def run(arguments: argparse.Namespace) -> int:
    findings = list(examine())
    problems = [finding for finding in findings if finding.problem]
    if arguments.json:
        print_json({"ok": not problems, "findings": list(map(dataclasses.asdict, findings))})
    else:
        _print(findings, problems)
    return 1 if problems and arguments.strict else 0
