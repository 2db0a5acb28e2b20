"""What a program can rely on, as one line for each fact: arguments, flags and JSON fields."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import os
from unittest import mock

import numpy as np
import onnx

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8.cli import main

from .commands import resnet_with_a_declined_op
from .models import images

_JSON_COMMANDS = (
    "quantize float.onnx --calibration x.npy -o int8.onnx",
    "compare float.onnx int8.onnx --input x.npy",
    "inspect int8.onnx",
    "bench int8.onnx --batch 1 --device cpu",
    "cache export cache.zip --cache-dir cache",
    "doctor",
)


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} needs {[p.name for p in parameters if p.default is p.empty]}"
    for place, p in enumerate(parameters):
        where = "by name" if p.kind is p.KEYWORD_ONLY else f"at {place}"
        yield f"{name} takes {p.name} {where}" + f", or {p.default!r}" * (p.default is not p.empty)


def python_facts():
    things = {name: getattr(ci8, name) for name in ci8.__all__}
    for module, names in {
        "relax": ci8.relax.__all__,
        "quantize": ["quantize_model"],
        "importers": ["import_model", "read_model"],
        "cli": ["main"],
    }.items():
        home = importlib.import_module(f"tvm_cudnn_int8.{module}")
        things |= {f"{module}.{name}": getattr(home, name) for name in names}
    for kind in (ci8.Model, ci8.Report):
        names = [name for name in dir(kind) if not name.startswith("_")]
        things |= {f"{kind.__name__}.{name}": getattr(kind, name) for name in names}
    yield f"DeclinedWarning is a {ci8.DeclinedWarning.__base__.__name__}"
    for name, thing in things.items():
        yield f"{name} exists"
        if inspect.isfunction(thing) or thing is ci8.Report:
            yield from _parameters(name, thing)


def _flags(command, parser):
    positional = [a for a in parser._actions if not a.option_strings]
    needed = [a.option_strings[-1] for a in parser._actions if a.option_strings and a.required]
    yield f"{command} needs {needed} and {sum(a.required for a in positional)} by position"
    for action in parser._actions:
        for flag in action.option_strings or [f"<{positional.index(action)}>"]:
            yield f"{command} {flag} exists"
            yield from (f"{command} {flag} accepts {choice}" for choice in action.choices or ())
            counts = {None: [1], "?": [0, 1], "+": [1, 3], "*": [0, 1, 3]}
            for count in counts.get(action.nargs, [action.nargs]):
                yield f"{command} {flag} takes {count} values"


def flag_facts():
    with mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=KeyboardInterrupt
    ) as parse:
        main([])
    (commands,) = (a.choices for a in parse.call_args.args[0]._actions if a.choices)
    for name, parser in commands.items():
        yield from _flags(name, parser)


def fields(path, value):
    if isinstance(value, dict):
        for name, member in value.items():
            yield f"{path}.{name} exists"
            yield from fields(f"{path}.{name}", member)
    elif isinstance(value, list):
        for member in value:
            yield from fields(f"{path}[]", member)
    elif value is not None:
        kind = "number" if type(value) in (int, float) else type(value).__name__
        yield f"{path} is a {kind}"


def printed_json(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*command.split(), "--json"]) == 0, command
    return json.loads(output.getvalue())


def json_facts():
    """Writes to the working folder."""
    onnx.save(resnet_with_a_declined_op(), "float.onnx")
    np.save("x.npy", images(8))
    os.makedirs("cache/v1", 0o700)
    open(f"cache/v1/{'0' * 24}", "x").close()
    for command in _JSON_COMMANDS:
        for fact in fields(command.split()[0], printed_json(command)):
            # Which of a finding's texts are null depends on the machine.
            if not (fact.startswith("doctor.findings") and " is a " in fact):
                yield fact
