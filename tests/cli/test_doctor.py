import json
import os
import subprocess
from pathlib import Path

import pytest
import tvm

from support.commands import command_runner
from support.processes import run_python
from tvm_cudnn_int8._tools.doctor import Finding

# A driver for CUDA 11.8, with one card.
OLD_DRIVER = """
#include <cstring>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = 11080; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGetName(char* name, int, int) { std::strcpy(name, NAME); return 0; }
int cuDeviceGetAttribute(int* value, int which, int) { *value = which == 75 ? MAJOR : 1; return 0; }
}
"""


def by_name(printed):
    return {finding["name"]: finding for finding in json.loads(printed)["findings"]}


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_CUDNN_INT8_CACHE_DIR", str(tmp_path))
    return command_runner(capsys)


def test_says_what_was_found_and_where(doctor, tmp_path):
    found = by_name(doctor("doctor --json"))
    assert tvm.__version__ in found["TVM"]["found"] and found["TVM"]["path"] == tvm.__path__[0]
    loaded = Path("/proc/self/maps").read_text()
    for name in ("NVRTC", "cuDNN"):
        assert os.path.realpath(found[name]["path"]) in loaded and not found[name]["problem"]
    assert found["Cache"]["path"] == str(tmp_path)
    assert all(bool(one["problem"]) == bool(one["fix"]) for one in found.values())
    assert ("No problems" in doctor("doctor")) == tvm.cuda(0).exist


def test_only_strict_fails_on_a_problem(doctor, tmp_path, monkeypatch):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1").chmod(0o777)
    doctor("doctor")
    doctor("doctor --strict", status=1)
    doctor("doctor --strict --json", status=1)
    monkeypatch.setattr("tvm_cudnn_int8.cli.doctor.examine", lambda: [Finding("TVM", "0.27")])
    doctor("doctor --strict")


@pytest.mark.gpu
def test_names_the_gpu(doctor):
    gpu = tvm.cuda(0)
    expected = f"{gpu.device_name}, compute capability {gpu.compute_version}"
    assert by_name(doctor("doctor --json"))["GPU 0"]["found"] == expected


def test_a_cache_that_others_can_write(doctor, tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "v1").chmod(0o777)
    printed = doctor("doctor")
    assert "other users can write" in printed and "chmod go-w" in printed


@pytest.mark.parametrize(("name", "major"), [("GeForce GTX 1080 Ti", 6), ("Some Newer Card", 8)])
def test_an_old_driver_and_a_card_that_cuda_13_dropped(tmp_path, name, major):
    build = ["c++", "-xc++", "-", "-shared", "-fPIC", f'-DNAME="{name}"', f"-DMAJOR={major}"]
    subprocess.run([*build, "-o", tmp_path / "libcuda.so.1"], input=OLD_DRIVER.encode(), check=True)
    code = "from tvm_cudnn_int8.cli import main; main(['doctor', '--json'])"
    found = by_name(run_python(code, tmp_path, LD_LIBRARY_PATH=str(tmp_path)))
    assert "CUDA 11.8" in found["Driver"]["problem"] and "580" in found["Driver"]["fix"]
    assert found["GPU 0"]["found"] == f"{name}, compute capability {major}.1"
    assert ("CUDA 13 dropped" in (found["GPU 0"]["problem"] or "")) == (major == 6)
