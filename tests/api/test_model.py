"""Calling, saving and loading a model."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import tvm_cudnn_int8 as ci8
from support.models import residual_net
from support.processes import run_python
from tvm_cudnn_int8._runtime.native import PROGRAM_KIND


@pytest.fixture
def case(device):
    net, y = residual_net(batch=5, any_batch=True)
    return ci8.compile(net.module(y), device=device), net.arrays[0], y.value


def test_one_compilation_serves_any_batch(case):
    model, x, expected = case
    for batch in (5, 1, 0, 5):
        np.testing.assert_array_equal(model(x[:batch]), expected[:batch])


def test_ordinary_arrays_work(case):
    model, x, expected = case
    frozen = x.copy()
    frozen.flags.writeable = False
    misaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    sliced = np.repeat(x, 2, axis=3)[..., ::2]
    for same in (
        x.astype(np.float64),
        np.asfortranarray(x),
        frozen,
        misaligned,
        sliced,
        x.tolist(),
    ):
        np.testing.assert_array_equal(model(same), expected)
    assert model(x[3]).tolist() == expected[3].tolist()
    np.testing.assert_array_equal(model(x0=x[::-1]), expected[::-1])


def test_device_tensors_at_changing_addresses(case, device):
    model, x, expected = case
    orders = [np.roll(np.arange(5), shift) for shift in range(4)]
    inputs = [tvm.runtime.tensor(x[order], tvm.device(device)) for order in orders]
    outputs = [model(tensor) for tensor in inputs]
    for output, order in zip(outputs, orders, strict=True):
        assert output.device == tvm.device(device)
        np.testing.assert_array_equal(output.numpy(), expected[order])


def test_threads_share_a_model(case):
    model, x, expected = case

    def work(shift):
        rolled = np.roll(x, shift, 0), np.roll(expected, shift, 0)
        return all(np.array_equal(model(rolled[0]), rolled[1]) for _ in range(25))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_wrong_calls_say_what_was_expected():
    net, y = residual_net()
    model, x = ci8.compile(net.module(y), device="cpu"), net.arrays[0]
    with pytest.raises(ValueError, match=r"'x0' must be float32\[2, 16, 12, 12\], and is int8"):
        model(x.astype(np.int8))
    with pytest.raises(ValueError, match=r"and is float32\[1, 16, 12, 12\]"):
        model(tvm.runtime.tensor(x[:1]))
    with pytest.raises(ValueError, match=r"inputs are \['x0'\], and it got 2 by position"):
        model(x, x)
    with pytest.raises(ValueError, match="'image'"):
        model(image=x)


def test_inputs_must_agree_on_the_batch():
    net, y = residual_net(any_batch=True)
    model = ci8.compile(net.module(net.add(y, net.input(net.arrays[0]))), device="cpu")
    with pytest.raises(ValueError, match="batch is 2 in input 'x0', and 1 in 'x1'"):
        model(net.arrays[0], net.arrays[1][:1])


@pytest.mark.gpu
def test_tensor_on_the_wrong_device_is_refused():
    net, y = residual_net()
    with pytest.raises(ValueError, match="is on cpu:0, and the model is on cuda:0"):
        ci8.compile(net.module(y))(tvm.runtime.tensor(net.arrays[0]))


def test_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    net, y = residual_net()
    model = ci8.compile(net.module(y))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.so").write_text("old")
    linker = tmp_path / "linker"
    linker.write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done; echo half >"$2"; exit 1\n')
    linker.chmod(0o755)
    monkeypatch.setenv("CXX", str(linker))
    with pytest.raises(RuntimeError, match="Compilation error"):
        model.save(tmp_path / "out" / "model.so")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["old"]


def test_library_of_another_release_shares_the_process(case, device, tmp_path):
    """Renamed to another module kind, a library is served by the copy of the runtime inside it."""
    model, x, expected = case
    model.save(tmp_path / "ours.so")
    other = (tmp_path / "ours.so").read_bytes().replace(b"cudnn_int8_v", b"cudnn_int8_w")
    (tmp_path / "other.so").write_bytes(other)
    np.save(tmp_path / "x.npy", x)
    code = f"""
        import numpy, tvm
        from tvm_cudnn_int8._runtime.ffi import modules_in
        device = tvm.device("{device}")
        libraries = [tvm.runtime.load_module(name) for name in ("./other.so", "./ours.so")]
        print(*(m.kind for one in libraries for m in modules_in(one) if "cudnn" in m.kind))
        models = [tvm.relax.VirtualMachine(one, device)["main"] for one in libraries]
        x = tvm.runtime.tensor(numpy.load("x.npy"), device)
        numpy.save("y", [model(x).numpy() for model in models * 2])
    """
    assert run_python(code, tmp_path).split() == [PROGRAM_KIND.replace("_v", "_w"), PROGRAM_KIND]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), [expected] * 4)


def test_exported_library_carries_the_runtime(case, device, tmp_path):
    """Two copies load and unload in a process that has neither our package nor TVM's compiler."""
    model, x, expected = case
    model.save(tmp_path / "one.so")
    shutil.copy(tmp_path / "one.so", tmp_path / "two.so")
    np.save(tmp_path / "x.npy", x)
    code = f"""
        import ctypes, gc, sys, numpy, tvm
        from tvm.runtime.vm import VirtualMachine
        if "{device}" == "cuda":
            from cuda.pathfinder import load_nvidia_dynamic_lib
            load_nvidia_dynamic_lib("cudart")
            ctypes.CDLL(tvm.__path__[0] + "/lib/libtvm_runtime_cuda.so")
        device = tvm.device("{device}")
        for name in ("one", "two", "one"):
            vm = VirtualMachine(tvm.runtime.load_module(name + ".so"), device)
            numpy.save(name, vm["main"](tvm.runtime.tensor(numpy.load("x.npy"), device)).numpy())
            del vm
            gc.collect()
        assert "tvm_cudnn_int8" not in sys.modules
    """
    run_python(code, tmp_path, TVM_DEVICE_BACKEND_AUTOLOAD="0", TVM_USE_RUNTIME_LIB="1")
    for name in ("one", "two"):
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), expected)


def test_load_needs_only_tvms_runtime(case, tmp_path):
    model, x, expected = case
    model.save(tmp_path / "model.so")
    np.save(tmp_path / "x.npy", x)
    code = """
        import numpy, tvm_cudnn_int8 as ci8
        numpy.save("y", ci8.load("model.so")(numpy.load("x.npy")))
    """
    run_python(code, tmp_path, TVM_USE_RUNTIME_LIB="1")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


def test_loading_a_path_again_gives_its_new_contents(tmp_path):
    path = tmp_path / "a modèle.so"
    loaded = []
    for seed in (0, 1):
        net, y = residual_net(seed)
        ci8.compile(net.module(y), device="cpu").save(path)
        loaded.append((ci8.load(path), net, y))
    loaded[0][0].save(tmp_path / "copy.so")
    for model, net, y in [*loaded, (ci8.load(tmp_path / "copy.so"), *loaded[0][1:])]:
        np.testing.assert_array_equal(model(*net.arrays), y.value)


def test_cuda_library_never_runs_on_the_cpu_unasked(tmp_path):
    net, y = residual_net()
    ci8.compile(net.module(y)).save(tmp_path / "model.so")
    np.save(tmp_path / "x.npy", net.arrays[0])
    code = """
        import numpy, tvm, tvm_cudnn_int8 as ci8
        x = numpy.load("x.npy")
        vm = tvm.relax.VirtualMachine(tvm.runtime.load_module("model.so"), tvm.cpu())
        for call in (lambda: ci8.load("model.so")(x), lambda: vm["main"](tvm.runtime.tensor(x))):
            try:
                call()
            except RuntimeError as error:
                print(error)
    """
    assert run_python(code, tmp_path, CUDA_VISIBLE_DEVICES="").count('device="cpu"') == 2


def test_environment_variables_are_defaults_for_options(monkeypatch):
    net, y = residual_net()
    monkeypatch.setenv("TVM_CUDNN_INT8_EXECUTOR", "reference")
    monkeypatch.setenv("TVM_CUDNN_INT8_TACTICS", "cudnn, magic")
    with pytest.raises(ValueError, match="no tactic 'magic'; the tactics are cudnn"):
        ci8.compile(net.module(y))
    with ci8.options(tactics=["mma"]):
        model = ci8.compile(net.module(y))
    assert model._query("executor") == "reference"
    np.testing.assert_array_equal(model(*net.arrays), y.value)
