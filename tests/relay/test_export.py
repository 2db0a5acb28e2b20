"""Exported libraries, and the module that holds a program."""

import gc

import building
import convolving
import numpy as np
import pytest
import tvm
from building import build, module_of, random, var_for
from tvm import relay

import tvm_cudnn_int8 as ci8
from support.processes import run_python
from tvm_cudnn_int8._runtime.native import query
from tvm_cudnn_int8._runtime.tvm19 import programs_in

X, W = random((2, 5, 6, 6), "int8"), random((7, 5, 3, 3), "int8")
MODULE = module_of(relay.nn.conv2d(var_for("x", X), relay.const(W), out_dtype="int32"))


def test_both_routes_run_in_a_fresh_process_without_our_package(device, tmp_path):
    for fusion in (True, False):
        build(MODULE, device, fusion).export_library(tmp_path / f"{fusion}.so")
    np.savez(tmp_path / "data.npz", x=X, y=convolving.conv2d(X, W))
    run_python(
        f"""
        import sys, numpy as np, tvm
        from tvm.contrib.graph_executor import GraphModule

        data, device = np.load("data.npz"), tvm.device("{building.tensors_on(device)}"[:-3])
        for name in ("True.so", "False.so", "True.so"):
            module = GraphModule(tvm.runtime.load_module(name)["default"](device))
            module.run(x=data["x"])
            np.testing.assert_array_equal(module.get_output(0).numpy(), data["y"])
            del module  # which would unload the library that registered the loader
        assert not {{"tvm_cudnn_int8", "tvm_ffi"}} & {{*sys.modules}}
        """,
        tmp_path,
    )


def test_a_loaded_library_keeps_its_report_and_takes_the_options_in_force(tmp_path):
    built = building.build_for(building.TARGET, MODULE)
    built.export_library(tmp_path / "model.so")
    with ci8.options(executor="reference"):
        loaded = tvm.runtime.load_module(tmp_path / "model.so")
    assert ci8.relay.report(loaded) == ci8.relay.report(built) == ci8.Report(1, 1, 1)
    assert {query(program, "executor") for program in programs_in(built.module)} == {"cuda"}
    np.testing.assert_array_equal(building.run(loaded, {"x": X}), convolving.conv2d(X, W))


@pytest.mark.parametrize("fusion", [True, False])
def test_the_virtual_machine_exports(fusion, tmp_path):
    with ci8.options(executor="reference", fusion=fusion):
        relay.vm.compile(MODULE, building.target_for("cpu")).mod.export_library(tmp_path / "vm.so")
    machine = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(tmp_path / "vm.so"), tvm.cpu())
    np.testing.assert_array_equal(machine.run(X).numpy(), convolving.conv2d(X, W))


def test_a_library_carries_the_kernels_that_were_added(device, tmp_path):
    built = build(MODULE, device)
    with pytest.raises(ValueError, match="as in 'sm_90'"):
        ci8.relay.add_kernels(built, "h100")
    ci8.relay.add_kernels(built, "sm_90")
    built.export_library(tmp_path / "model.so")
    with ci8.options(executor=building.executor_for(device)):
        loaded = tvm.runtime.load_module(tmp_path / "model.so")
    for lib, lacks_some in ((loaded, False), (build(MODULE, device).module, True)):
        assert any(query(one, "build_kernels", 90) for one in programs_in(lib)) == lacks_some
    np.testing.assert_array_equal(building.run(loaded, {"x": X}, device), convolving.conv2d(X, W))


@pytest.mark.gpu
def test_waiting_for_tuning_takes_timed_kernels(tmp_path):
    with ci8.options(tuning="background", cache_dir=tmp_path):
        built = build(MODULE, "cuda")
    building.run(built, {"x": X}, "cuda")
    ci8.relay.wait_for_tuning(built)
    assert all(stage["microseconds"] > 0 for stage in building.profile_of(built))
    np.testing.assert_array_equal(building.run(built, {"x": X}, "cuda"), convolving.conv2d(X, W))


def test_the_aot_executor_is_refused():
    with pytest.raises(ValueError, match="not the AOT executor"):
        relay.build(MODULE, building.TARGET, executor=relay.backend.Executor("aot"))


def region_function():
    lib = build(MODULE)
    return lib.get_lib().get_function(*building.kernels_of(lib), query_imports=True)


def test_a_function_keeps_its_module_alive():
    function, y = region_function(), tvm.nd.empty((2, 7, 4, 4), "int32")
    gc.collect()
    function(tvm.nd.array(X), y)
    np.testing.assert_array_equal(y.numpy(), convolving.conv2d(X, W))


def test_wrong_arguments_are_value_errors():
    function, x = region_function(), tvm.nd.array(X)
    with pytest.raises(ValueError, match="argument 1 is not a tensor"):
        function(x, 3)
    with pytest.raises(ValueError, match=r"must be int32\[2, 7, 4, 4\]"):
        function(x, x)


def test_a_damaged_library_is_refused(tmp_path):
    build(MODULE).export_library(tmp_path / "model.so")
    data = (tmp_path / "model.so").read_bytes()
    (tmp_path / "damaged.so").write_bytes(data.replace(b'"op":"conv"', b'"op":"cont"'))
    with pytest.raises(ValueError, match=r"damaged|checksum"):
        tvm.runtime.load_module(tmp_path / "damaged.so")
