"""Convolutions that are brought to the plain one: transposed, 1D, 3D, and with unusual weights."""

import numpy as np
import pytest

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import (
    backends,
    check,
    check_all_exact,
    layers_of,
    operands_of,
    ops_of,
    reference_and_gpu,
    reference_and_mma,
)


def dequantized(net, shape, zero_point=0):
    return net.dequantize(net.input(net.bytes(shape)), 2**-6, zero_point)


def weights(net, shape, axis, dtype="int8", zero_point=0):
    scales = 2.0 ** net.random.integers(-9, -6, shape[axis])
    return net.dequantize(net.constant(net.bytes(shape, dtype)), scales, zero_point, axis)


def multiplies_bytes(model):
    (operand,) = operands_of(model)
    return operand in ("int8", "uint8")


@backends("cudnn", "wgmma", "mma")
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((64, 55, 2, 2), {"stride": 2}),
        ((20, 9, 4, 3), {"stride": (2, 3), "padding": (1, 0, 2, 1), "output_padding": (1, 2)}),
        ((20, 9, 3, 3), {"padding": 1}),
        ((8, 17, 1, 5), {"stride": (3, 2), "padding": (0, 5, 0, 3), "output_padding": (2, 0)}),
        ((5, 3, 2, 3), {"stride": 4, "padding": 4, "dilation": (3, 1)}),
    ],
)
def test_transposed_with_a_scale_for_each_output_channel(backend, shape, attributes):
    net = Net()
    x = dequantized(net, (2, shape[0], 5, 6), zero_point=11)
    y = net.conv(x, weights(net, shape, axis=1), **{"output_padding": 0, **attributes})
    assert multiplies_bytes(check_all_exact(backend, net, net.quantize(y, 2**-4)))


@reference_and_mma
def test_strided_transposed_convolution_multiplies_no_zeros_and_stores_bytes(backend):
    net = Net()
    y = net.conv(net.features(), weights(net, (20, 24, 4, 4), 1), 2, 1, output_padding=0)
    y = net.round_trip(net.relu(net.add(y, net.random.integers(-8, 8, (24, 1, 1)) / 8)), 2**-4)
    *_, conv, unfold = layers_of(check_all_exact(backend, net, net.quantize(y, 2**-3)))
    assert (conv["op"], conv["window"], conv["output_dtype"]) == ("conv", [2, 2], "int8")
    assert unfold["input_shape"] == [12, 15, 128]


@reference_and_gpu
def test_transposed_in_groups(backend):
    net = Net(layout="NHWC")
    x, w = dequantized(net, (2, 5, 6, 12)), weights(net, (3, 3, 12, 5), axis=3)
    y = net.conv(x, w, stride=2, groups=3, output_padding=1)
    assert multiplies_bytes(check_all_exact(backend, net, y))


@reference_and_gpu
def test_transposed_with_scales_on_the_input_axis_is_not_misread(backend):
    net = Net()
    x, w = dequantized(net, (1, 32, 5, 5)), weights(net, (32, 32, 4, 4), axis=0)
    with pytest.warns(ci8.DeclinedWarning, match="not by output channel"):
        check(backend, net, net.conv(x, w, stride=2, output_padding=0), roundings=0)


@backends("depthwise", "direct")
def test_depthwise_upsampling_with_float_weights_behind_a_quantize(backend):
    net = Net()
    scales = net.random.uniform(0.02, 0.03, 64)
    w = net.dequantize(
        net.quantize(net.constant(net.floats((64, 1, 4, 4))), scales, axis=0), scales, axis=0
    )
    y = net.conv(net.quantized_input(1, 64, 16, 16), w, 2, 1, groups=64, output_padding=0)
    assert multiplies_bytes(check(backend, net, net.quantize(y, net.fitting_scale(y))))


@reference_and_mma
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("sizes", "window", "attributes"),
    [
        ((37,), (5,), {"stride": 2, "padding": (2, 1), "dilation": 2}),
        ((9,), (4,), {"stride": 3, "padding": (1, 2), "output_padding": 1}),
        (
            (5, 6, 7),
            (3, 2, 3),
            {"stride": (2, 1, 2), "padding": (1, 0, 1, 1, 1, 0), "dilation": (1, 2, 1)},
        ),
        ((3, 4, 5), (1, 1, 1), {}),
        ((3, 4, 3), (2, 3, 2), {"stride": 2, "padding": (0, 1, 0, 1, 1, 0), "output_padding": 1}),
    ],
)
def test_one_and_three_dimensions(backend, layout, sizes, window, attributes):
    net = Net(layout=layout, any_batch=True)
    x = dequantized(net, (2, 6, *sizes) if layout == "NCHW" else (2, *sizes, 6), zero_point=-5)
    kernel_layout = "OI" + "DHW"[-len(sizes) :]
    y = net.conv(x, weights(net, (10, 6, *window), 0), kernel_layout=kernel_layout, **attributes)
    y = net.round_trip(net.relu(y), 2**-4)
    assert multiplies_bytes(check_all_exact(backend, net, y))
    if backend == "reference":
        check(backend, net, net.mean(y), roundings=0)


@backends("cuda", "mma")
@pytest.mark.parametrize(
    ("zero_points", "attributes"),
    [
        ([128] * 6, {"padding": 1}),
        ([90, 128, 140, 201, 255, 1], {"padding": (1, 0, 2, 1), "stride": 2}),
        ([0] * 6, {"padding": 2, "dilation": 2}),
        ([77] * 6, {"stride": 2, "output_padding": 1, "kernel_layout": "OIHW"}),
    ],
)
def test_uint8_weights_with_zero_points(backend, zero_points, attributes):
    net = Net()
    w = weights(net, (6, 20, 3, 3), 0, "uint8", zero_points)
    model = check_all_exact(
        backend, net, net.conv(dequantized(net, (2, 20, 7, 8), 9), w, **attributes)
    )
    assert multiplies_bytes(model)
    assert ("gather" in ops_of(model)) == (zero_points != [128] * 6)


@reference_and_gpu
def test_depthwise_and_dense_weights_with_zero_points(backend):
    net = Net()
    w = weights(net, (24, 1, 3, 3), 0, "uint8", 150)
    y = net.round_trip(net.conv(dequantized(net, (2, 24, 3, 4), 9), w, groups=24), 2**-4, -3)
    check_all_exact(
        backend, net, net.matmul(net.reshape(y, 48), weights(net, (48, 7), 1, "int8", 20))
    )


@backends("cuda", "direct")
@pytest.mark.parametrize(
    ("dtype", "kernel_layout", "attributes"),
    [
        ("int8", "OIHW", {"padding": 1}),
        ("int8", "HWIO", {"groups": 2, "stride": 2}),
        ("int8", "IOHW", {"groups": 2, "stride": 2, "output_padding": 1}),
        ("float16", "OHWI", {}),
        ("float32", "HWOI", {"output_padding": 0}),
    ],
)
def test_weights_given_at_run_time(backend, dtype, kernel_layout, attributes):
    net = Net(any_batch=True)
    sizes = {"O": 10, "I": 6, "H": 3, "W": 2}
    sizes["O" if "output_padding" in attributes else "I"] //= attributes.get("groups", 1)
    x = net.input((net.bytes((3, 6, 7, 8)) // 8).astype(dtype))
    w = net.input((net.bytes([sizes[axis] for axis in kernel_layout]) // 8).astype(dtype), False)
    y = net.conv(x, w, kernel_layout=kernel_layout, **attributes)
    model = check_all_exact(backend, net, y)
    np.testing.assert_array_equal(model(net.arrays[0][:1], -net.arrays[1]), -y.value[:1])


@backends("cudnn", "wgmma", "mma", "split_k")
def test_dequantized_weights_given_at_run_time(backend):
    net = Net()
    w = net.dequantize(
        net.input(net.bytes((40, 20, 3, 3))), 2.0 ** net.random.integers(-9, -6, 40), axis=0
    )
    y = net.round_trip(net.conv(dequantized(net, (2, 20, 4, 4)), w), 2**-3)
    matrix = net.dequantize(net.input(net.bytes((160, 7))), 2**-8)
    model = check_all_exact(backend, net, net.matmul(net.reshape(y, 160), matrix))
    assert not any(layer["input_dtype"].startswith("float") for layer in layers_of(model))


def test_given_weights_meet_bytes_that_an_earlier_region_pooled(device):
    net = Net()
    x = net.pool("max", net.features(6), (2, 2), (2, 2))
    w = net.dequantize(net.quantize(net.features(6, 3, 3), 2**-4), 2**-4)
    y = net.conv(x, w)
    model = ci8.compile(net.module(y), device=device)
    assert (model.report.regions, model.report.declined) == (2, ())
    np.testing.assert_array_equal(model(*net.arrays), y.value)


def test_weights_that_one_region_computes_for_another(device):
    net = Net()
    x = net.input((net.bytes((4, 6, 3, 3)) // 16).astype(np.float32))
    made = net.relu(net.conv(x, net.constant((net.bytes((6, 6, 1, 1)) // 16).astype(np.float32))))
    y = net.conv(made, made, padding=1)
    model = ci8.compile(net.module(y), device=device)
    assert (model.report.regions, model.report.declined) == (2, ())
    np.testing.assert_array_equal(model(*net.arrays), y.value)


@reference_and_gpu
@pytest.mark.parametrize(("layout", "shared"), [("NCHW", False), ("NHWC", False), ("NCHW", True)])
def test_large_patches_are_embedded_by_a_dense_layer(backend, layout, shared):
    net = Net(layout=layout, any_batch=True)
    image = net.input(net.eighths(net.shape(2, 3, 33, 23), "float32"))
    gains = np.float32([1, 2, 4]).reshape(net.shape(1, 3, 1, 1))
    x = net.round_trip(net.multiply(image, gains), 2**-4, 9)
    weights = net.dequantize(net.constant(net.bytes((20, 3, 16, 7))), 2**-7)
    y = net.conv(x, weights, (16, 7), kernel_layout="OIHW")
    model = check_all_exact(backend, net, y, *[net.in_arena(x)] * shared)
    (conv,) = (layer for layer in layers_of(model) if layer["op"] == "conv")
    assert conv["input_shape"] == [2, 3, 3 * 16 * 7]
    (packing,) = (layer for layer in layers_of(model) if layer["op"] == "rearrange")
    assert ("round" in packing["fused"]) != shared


def scaled_by_channel(net, scales, zero_point):
    x = net.input(net.floats(net.shape(2, len(scales), 9, 7), deviation=2))
    along = {"zero_point": zero_point, "axis": net.channel_axis}
    return net.dequantize(net.quantize(x, scales, **along), scales, **along)


@reference_and_gpu
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("groups", "filters", "zero_point"), [(24, 24, 0), (24, 48, -128), (3, 12, 11)]
)
def test_an_input_with_a_scale_for_each_group(backend, layout, groups, filters, zero_point):
    net = Net(layout=layout)
    scales = 2.0 ** -(3 + np.arange(groups) % 4).repeat(24 // groups)
    y = net.exact_conv(scaled_by_channel(net, scales, zero_point), filters, 3, groups=groups)
    assert multiplies_bytes(check_all_exact(backend, net, y))


def test_scales_that_differ_within_a_sum_are_multiplied_in_float():
    net = Net()
    y = net.exact_conv(scaled_by_channel(net, 2.0 ** -(3 + np.arange(24) % 4), 0), 12, groups=3)
    with pytest.warns(ci8.DeclinedWarning, match="one scale for each group"):
        assert not multiplies_bytes(check("reference", net, y, roundings=0))
