"""Telling formats apart, with no framework at hand."""

import sys

import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.models import small_resnet
from tvm_cudnn_int8.cli import main


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("frozen.pb", "tf2onnx", "tensorflow"),
        ("saved_model.pb", "tensorflow", "tensorflow"),
        ("model.keras", "tensorflow", "tensorflow"),
        ("model.H5", "tensorflow", "tensorflow"),
        ("model.pt2", "torch", "torch"),
        ("model.pt2", "onnxscript", "torch"),
    ],
)
def test_a_missing_extra_gets_the_install_command(name, module, extra, tmp_path, capsys):
    (tmp_path / name).write_bytes(b"\nmodel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        assert main(["inspect", str(tmp_path / name)]) == 1
    assert f"pip install '.[{extra}]'" in capsys.readouterr().err


def test_onnx_may_be_named_pb(tmp_path):
    onnx.save(small_resnet(), tmp_path / "model.pb")
    assert ci8.compile(tmp_path / "model.pb", device="cpu").report.convs_offloaded == 2


def test_a_folder_that_is_no_model(tmp_path):
    with pytest.raises(ValueError, match=r"no saved_model\.pb"):
        ci8.compile(tmp_path)
