"""Files that a framework made, each with the inputs and outputs that it recorded."""

import copy
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8.importers import formats


def made_by(program, modules, folder):
    """The body of a fixture. Conversions take seconds, so it has each file converted only once."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    script = Path(__file__).with_name(program)
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    convert, converted = formats._convert, {}

    def convert_once(*arguments):
        if repr(arguments) not in converted:
            converted[repr(arguments)] = convert(*arguments)
        return copy.deepcopy(converted[repr(arguments)])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "_convert", convert_once)
        yield folder


def recorded(path):
    return dict(np.load(f"{path}.in.npz")), list(np.load(f"{path}.out.npz").values())


def errors_in_steps(outputs, expected):
    """For each output, the differences in 255ths of its range."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    assert [(y.shape, y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in expected]
    pairs = zip(outputs, (y.astype(float) for y in expected), strict=True)
    return [np.abs(actual - wanted) * 255 / np.ptp(wanted) for actual, wanted in pairs]


def run_offloaded(path, device="cpu", **settings):
    """Asserts that all of the model is one region, and returns its errors."""
    model, (inputs, expected) = ci8.compile(path, device=device, **settings), recorded(path)
    assert model.report.convs_offloaded == model.report.convs_total > 0
    assert (model.report.regions, model.report.declined) == (1, ())
    return errors_in_steps(model(**inputs), expected)


def assert_commands_run(cli, path, most_steps):
    """Those that take a model to run. Each works in the current folder."""
    report = json.loads(cli(f"inspect {path} --json"))
    assert report["convs_offloaded"] == report["convs_total"] > 0
    cli(f"compile {path} -o model.so --device cpu")
    for model in (path, "model.so"):
        cli(f"run {model} --input {path}.in.npz --output y.npy --device cpu")
        (errors,) = errors_in_steps(np.load("y.npy"), recorded(path)[1])
        assert errors.max() <= most_steps
    assert "images_per_second" in cli(f"bench {path} --batch 2 --device cpu --json")


def assert_commands_quantize(cli, path):
    cli(f"quantize {path} --calibration {path}.in.npz -o int8.onnx")
    model, (inputs, expected) = ci8.compile("int8.onnx", device="cpu"), recorded(path)
    assert (model.report.regions, model.report.declined) == (1, ())
    assert all(0 < errors.mean() < 3 for errors in errors_in_steps(model(**inputs), expected))
    assert len(onnxruntime.InferenceSession("int8.onnx").run(None, inputs)) == len(expected)
    comparison = json.loads(cli(f"compare {path} int8.onnx --input {path}.in.npz --json"))
    int8_layers = [layer for layer in comparison["layers"] if layer["precision"] == "int8"]
    assert len(int8_layers) >= model.report.convs_total and not comparison["unmatched"]
