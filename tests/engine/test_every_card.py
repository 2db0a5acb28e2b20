"""Every tactic compiles for every architecture, and runs on the GPU at hand standing in for it."""

import functools
import json
from unittest import mock

import numpy as np
import pytest
import tvm

import tvm_cudnn_int8 as ci8
from support.commands import command_runner
from support.models import images
from support.running import assert_tactic_ran
from tvm_cudnn_int8._runtime import ffi
from tvm_cudnn_int8._tools.card_check import judge
from tvm_cudnn_int8._tools.probes import PROBES
from tvm_cudnn_int8._tools.resnet50 import build_resnet50, seeded_parameters

# From NVIDIA's programming guide: the most shared memory of a block, in KiB.
SHARED = {61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99}
ON_TENSOR_CORES = {
    *("mma", "split_k", "stem", "chain", "few_inputs", "few_outputs", "depthwise_mma"),
    *("attention_mma", "product_mma", "persistent", "wgmma"),
}
ONLY_ON = {
    "stack": {90},
    "shortcut": {90},
    "stationary": {75},
    "expand": SHARED.keys() - {61, 70, 75},
}


def own_tactics(architecture):
    if architecture < 75:
        absent = ON_TENSOR_CORES
    else:
        absent = {"dp4a", "persistent" if architecture == 90 else "wgmma"}
    absent = absent | {tactic for tactic, has in ONLY_ON.items() if architecture not in has}
    return {*ffi.environment()["tactics"]} - absent - {"cudnn"}


@functools.cache
def compiled(probe):
    with ci8.options(tactics=probe.tactics):
        return ci8.compile(probe.make()[0])


def test_the_table_has_each_card_and_the_probes_each_tactic():
    environment = ffi.environment()
    assert {c["architecture"]: c["shared_bytes"] // 1024 for c in environment["cards"]} == SHARED
    assert sorted(t for probe in PROBES for t in probe.tactics) == sorted(environment["tactics"])


@pytest.mark.parametrize(
    "architecture", [pytest.param(a, marks=[] if a == 75 else pytest.mark.slow) for a in SHARED]
)
def test_each_tactics_first_choice_compiles_fits_and_spills_nothing(architecture):
    kernels = []
    for probe in PROBES:
        batch = 1 if "split_k" in probe.tactics else 64
        kernels += compiled(probe)._query("compile_kernels", batch, architecture, 1)
    assert {k["tactic"] for k in kernels} == own_tactics(architecture)
    assert all(k["registers"] > 0 for k in kernels), "the compiler's report was not read"
    spilling = [k for k in kernels if k["spilled_bytes"]]
    assert [(k["tactic"], k["knobs"], k["signature"]) for k in spilling] == []
    most = max(k["shared_bytes"] + k["static_shared_bytes"] for k in kernels)
    assert most <= 1024 * SHARED[architecture]


def test_a_card_without_int8_instructions_is_refused():
    with pytest.raises(RuntimeError, match=r"6\.0 has no int8 instructions"):
        compiled(PROBES[-1])._query("compile_kernels", 1, 60, 1)


def test_check_says_what_it_needs(capsys):
    run = command_runner(capsys)
    assert "there is no tactic 'fast'" in run("check fast", status=1)
    assert "no usable GPU" in run("check --device cpu", status=1)


@pytest.mark.parametrize(
    ("off", "rejection", "problem"),
    [
        (0, "", None),
        (1e-3, "", "0.05% off"),
        (np.nan, "", "nan% off"),
        (0, "failed: wrong output", "wrong output"),
    ],
)
def test_check_fails_a_wrong_result_or_a_wrong_candidate(off, rejection, problem):
    candidate = {"tactic": "mma", "knobs": {}, "rejection": rejection}
    stage = {"tactic": "mma", "signature": "conv", "candidates": [candidate]}
    expected = np.float64([1, -2])
    model = mock.Mock(return_value=expected + np.array([off, 0]))
    model._query.return_value = [{"stages": [stage]}]
    problems = judge("mma", model, expected, expected, tolerance=0).problems
    assert [problem in one for one in problems] == ([True] if problem else [])


def stand_in(architecture, monkeypatch):
    if architecture > int(tvm.cuda(0).compute_version.replace(".", "")):
        pytest.skip("this card is older")
    monkeypatch.setenv("TVM_CUDNN_INT8_TEST_FEATURE_LEVEL", str(architecture))


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", [61, 75, 80, 89, 90])
def test_check_passes_for_each_tactic_of_a_card(architecture, monkeypatch, capsys):
    stand_in(architecture, monkeypatch)
    report = json.loads(command_runner(capsys)("check --json"))
    ran = {one["tactic"] for one in report["tactics"] if one["layers"] and one["candidates"]}
    assert report["ok"] and ran - {"cudnn"} == own_tactics(architecture)


@pytest.fixture(scope="module")
def resnet50(tmp_path_factory):
    """Its library, some images, and the reference's result."""
    path, x = tmp_path_factory.mktemp("resnet50") / "int8.so", images(3, 224)
    ci8.compile(ci8.quantize(build_resnet50(seeded_parameters()), [{"images": x}])).save(path)
    return path, x, ci8.load(path, device="cpu")(x)


@pytest.mark.gpu
@pytest.mark.xdist_group("resnet50 on other cards")
@pytest.mark.parametrize("architecture", [61, 75, 80, 89])
def test_resnet50_gives_the_bits_of_the_reference(architecture, resnet50, monkeypatch):
    stand_in(architecture, monkeypatch)
    path, x, expected = resnet50
    with ci8.options(tactics=own_tactics(architecture)):
        model = ci8.load(path)
    np.testing.assert_array_equal(model(x), expected)
    assert_tactic_ran(model, "cuda")
    assert f"sm_{architecture}" in model._query("profile")[0]["environment"]
