"""A call of a model inside the caller's CUDA graph."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.models import residual_net
from support.streams import Cupy, Numpy, Torch, Tvm, split_net

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_garbage():
    """Earlier tests leave tensors of TVM's in cycles, and TVM aborts if it frees one meanwhile."""
    gc.collect()


def compiled(make_net, tactic):
    net, y = make_net()
    with ci8.options(tactics=[tactic]):
        return ci8.compile(net.module(y)), net.arrays[0], y.value


@pytest.fixture(params=[(residual_net, "cudnn"), (split_net, "mma")], ids=["whole", "split"])
def case(request):
    return compiled(*request.param)


def test_pytorchs_graphs(case):
    model, x, expected = case
    library = Torch()
    tensor, graph = library.put(x), library.torch.cuda.CUDAGraph()
    model(tensor)
    with library.torch.cuda.graph(graph):
        result = model(tensor)
    for order in (slice(None, None, -1), slice(None)):
        tensor.copy_(library.put(x[order].copy()))
        graph.replay()
        np.testing.assert_array_equal(library.get(result), expected[order])


@pytest.mark.parametrize("elsewhere", [False, True], ids=["this thread", "another thread"])
@pytest.mark.parametrize("loaded", [False, True], ids=["compiled", "loaded"])
def test_freeing_a_model_leaves_a_capture_whole(elsewhere, loaded, tmp_path):
    model, x, expected = compiled(residual_net, "mma")
    old, own_input, _ = compiled(split_net, "mma")
    if loaded:
        old.save(tmp_path / "old.so")
        with ci8.options(tactics=["mma"]):
            old = ci8.load(tmp_path / "old.so")
    old(own_input)
    library, alive, holder, old = Tvm(), weakref.ref(old), [old], None
    tensor, stream = library.put(x), library.driver.new_stream()
    model(tensor)
    library.driver.wait()

    def body():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(holder.clear).result() if elsewhere else holder.clear()
        assert alive() is None
        return model(tensor)

    with library.on(stream):
        graph, result = library.driver.capture(stream, body)
    library.driver.launch(graph, stream)
    library.driver.wait()
    np.testing.assert_array_equal(library.get(result), expected)


@pytest.mark.parametrize("on_gpu", [False, True], ids=["before its VM ran", "inside its VM"])
def test_collecting_a_model_that_a_traceback_kept_leaves_a_capture_whole(on_gpu):
    model, x, expected = compiled(residual_net, "mma")
    library = Tvm()
    tensor, stream = library.put(x), library.driver.new_stream()
    model(tensor)
    net, y = split_net(any_batch=True)
    new_batch = library.put(net.arrays[0][:3]) if on_gpu else net.arrays[0]

    def leave_garbage():
        with ci8.options(tactics=["mma"]):
            old = ci8.compile(net.module(y))
        old(*net.arrays)
        with library.on(stream), pytest.raises(ValueError, match="captur") as raised:
            library.driver.capture(stream, lambda: old(new_batch))
        raised.value.cycle = raised.value
        return weakref.ref(old._caller)

    def body():
        assert alive() is not None
        gc.collect()
        assert alive() is None
        return model(tensor)

    gc.disable()
    try:
        alive = leave_garbage()
        with library.on(stream):
            graph, result = library.driver.capture(stream, body)
    finally:
        gc.enable()
    library.driver.launch(graph, stream)
    library.driver.wait()
    np.testing.assert_array_equal(library.get(result), expected)


@pytest.mark.parametrize("library", [Cupy, Tvm])
def test_graphs_replay_beside_each_other_and_beside_calls(case, library):
    model, x, expected = case
    library = library()
    driver = library.driver
    tensors = [library.put(np.roll(x, shift, 0)) for shift in range(3)]
    streams = [driver.new_stream() for _ in tensors]
    model(tensors[0])
    driver.wait()
    with library.on(streams[0]):
        graphs = [driver.capture(streams[0], lambda t=t: model(t)) for t in tensors[:2]]
    for _ in range(20):
        for stream in streams:
            driver.delay(stream, 0.005)
        for _ in range(5):
            for (graph, _), stream in zip(graphs, streams[1:], strict=True):
                driver.launch(graph, stream)
            with library.on(streams[0]):
                called = model(tensors[2])
        driver.wait()
        for shift, result in enumerate([*(result for _, result in graphs), called]):
            np.testing.assert_array_equal(library.get(result), np.roll(expected, shift, 0))


@pytest.mark.parametrize(
    ("library", "advice"),
    [(Tvm, "call the model once before capturing"), (Numpy, "pass tensors that are on the GPU")],
)
def test_call_that_cannot_be_captured_is_refused_and_leaves_the_capture_whole(
    case, library, advice
):
    model, x, expected = case
    library = library()
    tensor, stream = library.put(x), library.driver.new_stream()
    with library.on(stream):
        with pytest.raises(ValueError, match=advice):
            library.driver.capture(stream, lambda: model(tensor))
        result = model(tensor)
    library.driver.wait()
    np.testing.assert_array_equal(library.get(result), expected)


def test_one_thread_captures_while_another_makes_its_first_call(case, tmp_path):
    model, x, expected = case
    with ci8.options(cache_dir=tmp_path):
        fresh, fresh_x, fresh_expected = compiled(split_net, "mma")
    library = Tvm()
    driver, tensor = library.driver, library.put(x)
    stream, other_stream = driver.new_stream(), driver.new_stream()
    model(tensor)
    driver.wait()

    def tune():
        with library.on(other_stream):
            return fresh(fresh_x)

    def call_after_tuning():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(tune).result(), model(tensor)

    with library.on(stream):
        graph, (fresh_result, result) = driver.capture(stream, call_after_tuning)
    driver.launch(graph, stream)
    driver.wait()
    np.testing.assert_array_equal(fresh_result, fresh_expected)
    np.testing.assert_array_equal(library.get(result), expected)
