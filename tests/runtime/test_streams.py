"""Threads, streams and other users of the GPU, through the calls that users make."""

import ctypes
import importlib.util
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.processes import run_python
from support.streams import Cupy, Jax, Numpy, Torch, Tvm, split_net
from tvm_cudnn_int8._runtime.ffi import modules_in

pytestmark = pytest.mark.gpu

STREAMS, CALLS = 8, 30
every_library = pytest.mark.parametrize("library", [Torch, Cupy, Jax, Tvm, Numpy])
one_or_many_threads = pytest.mark.parametrize("threads", [1, STREAMS])


@pytest.fixture(scope="module")
def case():
    """A model with an op that is left to TVM, and inputs whose results all differ."""
    net, y = split_net()
    with ci8.options(tactics=["mma"]):
        model = ci8.compile(net.module(y))
    assert model.report.regions == 2
    (host_code,) = (one for one in modules_in(model._module) if one.kind == "llvm")
    assert "TVMBackendAllocWorkspace" in host_code.inspect_source("ll")
    model(*net.arrays)
    return model, *([np.roll(a, shift, 0) for shift in range(8)] for a in (*net.arrays, y.value))


def count_wrong(library, threads, function_for, inputs, expected):
    """Every stream starts held back, so that all their calls are in flight together."""
    tensors = [library.put(x) for x in inputs]
    streams = [library.driver.new_stream() for _ in range(STREAMS)]
    library.driver.wait()

    def work(thread):
        function, results = function_for(thread), []
        for stream in streams[thread::threads]:
            library.driver.delay(stream, 0.05)
        for call, index in itertools.product(range(CALLS), range(thread, STREAMS, threads)):
            choice = (call + index) % len(tensors)
            with library.on(streams[index]):
                results.append((function(tensors[choice]), expected[choice]))
        return results

    with ThreadPoolExecutor(threads) as pool:
        results = list(itertools.chain(*pool.map(work, range(threads))))
    library.driver.wait()
    assert len(results) == STREAMS * CALLS
    return sum(not np.array_equal(library.get(result), wanted) for result, wanted in results)


@every_library
@one_or_many_threads
def test_any_mix_of_threads_and_streams(case, library, threads):
    model, inputs, expected = case
    assert count_wrong(library(), threads, lambda _: model, inputs, expected) == 0


@one_or_many_threads
@pytest.mark.parametrize("exported", [False, True])
def test_tvms_own_vm_with_one_for_each_thread(case, threads, exported, tmp_path):
    net, y = split_net()
    with ci8.options(tactics=["mma"]):
        target = tvm.target.Target({"kind": "cuda", "libs": ["cudnn"]})
        executable = tvm.compile(net.module(y), target)
        if exported:
            executable.export_library(str(tmp_path / "model.so"))
            executable = tvm.runtime.load_module(str(tmp_path / "model.so"))
    machines = [tvm.relax.VirtualMachine(executable, tvm.cuda(0)) for _ in range(threads)]
    assert count_wrong(Tvm(), threads, lambda thread: machines[thread]["main"], *case[1:]) == 0


@pytest.mark.parametrize("library", [Torch, Cupy])
def test_result_that_is_dropped_while_its_reader_is_queued(case, library):
    model, inputs, expected = case
    library = library()
    first, second = map(library.put, inputs[:2])
    slow, fast = library.driver.new_stream(), library.driver.new_stream()
    for _ in range(2):  # the first round loads kernels and allocates, both of which can wait
        with library.on(slow):
            result = model(first)
            library.driver.wait()
            library.driver.delay(slow, 0.3)
            doubled = 2 * result
        del result
        with library.on(fast):
            others = [model(second) for _ in range(4)]
        library.driver.wait()
        np.testing.assert_array_equal(library.get(doubled), 2 * expected[0])
        np.testing.assert_array_equal(library.get(others.pop()), expected[1])
        del others


def test_record_stream_keeps_a_result_for_another_stream(case):
    model, inputs, expected = case
    library = Torch()
    first, second = map(library.put, inputs[:2])
    reader = library.torch.cuda.Stream()
    for _ in range(2):
        result = model(first)
        library.driver.wait()
        with library.torch.cuda.stream(reader):
            library.driver.delay(reader.cuda_stream, 0.3)
            doubled = 2 * result
        result.record_stream(reader)
        del result
        others = [model(second) for _ in range(4)]
        library.driver.wait()
        np.testing.assert_array_equal(library.get(doubled), 2 * expected[0])
        del others


def test_result_that_jax_drops_while_it_still_has_to_read_it(case):
    model, inputs, expected = case
    library = Jax()
    jax, (first, second) = library.jax, map(library.put, inputs[:2])

    @jax.jit
    def copy_slowly(tensor):
        square = jax.numpy.ones((4096, 4096)) + tensor[0, 0, 0, 0]
        for _ in range(20):
            square = jax.numpy.tanh(square @ square)
        return jax.numpy.where(square[0, 0] < 2, tensor, 0)

    for _ in range(3):
        copy = copy_slowly(model(first))
        for _ in range(4):
            model(second)
        np.testing.assert_array_equal(copy, expected[0])


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.permutations([Torch, Cupy, Tvm, Numpy], 2))
)
def test_inputs_of_two_libraries_on_two_streams(first, second):
    net = Net()
    a, b = (net.input(net.floats((2, 16, 8, 8))) for _ in range(2))
    y = net.exact_conv(net.round_trip(net.add(a, b), 2**-5), 16)
    with ci8.options(tactics=["mma"]):
        model = ci8.compile(net.module(y))
    assert model.report.declined == ()
    first, second = first(), second()
    driver = first.driver
    streams = driver.new_stream(), driver.new_stream()
    if isinstance(second, Numpy):
        late, source = net.arrays[1], None
    else:
        late, source = second.put(np.zeros_like(net.arrays[1])), second.put(net.arrays[1])
    early = first.put(net.arrays[0])
    model(*net.arrays)
    driver.wait()
    if source is not None:
        driver.delay(streams[1], 0.2)
        driver.copy(second.address(late), second.address(source), net.arrays[1].nbytes, streams[1])
    with first.on(streams[0]), second.on(streams[1]):
        result = model(early, late)
    driver.wait()
    assert type(result) is type(early)
    np.testing.assert_array_equal(first.get(result), y.value)


def test_misaligned_tensor_for_one_of_tvms_kernels():
    library, net = Torch(), Net()
    x = net.input(net.floats((2, 16, 8, 8)))
    y = net.term(tvm.relax.op.flip(x.expr, 0), x.value[::-1])
    tensor = library.put(np.append(np.float32(0), net.arrays[0]))[1:].view(x.value.shape)
    np.testing.assert_array_equal(library.get(ci8.compile(net.module(y))(tensor)), y.value)


@every_library
def test_result_that_cannot_fit_is_a_memory_error_and_leaves_no_trace(library):
    library, net = library(), Net(any_batch=True)
    y = net.exact_conv(net.round_trip(net.input(net.floats((1, 1, 32, 32))), 2**-5), 16384)
    with ci8.options(tactics=["mma"]):
        model = ci8.compile(net.module(y))
    with pytest.raises(MemoryError, match="use a smaller batch"):
        model(library.put(np.zeros((8000, 1, 32, 32), np.float32)))  # 64 MiB an image
    assert ctypes.CDLL("libcudart.so.13").cudaPeekAtLastError() == 0
    np.testing.assert_array_equal(library.get(model(library.put(net.arrays[0]))), y.value)


@pytest.mark.parametrize("torch_first", [True, False])
def test_sharing_a_process_with_pytorch(torch_first, tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    code = f"""
        import sys, numpy

        def use_torch():
            import torch
            ones = torch.ones(1, 8, 4, 4, device="cuda")
            assert torch.conv2d(ones, ones).item() == 128
            return torch

        if {torch_first}:
            torch = use_torch()
        else:
            sys.modules["torch"] = None  # tvm-ffi imports PyTorch if it can
        import tvm_cudnn_int8 as ci8
        from support.models import residual_net
        net, y = residual_net()
        with ci8.options(tactics=["cudnn"]):
            model = ci8.compile(net.module(y))
        assert numpy.array_equal(model(*net.arrays), y.value)
        if not {torch_first}:
            del sys.modules["torch"]
            torch = use_torch()

        x = torch.from_numpy(net.arrays[0]).cuda()
        misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
        for same in (x, misaligned, x.contiguous(memory_format=torch.channels_last)):
            result = model(same)
            assert result.is_cuda and numpy.array_equal(result.cpu().numpy(), y.value)
        if {torch_first}:
            with torch.cuda.stream(torch.cuda.Stream()):
                late = torch.zeros_like(x)
                torch.cuda._sleep(100_000_000)
                assert numpy.array_equal(model(late.copy_(x)).cpu().numpy(), y.value)
    """
    run_python(code, tmp_path)
