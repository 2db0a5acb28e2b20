"""Results in the caller's own tensors, and the direct calls of a model that is one region."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.streams import Cupy, Jax, Numpy, Torch, Tvm, split_net


def two_by_two():
    """Two inputs and two outputs, which the region takes in another order."""
    net = Net(any_batch=True)
    a, b = (net.round_trip(net.input(net.floats((2, 16, 8, 8))), 2**-5) for _ in range(2))
    first = net.exact_conv(b, 16)
    return net, net.add(net.exact_conv(a, 16), first), first


def values_of(outputs):
    return [np.ascontiguousarray(output.value, np.float32) for output in outputs]


def compiled(net, *outputs, device="cuda"):
    with ci8.options(tactics=["mma"]):
        return ci8.compile(net.module(*outputs), device=device)


@pytest.fixture(scope="module")
def on_cpu():
    net, *outputs = two_by_two()
    return compiled(net, *outputs, device="cpu"), net.arrays, values_of(outputs)


@pytest.fixture(scope="module", params=["whole", "split"])
def on_gpu(request):
    net, *outputs = two_by_two() if request.param == "whole" else split_net(2)
    return compiled(net, *outputs), net.arrays, values_of(outputs)


@pytest.mark.parametrize("kind", [np.array, tvm.runtime.tensor])
def test_on_the_cpu(on_cpu, kind):
    model, inputs, expected = on_cpu
    out = [kind(np.zeros_like(y)) for y in expected]
    assert model(*inputs, out=out) is out
    np.testing.assert_equal([np.from_dlpack(one) for one in out], expected)


def test_one_image_with_no_batch_axis(on_cpu):
    model, inputs, expected = on_cpu
    out = model(*(x[1] for x in inputs), out=[np.zeros_like(y[1]) for y in expected])
    np.testing.assert_equal(out, [y[1] for y in expected])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: [y], "has 2 outputs, and `out` has 1"),
        (lambda y: [y, y[:1]], r"output 1 is float32\[2, 16, 8, 8\], and its `out` is float32\[1,"),
        (lambda y: [y, y.astype(np.float64)], "its `out` is float64"),
        (lambda y: [y, y.transpose(0, 1, 3, 2)], "contiguous and writable"),
        (lambda y: [y, np.frombuffer(y.tobytes(), y.dtype).reshape(y.shape)], "and writable"),
        (lambda y: [y, y.tolist()], "tensors that can be written"),
    ],
)
def test_wrong_out_is_refused_before_any_is_written(on_cpu, spoil, message):
    model, inputs, expected = on_cpu
    good = np.zeros_like(expected[0])
    with pytest.raises((ValueError, TypeError), match=message):
        model(*inputs, out=spoil(good))
    assert not good.any()


def test_input_that_is_named_out_stays_an_input():
    x = tvm.relax.Var("out", Net().input(np.zeros((2, 4), np.float32)).expr.ty)
    builder = tvm.relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(tvm.relax.op.nn.relu(x))
        builder.emit_func_output(y)
    model, values = ci8.compile(builder.get(), device="cpu"), np.float32([[-1, 2, -3, 4]] * 2)
    np.testing.assert_array_equal(model(out=values), values.clip(0))
    np.testing.assert_array_equal(model(values, out=np.empty_like(values)), values.clip(0))


@pytest.mark.gpu
@pytest.mark.parametrize("library", [Torch, Cupy, Tvm, Numpy])
def test_first_and_later_calls_with_and_without_out(on_gpu, library):
    (model, inputs, expected), library = on_gpu, library()
    for shift, gives_out in enumerate([True, True, False, False, True]):
        tensors = [library.put(np.roll(x, shift, 0)) for x in inputs]
        out = [library.put(np.zeros_like(y)) for y in expected] if gives_out else None
        results = model(*tensors, out=out)
        assert results is out or not gives_out
        results = results if isinstance(results, tuple | list) else [results]
        assert {type(result) for result in results} == {type(tensors[0])}
        np.testing.assert_equal(
            [library.get(result) for result in results], [np.roll(y, shift, 0) for y in expected]
        )
    direct = model._caller.shortcuts.find(tensors) is not None
    assert direct == (model.report.regions == 1 and not isinstance(library, Numpy))


@pytest.mark.gpu
def test_numpy_on_one_side_and_the_gpu_on_the_other(on_gpu):
    (model, inputs, expected), library = on_gpu, Torch()
    out = model(*inputs, out=[library.put(np.zeros_like(y)) for y in expected])
    np.testing.assert_equal([library.get(one) for one in out], expected)
    out = model(*map(library.put, inputs), out=[np.zeros_like(y) for y in expected])
    np.testing.assert_equal(out, expected)


@pytest.mark.gpu
def test_what_a_direct_call_cannot_take_goes_the_long_way():
    (net, *outputs), library = two_by_two(), Torch()
    model, torch, expected = compiled(net, *outputs), library.torch, values_of(outputs)
    a, b = map(library.put, net.arrays)
    for first in (a, a, a.contiguous(memory_format=torch.channels_last)):
        np.testing.assert_equal([library.get(y) for y in model(first, b)], expected)
    with pytest.raises(ValueError, match="must be float32"):
        model(a.half(), b)
    with pytest.raises(ValueError, match="move it there"):
        model(a.cpu(), b)
    with pytest.raises(ValueError, match="must be on cuda"):
        model(a, b, out=[a.cpu(), b.cpu()])
    with pytest.raises(ValueError, match="must be contiguous"):
        model(a, b, out=[a.transpose(2, 3).clone(), torch.empty_like(b)])
    model(a, b, out=(b, a))  # over its own inputs
    np.testing.assert_equal([library.get(b), library.get(a)], expected)


@pytest.mark.gpu
def test_one_tensor_for_both_inputs_teaches_no_wrong_order():
    (net, *outputs), library = two_by_two(), Tvm()
    model, (a, b) = compiled(net, *outputs), map(library.put, net.arrays)
    model(a, a)
    np.testing.assert_equal([y.numpy() for y in model(a, b)], values_of(outputs))


@pytest.mark.gpu
def test_jaxs_arrays_cannot_be_written(on_gpu):
    (model, inputs, expected), library = on_gpu, Jax()
    with pytest.raises(TypeError, match="tensors that can be written"):
        model(*inputs, out=[library.put(y) for y in expected])


@pytest.mark.gpu
def test_large_host_arrays_from_many_threads():
    """Each is many chunks of pinned memory and a ragged one, and together they exceed its stock."""
    net = Net(any_batch=True)
    y = net.exact_conv(net.round_trip(net.input(net.floats((7, 16, 31, 31))), 2**-5), 16)
    model = compiled(net, y)

    def is_right(seed):
        picks = np.random.default_rng(seed).integers(0, 7, 700)
        return np.array_equal(model(net.arrays[0][picks]), y.value[picks])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(is_right, range(18)))
