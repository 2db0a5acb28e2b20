"""The `tvm-cudnn-int8` command. Each subcommand is a file with `configure` and `run`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .._plugin import tvm_has_relay
from .output import printable

_COMMANDS = ("demo", "quantize", "compare", "compile", "run", "inspect", "bench", "cache", "doctor")
_NEED_RELAX = ("demo", "compile", "run", "inspect", "bench")


def _show_warning(message: Warning | str, *_details: Any, **_more: Any) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def _run(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(
        prog="tvm-cudnn-int8", description="Run quantized CNNs on NVIDIA GPUs with Apache TVM."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name in _COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.configure(command)
    arguments = parser.parse_args(argv)
    if arguments.command in _NEED_RELAX and tvm_has_relay():
        raise ValueError(f"{arguments.command} needs apache-tvm. With TVM 0.19, use relay.build")
    arguments.run(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(argv)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, RuntimeError, MemoryError, ImportError) as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        return 1
    return 0
