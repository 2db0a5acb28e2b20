"""PyTorch's, CuPy's and JAX's tensors. Each runs in a process of its own."""

import importlib.util
import textwrap

import pytest

from support.processes import run_python

PRELUDE = """
import numpy, tvm_cudnn_int8 as ci8, tvm_ffi
from support.models import residual_net
net, y = residual_net(any_batch=True)
with ci8.options(tactics=["mma"]):
    model = ci8.compile(net.module(y), device=DEVICE)
x, expected = net.arrays[0], y.value
model(x)

def check_no_copy(tensor, address_of):
    '''What the compiled function reads and writes is the caller's memory.'''
    (machine,), seen = model._caller._idle, []
    main = machine.main
    def watched(argument):
        result = main(argument)
        seen.extend(tvm_ffi.from_dlpack(one).data_ptr() for one in (argument, result))
        return result
    machine.main = watched
    result = model(tensor)
    machine.main = main
    assert type(result) is type(tensor)
    assert seen == [address_of(tensor), address_of(result)]
    return result
"""


@pytest.fixture
def run(tmp_path):
    def run(package, device, code):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
        source = f"DEVICE = {device!r}{PRELUDE}{textwrap.dedent(code)}"
        run_python(source, tmp_path, XLA_PYTHON_CLIENT_PREALLOCATE="false")

    return run


def test_pytorch(run, device):
    code = """
        import torch
        tensor = torch.from_numpy(x).to(DEVICE)
        assert numpy.array_equal(check_no_copy(tensor, torch.Tensor.data_ptr).cpu(), expected)
        assert numpy.array_equal(model(tensor.mT.contiguous().mT).cpu(), expected)
        assert numpy.array_equal(model(torch.nn.Parameter(tensor)).cpu(), expected)
        if DEVICE == "cuda":
            flipped = tensor.flip(0)  # a kernel's first launch waits for the whole device
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                late = torch.zeros_like(tensor)
                torch.cuda._sleep(5_000_000_000)
                result = model(late.copy_(flipped))
                assert not torch.cuda.current_stream().query(), "the call waited"
                assert numpy.array_equal(result.cpu(), expected[::-1])
    """
    run("torch", device, code)


@pytest.mark.gpu
def test_cupy(run):
    code = """
        import cupy
        tensor = cupy.asarray(x)
        assert numpy.array_equal(check_no_copy(tensor, lambda t: t.data.ptr).get(), expected)
        assert numpy.array_equal(model(cupy.asfortranarray(tensor)).get(), expected)
        assert numpy.array_equal(model(tensor[1]).get(), expected[1])
        spin = cupy.RawKernel(
            'extern "C" __global__ void spin() {'
            "  for (long long start = clock64(); clock64() - start < 5000000000;) {} }",
            "spin",
        )
        flipped = cupy.asarray(x[::-1].copy())
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            late = cupy.zeros_like(tensor)
            model(late)  # a stream's first call may free idle memory, which waits for the device
            spin((1,), (1,), ())
            late.data.copy_from_device_async(flipped.data, late.nbytes, stream)
            result = model(late)
            assert not stream.done, "the call waited"
            assert numpy.array_equal(result.get(), expected[::-1])
    """
    run("cupy", "cuda", code)


def test_jax(run, device):
    code = """
        import jax
        tensor = jax.device_put(x, jax.devices(DEVICE)[0])
        result = check_no_copy(tensor, lambda t: t.unsafe_buffer_pointer())
        assert result.devices() == tensor.devices() and numpy.array_equal(result, expected)
        assert numpy.array_equal(model(tensor[1]), expected[1])

        @jax.jit
        def flip_slowly(tensor):
            square = jax.numpy.ones((4096 if DEVICE == "cuda" else 64,) * 2) + tensor[0, 0, 0, 0]
            for _ in range(20):
                square = jax.numpy.tanh(square @ square)
            return jax.numpy.where(square[0, 0] < 2, tensor[::-1], 0)

        for _ in range(3):
            assert numpy.array_equal(model(flip_slowly(tensor)) + 0, expected[::-1])
    """
    run("jax", device, code)
