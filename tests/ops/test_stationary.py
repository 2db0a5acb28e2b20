"""Turing's 1x1 convolution that keeps its weights in registers.

The tuner checks every candidate that it tries, so a test covers them all, not just the winner.
"""

import pytest

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import backends, check, check_all_exact, check_exact, layers_of, tried

on_turing = backends("stationary@75")


@on_turing
@pytest.mark.parametrize(
    ("channels", "filters", "stride", "zero_point", "skip"),
    [
        (40, 200, 1, 0, True),
        (128, 384, 1, -9, True),
        (250, 512, 1, 5, True),
        (130, 72, 2, 0, False),
        (500, 136, 2, 7, True),
        (16, 24, 1, 0, False),
    ],
)
def test_many_steps(backend, channels, filters, stride, zero_point, skip):
    net = Net(layout="NHWC")
    batch = 2 if backend == "reference" else 131
    x = net.features(channels, 15 * stride, 19 * stride, zero_point, batch=batch)
    y = net.exact_conv(x, filters, stride=stride)
    if skip:
        y = net.add(y, net.features(filters, 15, 19, zero_point=3, batch=batch))
    model, _ = check_exact(backend, net, net.in_arena(net.quantize(y, 2**-4)))
    if backend != "reference":
        assert tried(model, "ahead", "stationary") == {0, 3}


@on_turing
@pytest.mark.parametrize("width", [1, 8, 9])
@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -19), ("uint8", 37)])
def test_a_few_rows_go_to_the_caller_as_floats(backend, width, dtype, zero_point):
    net = Net()
    x = net.dequantize(net.input(net.bytes((1, 70, 1, width), dtype)), 2**-6, zero_point)
    check_exact(backend, net, net.exact_conv(x, 37))


@on_turing
def test_slices_are_read_added_and_written(backend):
    net = Net()
    left, right = net.split(net.features(160), [80])
    y = net.round_trip(net.add(net.exact_conv(right, 80), left), 2**-4)
    joined = net.concat([net.round_trip(net.exact_conv(left, 24), 2**-4), y])
    check_all_exact(backend, net, net.exact_conv(joined, 16))


@on_turing
def test_weights_given_at_run_time_and_sums_for_the_caller(backend):
    net = Net()
    x, w = net.input(net.bytes((3, 70, 5, 6))), net.input(net.bytes((45, 70, 1, 1)))
    check_all_exact(backend, net, net.conv(x, w, out_dtype="int32"))


@on_turing
def test_a_table_in_the_epilogue(backend):
    net = Net()
    y = net.silu(net.features(72, zero_point=13, scale=2**-4))
    model = check(backend, net, net.quantize(y, net.fitting_scale(y, 230), -110))
    assert layers_of(model)[1]["fused"][-1].endswith("lookup")


@pytest.mark.parametrize(
    ("channels", "window", "groups", "architecture", "taken"),
    [
        (512, 1, 1, 75, True),
        (513, 1, 1, 75, False),
        (64, 3, 1, 75, False),
        (64, 1, 2, 75, False),
        (64, 1, 1, 80, False),
    ],
)
def test_which_layers_it_takes(channels, window, groups, architecture, taken):
    net = Net()
    y = net.exact_conv(net.quantized_input(1, channels, 4, 4), 64, window, groups=groups)
    with ci8.options(tactics=["stationary"]):
        model = ci8.compile(net.module(y))
    assert bool(model._query("compile_kernels", 1, architecture, 1)) == taken


@pytest.mark.slow
@pytest.mark.parametrize("channels", [64, 128, 256, 512])
@pytest.mark.parametrize("zero_point", [0, 5])
def test_its_first_choice_spills_nothing_at_any_depth(channels, zero_point):
    net = Net()
    y = net.conv_layer(net.quantized_input(1, channels, 14, 14, zero_point=zero_point), 1024)
    y = net.relu(net.add(y, net.in_arena(net.quantized_input(1, 1024, 14, 14))))
    with ci8.options(tactics=["stationary"]):
        model = ci8.compile(net.module(net.in_arena(net.quantize(y, 0.1))))
    (kernel,) = model._query("compile_kernels", 128, 75, 1)
    assert kernel["registers"] > 0 and kernel["spilled_bytes"] == 0
