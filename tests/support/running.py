"""Runs a net on a backend, asserts that it was offloaded, and compares by the contract."""

import math
import os
from unittest import mock

import numpy as np
import pytest
import tvm

import tvm_cudnn_int8 as ci8

# With "@75", the card at hand stands in for compute capability 7.5.
OTHER_CARDS = ["persistent@89", "persistent@75", "dp4a@61"]
TENSOR_CORE_TACTICS = ["cudnn", "wgmma", "mma", "split_k", "mma@75", *OTHER_CARDS]


def backends(*tactics):
    """Parametrizes a test over the reference, and the GPU with each tactic forced."""
    on_gpu = [pytest.param(tactic, marks=pytest.mark.gpu) for tactic in tactics]
    return pytest.mark.parametrize("backend", ["reference", *on_gpu])


every_conv_tactic = backends(*TENSOR_CORE_TACTICS, "direct")
reference_and_gpu = backends("cuda")
# For tests of other ops, whose convolutions are not worth tuning.
reference_and_mma = backends("mma")


def layers_of(model):
    return [layer for region in model._query("describe", 1) for layer in region["layers"]]


def ops_of(model):
    """The op of each layer."""
    return [layer["op"] for layer in layers_of(model)]


def operands_of(model):
    """The type that each convolution multiplies."""
    return [layer["input_dtype"] for layer in layers_of(model) if layer["op"] == "conv"]


def dtypes_of(layers):
    """Those of all the tensors that they read and write."""
    return {
        dtype
        for layer in layers
        for dtype in (layer["input_dtype"], layer["output_dtype"], *layer["operand_dtypes"])
    }


def stages_of(model):
    """How the last call ran on the GPU."""
    regions = model._query("profile")
    return [stage for region in regions for stage in region["stages"]]


def tried(model, knob, tactic="wgmma"):
    """The values that a knob had among a tactic's candidates that passed their check."""
    return {
        candidate["knobs"].get(knob, 0)
        for stage in stages_of(model)
        for candidate in stage["candidates"]
        if candidate["tactic"] == tactic and not candidate["rejection"]
    }


def compile_for(backend, model):
    if backend in ("reference", "cpu", "cuda"):
        return ci8.compile(model, device="cuda" if backend == "cuda" else "cpu")
    tactic, _, level = backend.partition("@")
    if tactic in ("wgmma", "stack", "shortcut") and tvm.cuda(0).compute_version != "9.0":
        pytest.skip(f"{tactic} is Hopper's")
    environment = {"TVM_CUDNN_INT8_TEST_FEATURE_LEVEL": level}
    with ci8.options(tactics=[tactic]), mock.patch.dict(os.environ, environment):
        return ci8.compile(model)


def assert_tactic_ran(model, backend):
    """Also that no candidate of our own failed the tuner's check, whether or not it won."""
    tactic = backend.partition("@")[0]
    for stage in stages_of(model):
        failed = [c for c in stage["candidates"] if c["rejection"].startswith("failed")]
        assert [c for c in failed if c["tactic"] != "cudnn"] == [], stage["signature"]
        if tactic != "cuda" and stage["op"] == "conv":
            assert stage["tactic"] == tactic, stage["signature"]


def run(backend, net, *outputs):
    """The model, and its results as a tuple."""
    model = compile_for(backend, net.module(*outputs))
    assert model.report.declined == ()
    assert model.report.regions == 1
    results = model(*net.arrays)
    if backend not in ("reference", "cpu"):
        assert_tactic_ran(model, backend)
        # The first call launches kernels one by one, and the second replays a CUDA graph.
        np.testing.assert_equal(model(*net.arrays), results)
    return model, results if len(outputs) > 1 else (results,)


def assert_meets_contract(actual, expected, roundings=1, step=1.0, reach=1):
    """Each rounding may land one step off on 0.1% of the elements.

    `step` is one step's size in the output, and `reach` how many an earlier rounding can move it.
    A float that no rounding precedes must be as close as float32 allows.
    """
    assert actual.shape == expected.shape
    slack = 1e-5 * np.abs(expected).max() if actual.dtype.kind == "f" else 0
    error = np.abs(actual.astype(np.float64) - expected)
    assert error.max() <= (reach * step if roundings else 0) + slack
    assert (error > slack).sum() <= roundings * math.ceil(error.size / 1000)


def check(backend, net, output, **tolerance):
    model, (actual,) = run(backend, net, output)
    assert actual.dtype == str(output.expr.ty.dtype)
    assert_meets_contract(actual, output.value, **tolerance)
    return model


def check_all_exact(backend, net, *outputs):
    model, results = run(backend, net, *outputs)
    for result, output in zip(results, outputs, strict=True):
        assert result.dtype == output.dtype
        np.testing.assert_array_equal(result, output.value)
    return model


def check_exact(backend, net, output):
    model, (actual,) = run(backend, net, output)
    np.testing.assert_array_equal(actual, output.value)
    return model, actual


def check_fused(tactic, backend, net, *outputs):
    """Checks exactly, and gives the number of layers in each of the tactic's kernels.

    On the reference those are only compiled.
    """
    if backend == "reference":
        with ci8.options(tactics=[tactic]):
            model = check_all_exact(backend, net, *outputs)
        kernels = model._query("compile_kernels", len(net.arrays[0]), 90, 1)
        return [k["signature"].count(" -> ") // 2 for k in kernels]
    model = compile_for(backend, net.module(*outputs))
    for _ in range(2):
        results = model(*net.arrays)
        for result, output in zip(results if len(outputs) > 1 else [results], outputs, strict=True):
            np.testing.assert_array_equal(result, output.value)
    fused = [stage for stage in stages_of(model) if stage["tactic"] == tactic]
    assert [c["rejection"] for stage in fused for c in stage["candidates"] if c["rejection"]] == []
    return [len(stage["layers"]) for stage in fused]
