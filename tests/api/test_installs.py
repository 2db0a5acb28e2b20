"""Environments that users have: another CUDA, another TVM, and a PyTorch that pins its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.old_driver import old_driver
from support.processes import child_environment, run_python
from tvm_cudnn_int8._runtime.cuda_wheels import wheel_folders

tomllib = pytest.importorskip("tomllib")  # from Python 3.11
ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# What these builds of PyTorch pin, of the wheels that we name too.
PYTORCH = {
    "2.8 cu12": {"nvidia-cudnn-cu12": "9.10.2.21", "nvidia-cuda-nvrtc-cu12": "12.8.93"},
    "2.10 cu12": {"nvidia-cudnn-cu12": "9.10.2.21", "cuda-bindings": "12.9.4"},
    "2.9 cu13": {"nvidia-cudnn-cu13": "9.13.0.50", "nvidia-cuda-nvrtc": "13.0.48"},
}


@pytest.mark.parametrize("build", PYTORCH)
def test_our_requirements_leave_pytorchs_wheels_alone(build):
    plain = list(map(Requirement, PROJECT["dependencies"]))
    assert not [one for one in plain if "cudnn" in one.name]
    for one in plain + list(map(Requirement, PROJECT["optional-dependencies"][build.split()[1]])):
        assert one.name not in PYTORCH[build] or PYTORCH[build][one.name] in one.specifier


def test_the_runtime_binds_only_what_the_first_driver_of_cuda_12_has():
    """NVIDIA's typedefs name each version of each entry point, and the header picks the newest."""
    typedefs = (wheel_folders("cu13/include")[0] / "cudaTypedefs.h").read_text()
    entries = re.findall(r"X\((cu\w+)\)", (ROOT / "src/cuda/driver.h").read_text())
    newest = {e: max(map(int, re.findall(rf"PFN_{e}_v(\d+)", typedefs))) for e in entries}
    assert len(newest) > 30
    assert {entry: version for entry, version in newest.items() if version > 12000} == {}


def test_tvm_gets_cuda_12s_runtime_under_its_driver(tmp_path):
    code = """
        import ctypes
        from tvm_cudnn_int8._runtime.cuda_wheels import load_cudart

        load_cudart()  # before TVM, which would find a CUDA 13 toolkit of the system
        import tvm

        assert tvm.get_global_func("device_api.cuda")
        name = ctypes.CDLL("libcudart.so.13").cudaGetErrorName
        name.restype = ctypes.c_char_p
        print(name(2).decode(), open("/proc/self/maps").read())
    """
    printed = run_python(code, tmp_path, **old_driver(tmp_path, 12020, 75))
    assert printed.startswith("cudaErrorMemoryAllocation")
    assert "libcudart.so.12" in printed and "libcudart.so.13" not in printed


@pytest.mark.parametrize(
    ("version", "architecture", "extra"),
    [(12040, 86, "cu12"), (13000, 61, "cu12"), (13000, 75, "cu13")],
)
def test_make_picks_the_extra(version, architecture, extra, tmp_path):
    environment = child_environment(**old_driver(tmp_path, version, architecture))
    command = ["make", "-n", "demo", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}"]
    planned = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert f"--editable '.[{extra},demo]'" in planned


@pytest.mark.parametrize(
    ("source", "has_relay", "cause"),
    [
        ("__version__ = '0.14.dev273'", True, "TVM 0.14.dev273 is installed.*0.19 for Relay"),
        ("__version__ = '0.21.0'", False, "TVM 0.21.0 is installed.*0.27 for Relax"),
        ("raise AttributeError('np.float_ was removed')", True, "np.float_.*0.19 for Relay"),
    ],
)
def test_with_an_older_tvm_it_quantizes_and_says_what_the_rest_needs(
    source, has_relay, cause, tmp_path
):
    (tmp_path / ("tvm/relay" if has_relay else "tvm")).mkdir(parents=True)
    (tmp_path / "tvm/__init__.py").write_text(source)
    if has_relay:
        (tmp_path / "tvm/relay/__init__.py").touch()
    code = """
        import contextlib, sys
        import tvm_cudnn_int8 as ci8
        from tvm_cudnn_int8._tools.probes import PROBES
        from tvm_cudnn_int8.cli import main

        network, x = next(probe for probe in PROBES if not probe.quantized).make()
        assert "QuantizeLinear" in {n.op_type for n in ci8.quantize(network, x).graph.node}
        try:
            ci8.compile
        except ImportError as error:
            print(error)
        with contextlib.redirect_stderr(sys.stdout):
            assert main(["inspect", "model.onnx"]) == 1
    """
    lines = run_python(code, tmp_path).splitlines()
    assert len(lines) == 2 and all(re.search(cause, line) for line in lines)
