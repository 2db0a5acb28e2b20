"""Kernels that travel in a library. The real NVRTC makes them, and the fake driver loads them."""

import re
import struct

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.fake_gpu import kernels, stages
from support.net import Net
from support.open_size_cases import CASES
from support.texts import by_onnxruntime, random_inputs

pytestmark = pytest.mark.xdist_group("fake_gpu")


def saved_program(path):
    data = path.read_bytes()
    found = re.search(rb"cudnn_int8_v\d+(.{8})CI8P", data, re.DOTALL)
    return data[found.end(1) :][: struct.unpack("<Q", found[1])[0]]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    net, folder = Net(any_batch=True), tmp_path_factory.mktemp("libraries")
    y = net.exact_conv(net.round_trip(net.input(net.floats((2, 16, 16, 16))), 2**-5), 16)
    for name, target in (("named", "cuda -arch=sm_90"), ("any", "cuda")):
        ci8.compile(net.module(y), target).save(folder / f"{name}.so")
    return folder, net.arrays[0], y.value


@pytest.mark.parametrize(("batch", "tactic"), [(1, "split_k"), (3, "split_k"), (100, "wgmma")])
def test_first_call_on_the_named_card_compiles_nothing(gpu, built, batch, tactic):
    model = gpu.load(tuning="off", program=saved_program(built[0] / "named.so"))
    assert gpu.run(model, 7, batch) == 7
    assert not kernels(gpu.take_log(), "nvrtcCompileProgram")
    assert tactic in {stage["tactic"] for stage in stages(gpu, model).values()}


@pytest.mark.parametrize(("library", "device"), [("named", 1), ("any", 0)])
def test_any_other_card_compiles_its_own(gpu, built, library, device):
    model = gpu.load(tuning="off", program=saved_program(built[0] / f"{library}.so"))
    assert gpu.run(model, 7, device=device) == 7
    assert "trial" in kernels(gpu.take_log(), "nvrtcCompileProgram")


def test_no_size_of_an_open_model_compiles_on_the_named_card(gpu, tmp_path):
    network, sizes = CASES["segmenter"]
    quantized = ci8.quantize(network, random_inputs(network, n=8, height=16, width=16))
    ci8.compile(quantized, "cuda -arch=sm_90").save(tmp_path / "open.so")
    model = gpu.load(tuning="off", program=saved_program(tmp_path / "open.so"))
    buffers = gpu.buffers(2)
    for one in [*sizes[:3], {"n": 1, "height": 100, "width": 300}]:
        feeds = random_inputs(network, **one)
        shapes = feeds["x"].shape, by_onnxruntime(network, feeds)[0].shape
        gpu.enqueue_at_sizes(model, shapes[0][2:], *zip(buffers, shapes, strict=True))
    assert not kernels(gpu.take_log(), "nvrtcCompileProgram")


def test_damaged_kernels_are_refused(gpu, built):
    program = bytearray(saved_program(built[0] / "named.so"))
    program[-100] ^= 1
    with pytest.raises(ValueError, match="kernels are damaged"):
        gpu.load(program=bytes(program))


def test_library_runs_and_is_saved_again_whole(built, tmp_path, device):
    folder, x, y = built
    with ci8.options(tuning="off", cache_dir=tmp_path):
        model = ci8.load(folder / "named.so", device=device)
    np.testing.assert_array_equal(model(x), y)
    model.save(tmp_path / "again.so")
    assert saved_program(tmp_path / "again.so") == saved_program(folder / "named.so")
