"""Libraries for a Jetson, saved here. `make test-arm` also runs one, under qemu-user."""

import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.net import Net
from tvm_cudnn_int8._runtime import linking
from tvm_cudnn_int8._tools.probes import PROBES

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="these cross-compile")
EXAMPLE = Path(__file__).parents[2] / "examples/cpp/run_model.cc"
ORIN = "nvidia/jetson-agx-orin-64gb"


def small_module():
    net = Net()
    return net.module(net.conv_layer(net.quantized_input(1, 16, 4, 4), 16))


@pytest.mark.parametrize("target", [ORIN, "nvidia/jetson-tx2"])
def test_saving_says_what_to_install(target, tmp_path, monkeypatch):
    model = ci8.compile(small_module(), target)
    monkeypatch.setattr(linking, "LIBRARY_FOLDER", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"g\+\+-aarch64-linux-gnu.*ALSO_FOR_AARCH64"):
        model.save(tmp_path / "model.so")
    assert list(tmp_path.iterdir()) == []


def test_a_jetson_without_int8_instructions_gets_a_warning():
    with pytest.warns(UserWarning, match="sm_53 has no int8 instructions"):
        ci8.compile(small_module(), "nvidia/jetson-nano")


@pytest.fixture(scope="module")
def run_on_arm(pytestconfig, tmp_path_factory):
    wheels = pytestconfig.getoption("--arm-tvm")
    if not wheels:
        pytest.skip("make test-arm runs it")
    wheels, program = wheels.resolve(), tmp_path_factory.mktemp("arm") / "run_model"
    flags = ["-std=c++17", f"-isystem{wheels}/tvm_ffi/include", "-Wl,--no-as-needed"]
    for package in ("tvm", "tvm_ffi"):
        flags += [f"-L{wheels}/{package}/lib", f"-Wl,-rpath,{wheels}/{package}/lib"]
    libraries = ["-ltvm_runtime", "-ltvm_ffi", "-ldl"]
    subprocess.run(
        ["aarch64-linux-gnu-g++", EXAMPLE, "-o", program, *flags, *libraries], check=True
    )

    def run(library, x):
        given, result = library.with_suffix(".in"), library.with_suffix(".out")
        x.tofile(given)
        emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
        arguments = [library, "cpu", given, result, *map(str, x.shape)]
        subprocess.run([*emulator, program, *arguments], check=True, timeout=300)
        return np.fromfile(result, np.float32)

    return run


@pytest.mark.parametrize("tactic", ["split_k", "depthwise", "fma", "attention"])
def test_the_reference_on_arm_agrees_with_the_one_here(tactic, run_on_arm, tmp_path):
    """Each tactic stands for its probe. Only those that call the C library's exp may differ."""
    (probe,) = (probe for probe in PROBES if tactic in probe.tactics)
    network, x = probe.make()
    ci8.compile(network, ORIN).save(tmp_path / "model.so")
    expected = ci8.compile(network, device="cpu")(x).ravel()
    actual = run_on_arm(tmp_path / "model.so", x)
    np.testing.assert_allclose(actual, expected, 0, probe.tolerance * np.abs(expected).max())
