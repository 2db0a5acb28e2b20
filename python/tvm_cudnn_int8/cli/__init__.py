"""The `tvm-cudnn-int8` command. Each subcommand is a file with `configure` and `run`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .._plugin import require_supported_tvm, tvm_has_relay
from .common import with_three_channels
from .output import printable

_COMMANDS = (
    "demo",
    "quantize",
    "compare",
    "compile",
    "run",
    "inspect",
    "bench",
    "cache",
    "doctor",
    "check",
)
_NEED_RELAX = ("demo", "compile", "run", "inspect", "bench", "check")
_EXPECTED = ValueError, OSError, RuntimeError, MemoryError, ImportError
_LONGEST_ERROR = 1000


def _show_warning(message: Warning | str, *_details: Any, **_more: Any) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def _one_line(error: Exception) -> str:
    text = " ".join(filter(None, map(str.strip, str(error).splitlines())))
    if len(text) > _LONGEST_ERROR:  # TVM and the linker put the cause at either end
        text = f"{text[: _LONGEST_ERROR // 2]} ... {text[-_LONGEST_ERROR // 2 :]}"
    if isinstance(error, MemoryError) and not text:
        return "there is not enough memory"
    if text and isinstance(error, _EXPECTED):
        return text
    return (
        f"unexpected {type(error).__name__}: {text}. If no file is damaged, this is a bug: "
        "PYTHONDEVMODE=1 shows where"
    )


def _run(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="tvm-cudnn-int8", description="Run quantized CNNs on NVIDIA GPUs with Apache TVM."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name in _COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.configure(command)
    arguments = parser.parse_args(with_three_channels(argv))
    if arguments.command in _NEED_RELAX:
        require_supported_tvm()
    if arguments.command in _NEED_RELAX and tvm_has_relay():
        raise ValueError(f"{arguments.command} needs apache-tvm. With TVM 0.19, use relay.build")
    return arguments.run(arguments) or 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print(f"error: {printable(_one_line(error))}", file=sys.stderr)
        return 1
