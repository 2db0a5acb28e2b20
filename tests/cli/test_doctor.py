import json
import os
from pathlib import Path

import pytest
import tvm

from support.commands import command_runner
from support.old_driver import old_driver, old_nvrtc
from support.processes import run_python
from tvm_cudnn_int8._tools.doctor import Finding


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


def examined(folder, version, *architectures):
    code = "from tvm_cudnn_int8.cli import main; main(['doctor', '--json'])"
    return by_name(run_python(code, folder, **old_driver(folder, version, *architectures)))


def test_a_driver_older_than_cuda_12(tmp_path):
    driver = examined(tmp_path, 11080, 75)["Driver"]
    assert "CUDA 11.8" in driver["problem"] and "525" in driver["fix"]


def test_a_driver_of_cuda_12_beside_the_wheels_of_13(tmp_path):
    found = examined(tmp_path, 12020, 86)
    assert (found["Driver"]["found"], found["Driver"]["problem"]) == ("CUDA 12.2", None)
    assert found["NVRTC"]["found"].startswith("12.") and not found["NVRTC"]["problem"]
    assert "is for CUDA 13" in found["cuDNN"]["note"] and not found["cuDNN"]["problem"]
    assert "[cu12]" in found["cuda-bindings"]["fix"]


def test_a_card_that_cuda_13_dropped_gets_the_nvrtc_of_12(tmp_path):
    found = examined(tmp_path, 13000, 61)
    assert found["GPU 0"]["found"] == "Some Card, compute capability 6.1"
    assert not found["GPU 0"]["problem"] and found["NVRTC"]["found"].startswith("12.")
    assert "dropped this card" in found["cuDNN"]["note"]


@pytest.mark.parametrize(
    ("minor", "cards", "needed"),
    [(3, [90], "sm_90 needs NVRTC 12.4"), (4, [75, 120], "sm_120 needs NVRTC 12.8")],
)
def test_an_nvrtc_too_old_for_any_card_is_to_be_upgraded(minor, cards, needed, tmp_path):
    old_nvrtc(tmp_path, minor)
    nvrtc = examined(tmp_path, 12080, *cards)["NVRTC"]
    assert needed in nvrtc["problem"] and f"libnvrtc.so.12 is 12.{minor}" in nvrtc["problem"]
    assert "--upgrade nvidia-cuda-nvrtc-cu12" in nvrtc["fix"]


@pytest.mark.parametrize(("minor", "card"), [(0, 89), (4, 90)])
def test_the_oldest_nvrtc_that_serves_a_card(minor, card, tmp_path):
    old_nvrtc(tmp_path, minor)
    nvrtc = examined(tmp_path, 12080, card)["NVRTC"]
    assert (nvrtc["found"], nvrtc["problem"]) == (f"12.{minor}", None)


def test_a_card_without_int8_instructions(tmp_path):
    assert "6.1 or later" in examined(tmp_path, 13000, 60)["GPU 0"]["problem"]


def test_both_wheels_of_cudnn(doctor, tmp_path, monkeypatch):
    (tmp_path / "nvidia_cudnn_cu12-9.10.dist-info").mkdir()
    (tmp_path / "nvidia_cudnn_cu12-9.10.dist-info/METADATA").write_text("Version: 9.10")
    monkeypatch.syspath_prepend(tmp_path)
    assert "overwritten" in by_name(doctor("doctor --json"))["cuDNN's wheels"]["problem"]
