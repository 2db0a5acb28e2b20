"""TVM 0.19 beside today's packages. test_tensorflow.py needs the cures for TensorFlow."""

import logging
import sys

import building
import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.autotvm import tophub

import tvm_cudnn_int8 as ci8
from support.processes import run_python


def test_importing_us_brings_nothing_of_relax_and_alters_no_other_package(tmp_path):
    run_python(
        """
        import ctypes, sys
        stock = ctypes.CDLL
        from tvm_cudnn_int8 import *
        import numpy

        assert relay.partition_for_cudnn_int8 and ctypes.CDLL is stock
        assert "math" not in vars(numpy) or numpy.__version__ < "2"
        ours = ("relax", "_api", "_runtime.ffi", "_hooks.pipeline", "importers")
        foreign = {f"tvm_cudnn_int8.{name}" for name in ours} | {"tvm_ffi", "tensorflow", "onnx"}
        assert not foreign & {*sys.modules}
        """,
        tmp_path,
    )


@pytest.mark.parametrize("name", ["compile", "relax"])
def test_what_needs_relax_says_so(name):
    with pytest.raises(AttributeError, match="needs apache-tvm"):
        getattr(ci8, name)


@pytest.mark.parametrize("has_tensorflow", [True, False])
def test_llvm_is_kept_private_only_beside_tensorflow(has_tensorflow, tmp_path):
    if has_tensorflow:
        (tmp_path / "tensorflow.py").touch()
    shown = run_python(
        f"""
        import ctypes, sys
        if not {has_tensorflow}:
            sys.modules["tensorflow"] = None
        import tvm_cudnn_int8
        print(hasattr(ctypes.CDLL(None), "LLVMContextCreate"))
        """,
        tmp_path,
    )
    assert shown.strip() == str(not has_tensorflow)


def test_an_onnx_model_imports_and_offloads():
    from onnx import parser

    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        net (int8[1, 2, 1, 1] x) => (float[1, 1, 1, 1] y) <float[1, 2, 1, 1] w = {2, 3}> {
            real = Cast <to = 1> (x)
            y = Conv <kernel_shape = [1, 1]> (real, w)
        }""")
    mod, params = relay.frontend.from_onnx(model)
    assert "onnx.mapping" not in sys.modules or sys.modules["onnx.mapping"].__spec__
    lib = building.build(mod, params=params)
    building.assert_one_region(lib)
    assert building.run(lib, {"x": np.array([5, -7], "int8").reshape(1, 2, 1, 1)}).item() == -11


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder in place of the server of tuning logs."""
    monkeypatch.delenv("TOPHUB_LOCATION")
    monkeypatch.setattr(tophub, "AUTOTVM_TOPHUB_DEFAULT_LOC", (tmp_path / "hub").as_uri())
    monkeypatch.setattr(tophub, "AUTOTVM_TOPHUB_ROOT_PATH", tmp_path / "kept")
    (tmp_path / "hub").mkdir()
    return tmp_path / "hub"


def test_tuning_logs_are_downloaded_for_stock_targets_only(hub):
    name = f"cuda_{tophub.PACKAGE_VERSION['cuda']}.log"
    (hub / name).touch()
    tophub.context([building.TARGET])
    assert not (hub.parent / "kept" / name).exists()
    tophub.context([tvm.target.Target("cuda -arch=sm_80")])
    assert (hub.parent / "kept" / name).exists()


def test_a_failed_download_is_quiet_and_not_repeated(hub, caplog):
    with caplog.at_level(logging.WARNING):
        tophub.context("llvm")
        (hub / f"llvm_{tophub.PACKAGE_VERSION['llvm']}.log").touch()
        tophub.context("llvm")
    assert not caplog.records
    assert not list((hub.parent / "kept").iterdir())
