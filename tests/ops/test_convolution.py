"""Shapes, layouts and quantization forms of one convolution."""

import numpy as np
import pytest
from onnx.helper import make_node

from support.models import onnx_model
from support.net import Net
from support.running import (
    OTHER_CARDS,
    backends,
    check,
    check_exact,
    compile_for,
    every_conv_tactic,
    layers_of,
    ops_of,
    reference_and_mma,
    stages_of,
)


def quantized(net, y, **settings):
    return net.quantize(y, net.fitting_scale(y), **settings)


@every_conv_tactic
@pytest.mark.parametrize(
    ("channels", "filters", "size", "attributes"),
    [
        (1, 1000, (1, 1), {}),
        (3, 1, (2, 2), {}),
        (5, 10, (3, 3), {"padding": (1, 1, 1, 1)}),
        (17, 3, (3, 3), {"padding": (0, 0, 1, 1), "stride": (2, 2)}),
        (48, 80, (1, 7), {"padding": (0, 3, 0, 2), "stride": (2, 1)}),
        (144, 200, (3, 2), {"padding": (2, 0, 1, 3), "dilation": (2, 3)}),
    ],
)
def test_ragged_shapes(backend, channels, filters, size, attributes):
    net = Net()
    y = net.conv_layer(net.quantized_input(2, channels, 13, 9), filters, size, **attributes)
    check(backend, net, quantized(net, y))


@every_conv_tactic
@pytest.mark.parametrize(("filters", "size"), [(16, 1), (24, 1), (32, 3)])
def test_few_filters_with_a_skip_over_many_tiles(backend, filters, size):
    net = Net()
    sizes = (9, 11) if backend in ("reference", "split_k") else (150, 181)
    x = net.features(filters, *sizes, zero_point=5, batch=3)
    check_exact(backend, net, net.quantize(net.add(net.exact_conv(x, filters, size), x), 2**-4))


@backends("cudnn", "wgmma", "mma", "split_k")
def test_skip_is_read_only_once_a_slow_layer_has_written_it(backend):
    """The pool keeps few multiprocessors busy, so the convolution can start beside it."""
    net = Net(layout="NHWC")
    x = net.features(64, 2, 2, batch=1)
    skip = net.pool("max", net.resize(x, (256, 256)), (128, 128), (128, 128))
    y = net.quantize(net.relu(net.add(net.exact_conv(x, 64), skip)), 2**-4)
    model, _ = check_exact(backend, net, net.in_arena(y))
    assert ops_of(model)[2:6] == ["gather", "max_pool", "conv", "max_pool"]
    for _ in range(1 if backend == "reference" else 20):
        assert not model(*map(np.zeros_like, net.arrays)).any()
        np.testing.assert_array_equal(model(*net.arrays), y.value)


@every_conv_tactic
def test_nhwc_per_tensor_with_float_output(backend):
    net = Net(layout="NHWC")
    x = net.quantized_input(2, 24, 9, 11)
    y = net.conv_layer(x, 20, (3, 3), per_channel=False, bias=False, padding=(1,) * 4)
    check(backend, net, net.clip(y, -0.7, 0.9), roundings=0)


@every_conv_tactic
def test_odd_channels_in_a_chain_need_no_layer_between(backend):
    net = Net()
    y = net.dequantize(net.input(net.bytes((1, 18, 64, 64))), 2**-6)
    for filters in (36, 18):
        y = net.round_trip(net.exact_conv(y, filters, 3), 2**-5)
    assert ops_of(check_exact(backend, net, y)[0]) == ["pointwise", "conv", "conv"]


grouped_tactics = backends("wgmma", "mma", "split_k", "mma@75", *OTHER_CARDS, "direct")


@grouped_tactics
def test_small_groups_are_exact(backend):
    net = Net()
    x = net.input(np.arange(-18, 18, dtype=np.int8).reshape(1, 4, 3, 3))
    w = net.constant(np.arange(20, 28, dtype=np.int8).reshape(4, 2, 1, 1))
    check_exact(backend, net, net.conv(x, w, groups=2))


@grouped_tactics
@pytest.mark.parametrize(
    ("shape", "filters", "groups", "attributes"),
    [
        ((1, 12, 32, 32), 24, 4, {"padding": 1}),
        ((2, 128, 10, 10), 128, 32, {"stride": 2, "padding": 1}),  # as in ResNeXt
        ((2, 144, 5, 7), 120, 3, {}),
        ((2, 10, 6, 6), 20, 10, {"padding": 2, "dilation": 2}),
    ],
)
def test_groups(backend, shape, filters, groups, attributes):
    net = Net()
    x = net.quantized_input(*shape, zero_point=5)
    y = net.conv_layer(x, filters, (3, 3), groups=groups, **attributes)
    check(backend, net, quantized(net, y))


@backends("cudnn")
def test_groups_of_16_channels(backend):
    net = Net()
    y = net.conv_layer(net.quantized_input(2, 64, 9, 9), 64, (3, 3), padding=1, groups=4)
    check(backend, net, quantized(net, y))


@backends("depthwise", "direct")
@pytest.mark.parametrize(
    ("shape", "size", "stored", "attributes"),
    [
        ((1, 64, 28, 28), (3, 3), (0, "int8"), {"padding": 2, "dilation": 2}),
        ((3, 19, 13, 9), (3, 3), (0, "uint8"), {"padding": (0, 0, 1, 1), "stride": 2}),
        ((2, 72, 7, 7), (5, 5), (-19, "int8"), {"padding": 2}),
        ((2, 40, 15, 14), (5, 5), (37, "uint8"), {"padding": 2, "stride": 2}),
        ((2, 3, 4, 11), (1, 9), (100, "int8"), {"padding": (0, 4, 0, 3), "stride": (1, 3)}),
        ((1, 16, 2, 2), (7, 7), (-1, "int8"), {"padding": 3}),
    ],
)
def test_depthwise(backend, shape, size, stored, attributes):
    net = Net()
    x = net.quantized_input(*shape, *stored)
    y = net.conv_layer(x, shape[1], size, groups=shape[1], **attributes)
    check(backend, net, net.in_arena(quantized(net, y, zero_point=-7)))


@every_conv_tactic
@pytest.mark.parametrize(
    ("sizes", "window", "attributes"),
    [
        ((2, 1), (3, 3), {"padding": 1}),
        ((9, 12), (5, 3), {"padding": (4, 0, 1, 3), "stride": (2, 3), "dilation": (1, 2)}),
    ],
)
def test_borders_with_a_zero_point(backend, sizes, window, attributes):
    net = Net()
    y = net.conv_layer(net.quantized_input(3, 20, *sizes, zero_point=45), 24, window, **attributes)
    check(backend, net, quantized(net, y))


@reference_and_mma
@pytest.mark.parametrize(
    ("shape", "axis", "has_zero_point"),
    [((), 1, True), ((1,), 0, True), ((16,), 0, True), ((16,), 0, False), ((16,), -4, True)],
)
def test_ways_to_write_one_scale(backend, shape, axis, has_zero_point):
    net = Net()
    x, w = net.bytes((1, 16, 5, 5)), net.bytes((16, 16, 3, 3))
    constants = {"w": w, "step": np.float32(1), "zero": np.int8(0)}
    constants |= {"scale": np.full(shape, 2**-7, np.float32), "zeros": np.zeros(shape, np.int8)}
    nodes = [
        make_node("QuantizeLinear", ["x", "step", "zero"], ["integers"]),
        make_node("DequantizeLinear", ["integers", "step"], ["data"]),
        make_node(
            "DequantizeLinear", ["w", "scale", *["zeros"] * has_zero_point], ["f"], axis=axis
        ),
        make_node("Conv", ["data", "f"], ["y"]),
    ]
    model = compile_for(backend, onnx_model(nodes, {"x": x.shape}, {"y": [1, 16, 3, 3]}, constants))
    assert (model.report.convs_offloaded, model.report.declined) == (1, ())
    expected = net.conv(net.input(x), net.constant(w)).value * 2**-7
    np.testing.assert_array_equal(model(x.astype(np.float32)), expected)


@every_conv_tactic
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -19), ("int8", -128), ("uint8", 37)])
def test_zero_points(backend, dtype, zero_point):
    net = Net()
    x = net.quantized_input(2, 32, 8, 8, zero_point, dtype)
    y = net.conv_layer(x, 48, (3, 3), padding=(1,) * 4)
    y = net.add(y, net.quantized_input(2, 48, 8, 8, zero_point, dtype))
    check(backend, net, quantized(net, y, zero_point=zero_point, dtype=dtype))


@every_conv_tactic
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -128), ("uint8", 0)])
def test_all_256_steps_after_a_relu_are_stored_as_uint8(backend, dtype, zero_point):
    net = Net()
    steps = net.bytes((2, 64, 12, 12), "uint8")
    x = net.round_trip(net.input(steps * np.float32(0.01)), 0.01, zero_point, dtype)
    y = net.relu(net.add(net.conv_layer(x, 64, (3, 3), padding=(1,) * 4), x))
    integers = net.quantize(y, net.fitting_scale(y, 255), zero_point, dtype)
    model = check(backend, net, net.in_arena(integers))
    conv = layers_of(model)[1]
    assert (conv["input_dtype"], conv["zero_point"]) == ("uint8", 0)
    assert "shifted" not in conv["signature"]  # nor is the skip


@every_conv_tactic
def test_scale_for_each_output_channel(backend):
    net = Net()
    y = net.conv_layer(net.quantized_input(2, 16, 8, 8), 24)
    check(backend, net, net.quantize(y, net.random.uniform(0.01, 0.03, 24), axis=-3))


@backends("stem", "stem@80", "stem@75")
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("channels", "filters", "size", "stride", "zero_point", "pool_padding"),
    [
        (3, 24, 3, 2, 0, None),
        (1, 96, 5, 1, -128, (0, 0, 0, 0)),
        (4, 40, 7, 2, 11, (1, 0, 1, 1)),
        (3, 16, 8, 4, 0, None),
        (3, 10, 3, 2, 5, (1, 1, 1, 1)),
        (2, 64, 7, 2, -7, (1, 1, 1, 1)),
    ],
)
def test_stems(backend, layout, channels, filters, size, stride, zero_point, pool_padding):
    net = Net(layout=layout)
    steps = net.bytes(net.shape(3, channels, 45, 71)).astype(np.float32) - zero_point
    x = net.round_trip(net.input(steps * np.float32(0.02)), 0.02, zero_point)
    y = net.conv_layer(x, filters, (size, size), stride=(stride,) * 2, padding=(size // 2,) * 4)
    y = quantized(net, y, zero_point=-3)
    if pool_padding:
        y = net.pool("max", y, (3, 3), (2, 2), pool_padding, ceil=True)
    model = check(backend, net, y)
    if backend != "reference":
        assert len(stages_of(model)) == 1


@backends("stem")
def test_stem_does_not_pool_sums_that_a_negative_scale_reorders(backend):
    net = Net()
    y = net.conv_layer(net.quantized_input(1, 3, 20, 20), 16, (3, 3))
    y = net.multiply(y, net.constant(np.linspace(-1, 1, 16, dtype=np.float32).reshape(16, 1, 1)))
    check(backend, net, net.pool("max", quantized(net, y), (3, 3), (2, 2)))


@every_conv_tactic
def test_random_int32_output_is_exact(backend):
    net = Net(layout="NHWC")
    x, w = net.input(net.bytes((2, 9, 9, 40))), net.constant(net.bytes((3, 3, 40, 24)))
    check_exact(backend, net, net.conv(x, w, padding=(1,) * 4))
