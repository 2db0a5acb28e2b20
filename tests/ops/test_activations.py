"""Activations, broadcasts and softmax."""

import numpy as np
import pytest

from support.net import Net
from support.running import (
    assert_meets_contract,
    backends,
    check,
    check_all_exact,
    layers_of,
    ops_of,
    reference_and_mma,
    run,
)


def hard_sigmoid(net, x):
    return net.clip(net.add(net.multiply(1 / 6, x), 0.5), 0, 1)


ACTIVATIONS = {
    "leaky_relu": lambda net, x: net.leaky_relu(x, 0.1),
    "sigmoid": Net.sigmoid,
    "tanh": Net.tanh,
    "silu": Net.silu,
    "silu_in_parts": lambda net, x: net.multiply(net.sigmoid(x), x),
    "hard_sigmoid": hard_sigmoid,
    "hard_swish": lambda net, x: net.multiply(x, hard_sigmoid(net, x)),
    "hard_swish_by_division": lambda net, x: net.binary(
        "divide", net.multiply(x, net.clip(net.add(x, 3), 0, 6)), 6
    ),
}


@backends("cudnn", "wgmma")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_joins_the_convolution(backend, name):
    net = Net()
    y = ACTIVATIONS[name](
        net, net.multiply(net.conv_layer(net.quantized_input(2, 16, 9, 9), 21), 3)
    )
    model = check(backend, net, net.quantize(y, net.fitting_scale(y), -9))
    assert ops_of(model) == ["pointwise", "conv"]


@backends("cudnn", "wgmma", "mma", "split_k", "direct")
@pytest.mark.parametrize("gate", [Net.sigmoid, hard_sigmoid])
def test_gate_with_a_quantize_after_each_part_joins_the_convolution(backend, gate):
    net = Net()
    x = net.features(40, zero_point=13, scale=2**-4)
    y = net.multiply(x, net.round_trip(gate(net, x), 0.003917, -128))
    model = check(backend, net, net.quantize(y, net.fitting_scale(y, 230), -110), roundings=2)
    assert ops_of(model) == ["pointwise", "conv"]
    assert layers_of(model)[1]["fused"][-1] == "integer_lookup"


@backends("cudnn", "wgmma", "mma", "split_k", "direct")
def test_gate_before_a_skip_is_a_table_too(backend):
    net = Net()
    x = net.features(24, zero_point=-20)
    y = net.round_trip(net.exact_conv(x, 24, 3), 2**-4, 13)
    y = net.round_trip(net.multiply(y, net.round_trip(net.sigmoid(y), 2**-8, -128)), 2**-5, -110)
    model = check_all_exact(backend, net, net.quantize(net.add(y, x), 2**-4))
    assert "integer_lookup" in layers_of(model)[2]["fused"]


@backends("mma")
@pytest.mark.parametrize("size", [9, 79, 111, 157, 223])
def test_scales_by_channel_at_sizes_that_give_a_thread_more_rows(backend, size):
    net = Net(layout="NHWC")
    x = net.features(90, size, size, zero_point=7, batch=1)
    scales, biases = net.random.integers(-8, 9, (2, 90)) / 4
    y = net.round_trip(net.relu(net.add(net.multiply(x, scales), biases)), 2**-5, -128)
    model = check_all_exact(backend, net, net.exact_conv(y, 3), net.exact_conv(x, 3))
    layer = layers_of(model)[2]
    assert (layer["op"], layer["fused"][:2]) == ("pointwise", ["affine", "channel_affine"])


@backends("depthwise", "stem")
def test_tables_of_either_sign_before_other_steps(backend):
    net = Net()
    channels = 3 if backend == "stem" else 40
    x = net.dequantize(net.input(net.bytes((2, channels, 12, 12))), 2**-6)
    x = net.round_trip(net.exact_conv(x, 40, 3, groups=1 if backend == "stem" else 40), 2**-5, 9)
    x = net.round_trip(net.sigmoid(x), 2**-8, -128)
    x = net.round_trip(net.add(x, net.random.integers(-8, 0, (40, 1, 1)) / 8), 2**-7)
    model = check_all_exact(backend, net, net.round_trip(net.tanh(x), 2**-7, 1))
    assert layers_of(model)[1]["fused"].count("integer_lookup") == 2


@reference_and_mma
def test_nan_takes_the_lowest_step_into_a_quantized_activation(backend):
    net = Net()
    x = net.round_trip(net.input(np.full((1, 16, 2, 2), -99, np.float32)), 2**-5)
    y = net.exact_conv(net.round_trip(net.tanh(x), 2**-7), 4)
    net.arrays[0][:] = np.nan
    check_all_exact(backend, net, y)


@reference_and_mma
def test_gates_within_gates_and_a_gate_whose_input_is_shared(backend):
    net = Net()
    x, shared = net.features(), net.features()
    nested = net.multiply(x, net.silu(net.multiply(x, net.tanh(x))))
    outputs = nested, net.multiply(shared, net.sigmoid(shared)), net.multiply(shared, shared)
    for actual, output in zip(run(backend, net, *outputs)[1], outputs, strict=True):
        assert_meets_contract(actual, output.value, roundings=0)


@reference_and_mma
def test_sigmoid_and_tanh_of_extremes(backend):
    net = Net()
    y = net.multiply(net.features(), 1e30)
    check_all_exact(backend, net, net.sigmoid(y), net.tanh(y))


@reference_and_mma
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_squeeze_and_excite(backend, layout):
    net = Net(layout=layout, any_batch=True)
    x = net.features(24, 8, 8, zero_point=-20)
    squeezed = net.round_trip(net.mean(x, keepdims=True), 2**-8)
    gate = net.round_trip(net.clip(net.add(net.exact_conv(squeezed, 24), 0.5), 0, 1), 2**-8, -128)
    model = check_all_exact(backend, net, net.quantize(net.multiply(gate, x), 2**-6, 4))
    assert ops_of(model) == ["pointwise", "conv", "average_pool", "conv", "pointwise"]


@backends("cudnn", "wgmma", "mma")
@pytest.mark.parametrize("sizes", [(20, 1, 1), (1, 11, 14), (20, 1, 14)])
def test_broadcast_operands_join_the_convolution(backend, sizes):
    net = Net()
    operand = net.features(*sizes, zero_point=3)
    constant = net.random.integers(-8, 8, sizes) / 4
    y = net.binary("subtract", operand, net.multiply(net.features(), operand))
    y = net.binary("subtract", constant, net.multiply(y, constant))
    y = net.add(y, net.input((net.bytes((2, *sizes)) / 16).astype(np.float32)))
    assert ops_of(check_all_exact(backend, net, y)) == ["pointwise", "conv"] * 2


@reference_and_mma
@pytest.mark.parametrize(
    ("layout", "axis"), [("NCHW", 1), ("NCHW", 2), ("NCHW", -1), ("NHWC", -1), ("NHWC", 2)]
)
def test_softmax_of_an_image(backend, layout, axis):
    net = Net(layout=layout)
    check(backend, net, net.softmax(net.features(zero_point=30), axis), roundings=0)


@reference_and_mma
@pytest.mark.parametrize("classes", [1, 10, 1001])
def test_softmax_of_large_logits(backend, classes):
    net = Net()
    x = net.dequantize(net.input(net.bytes((3, 16))), 2**-4)
    logits = net.matmul(x, net.dequantize(net.constant(net.bytes((16, classes))), 2**-4))
    scores = net.softmax(logits, -1)
    outputs = scores, net.quantize(scores, 2**-8, -128), net.softmax(net.cast(logits, "float16"), 1)
    _, (floats, integers, halves) = run(backend, net, *outputs)
    assert_meets_contract(floats, scores.value, roundings=0)
    assert_meets_contract(integers, outputs[1].value)
    np.testing.assert_allclose(halves, outputs[2].value, rtol=2**-10, atol=2**-24)
