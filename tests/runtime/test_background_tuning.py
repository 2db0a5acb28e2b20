"""Tuning behind a model's calls, on a GPU."""

import time

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.cache_files import entries
from support.models import residual_net
from support.net import Net
from support.processes import run_python
from support.running import stages_of
from support.streams import Torch, Tvm

pytestmark = pytest.mark.gpu


def in_background(net, y, cache):
    with ci8.options(tuning="background", cache_dir=cache):
        return ci8.compile(net.module(y))


def until_swapped(model):
    """Yields until kernels that were timed have arrived, and a few times more."""
    deadline, after = time.monotonic() + 200, 0
    while after < 3:
        assert time.monotonic() < deadline
        yield
        after += any(stage["microseconds"] for stage in stages_of(model))


def float_net():
    """cuDNN competes for its first layer, and the order of its sums shows in the result."""
    net = Net()
    x = net.input(net.floats((2, 32, 12, 12)))
    return net, net.conv(x, net.constant(net.floats((32, 32, 3, 3))))


def test_same_bits_before_during_and_after(tmp_path):
    net, y = float_net()
    model = in_background(net, y, tmp_path)
    first = model(*net.arrays)
    for _ in until_swapped(model):
        np.testing.assert_array_equal(model(*net.arrays), first)
    model.wait_for_tuning()
    assert model._query("profile")[0]["tuned"]
    for result in (first, model(*net.arrays)):
        assert np.abs(result - y.value).max() <= 1e-5 * np.abs(y.value).max()


@pytest.mark.parametrize("make_net", [residual_net, float_net])
def test_captures_and_device_wide_waits_go_on_beside_it(tmp_path, make_net):
    (net, y), library = make_net(), Torch()
    model, torch, x = in_background(net, y, tmp_path), library.torch, library.put(net.arrays[0])
    first = model(x)
    oldest = None
    for _ in until_swapped(model):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = model(x)
            time.sleep(0.01)
        oldest = oldest or (graph, result)
        for one, its_result in ((graph, result), oldest):
            its_result.zero_()
            one.replay()
            torch.cuda.synchronize()
            assert torch.equal(its_result, first)
        for _ in range(200):
            torch.cuda.synchronize()


def test_same_bits_from_streams_that_overlap_before_and_after_tuning_for_them(tmp_path):
    net, library = Net(), Tvm()
    y = net.round_trip(net.input(net.floats((1, 256, 14, 14))), 2**-5)
    for size in (3, 1) * 6:
        y = net.round_trip(net.exact_conv(y, 256, size), 2**-5)
    model, x = in_background(net, y, tmp_path), library.put(net.arrays[0])
    streams = [library.driver.new_stream() for _ in range(4)]
    for _ in range(3):
        results = []
        for stream in streams:
            library.driver.delay(stream, 0.05)
        for stream in streams * 20:
            with library.on(stream):
                results.append(model(x))
        library.driver.wait()
        for result in results:
            np.testing.assert_array_equal(library.get(result), y.value)
        model.wait_for_tuning()


@pytest.mark.parametrize("batches", [(1, 700, 3), (700, 1, 40)])
def test_kernels_of_one_batch_size_serve_another(tmp_path, batches):
    net, y = residual_net(batch=8, any_batch=True)
    model = in_background(net, y, tmp_path)
    for batch in batches:
        picks = np.arange(batch) % 8
        np.testing.assert_array_equal(model(net.arrays[0][picks]), y.value[picks])


def test_process_exits_while_tuning_and_never_loaded_cudnn(tmp_path):
    code = """
        import sys, time
        sys.modules["torch"] = None  # tvm-ffi would import it, and it loads cuDNN
        import numpy, tvm, tvm_cudnn_int8 as ci8
        from support.models import residual_net
        net, y = residual_net()
        model = ci8.compile(net.module(y))
        assert numpy.array_equal(model(*net.arrays), y.value)
        time.sleep(0.3)
        if tvm.cuda(0).compute_version == "9.0":
            assert "libcudnn.so" not in open("/proc/self/maps").read()
        tvm.register_global_func("keeps_the_model", model._program["cudnn_int8.profile"])
    """
    cache = tmp_path / "cache"
    run_python(code, tmp_path, TVM_CUDNN_INT8_TUNING="", TVM_CUDNN_INT8_CACHE_DIR=str(cache))
    assert entries(cache)
