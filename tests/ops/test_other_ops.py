"""Pools, reshapes and skips. Each sits beside a convolution, since it is offloaded only there."""

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.models import residual_net
from support.net import Net
from support.running import check, check_exact, layers_of, reference_and_gpu, run


@reference_and_gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("kind", "size", "stride", "settings"),
    [
        ("max", (3, 3), (2, 2), {"padding": (1, 1, 1, 1)}),
        ("max", (2, 3), (2, 3), {"ceil": True}),
        ("max", (5, 5), (1, 1), {"padding": (2, 2, 2, 2)}),
        ("average", (3, 3), (2, 2), {"padding": (1, 0, 1, 2)}),
        ("average", (3, 3), (2, 2), {"padding": (1, 1, 1, 1), "count_padding": True, "ceil": True}),
        ("average", (11, 14), (1, 1), {}),
    ],
)
def test_pools(backend, layout, kind, size, stride, settings):
    net = Net(layout=layout)
    y = net.pool(kind, net.features(zero_point=9), size, stride, **settings)
    check(backend, net, net.quantize(y, net.fitting_scale(y), -4))


@reference_and_gpu
@pytest.mark.parametrize("kind", ["max", "average"])
@pytest.mark.parametrize("zero_point", [-128, 0, 77])
@pytest.mark.parametrize("size", [3, 5, 13])
def test_pools_of_bytes_round_once(backend, kind, zero_point, size):
    net = Net()
    x = net.features(zero_point=zero_point, height=15, width=16)
    y = net.pool(kind, x, (size, size), (1, 1), (size // 2,) * 4)
    _, (actual,) = run(backend, net, y)
    np.testing.assert_array_equal(actual, y.value.astype(np.float32))


@reference_and_gpu
@pytest.mark.parametrize("kind", ["max", "average"])
def test_pools_of_floats(backend, kind):
    net = Net()
    y = net.conv_layer(net.quantized_input(2, 8, 9, 9), 10)
    check(backend, net, net.pool(kind, y, (3, 3), (2, 2), (1,) * 4), roundings=0)


@reference_and_gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("keepdims", [False, True])
def test_mean(backend, layout, keepdims):
    net = Net(layout=layout)
    check(backend, net, net.mean(net.features(), keepdims), roundings=0)


@reference_and_gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_flattened_image_into_dense(backend, layout):
    net = Net(layout=layout)
    flat = net.reshape(net.features(5, 3, 4), 60)
    check(backend, net, net.dense_layer(flat, 7), roundings=0)


@reference_and_gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_reshape_between_images(backend, layout):
    net = Net(layout=layout)
    y = net.reshape(net.features(6, 4, 10), 8, 5, 6)
    check(backend, net, net.conv_layer(y, 3), roundings=0)


@reference_and_gpu
def test_transposes_between_layouts_cost_no_layer(backend):
    net = Net()
    x = net.transpose(net.dequantize(net.input(net.bytes((2, 7, 9, 16))), 0.02), [0, 3, 1, 2])
    y = net.transpose(net.conv_layer(x, 12, (3, 3)), [0, 2, 3, 1])
    assert len(layers_of(check(backend, net, y, roundings=0))) == 2


@reference_and_gpu
def test_transpose_that_moves_the_channels(backend):
    net = Net()
    y = net.transpose(net.features(5, 6, 7), [0, 3, 1, 2])
    check(backend, net, net.conv_layer(y, 4), roundings=0)


@reference_and_gpu
@pytest.mark.parametrize("skip_first", [False, True])
@pytest.mark.parametrize("skip_kind", ["quantized", "float"])
def test_skip_joins_the_convolution(backend, skip_kind, skip_first):
    net = Net()
    x = net.quantized_input(2, 16, 8, 8)
    skip = net.features(32, 8, 8) if skip_kind == "quantized" else net.conv_layer(x, 32)
    y = net.conv_layer(x, 32, (3, 3), padding=(1,) * 4)
    y = net.relu(net.add(skip, y) if skip_first else net.add(y, skip))
    last = layers_of(check(backend, net, net.quantize(y, net.fitting_scale(y))))[-1]
    assert (last["op"], last["window"]) == ("conv", [3, 3]) and "add" in last["fused"]
    assert last["operand_dtypes"] == ["int8" if skip_kind == "quantized" else "float32"]


@reference_and_gpu
def test_several_outputs_and_a_shared_dequantize(backend):
    net = Net()
    shared = net.features()
    outputs = [shared, net.pool("max", shared, (2, 2), (2, 2)), net.add(shared, shared)]
    _, results = run(backend, net, *outputs)
    for result, output in zip(results, outputs, strict=True):
        np.testing.assert_array_equal(result, output.value)


@reference_and_gpu
def test_fusion_can_be_switched_off(backend):
    net, y = residual_net()
    fused, _ = check_exact(backend, net, y)
    with ci8.options(fusion=False):
        unfused, _ = check_exact(backend, net, y)
    assert len(layers_of(fused)) == 3 < len(layers_of(unfused))


@reference_and_gpu
def test_more_steps_than_one_epilogue_holds(backend):
    net = Net()
    y = net.features()
    for index in range(20):
        y = net.round_trip(
            net.add(y, net.constant(np.float32(0.375 / 2**5))), 2.0 ** -(4 + index % 2)
        )
    assert len(layers_of(check_exact(backend, net, y)[0])) > 2
