"""The kernels that stage their input in shared memory, with and without the layer before them."""

import numpy as np
import pytest

from support.net import Net
from support.running import backends, check_all_exact, compile_for, stages_of


def staged_net(stored, shape, filters, size, fused, skip=False, layout="NCHW", **attributes):
    """No rounding error can touch it. `stored` is float16, or a zero point and a type of byte."""
    net = Net(layout=layout)
    x = net.input(net.eighths(net.shape(*shape), "float16", 64))
    if shape[1] > 4:  # an image comes straight from the caller
        x = net.in_arena(x)
    source, depth = x, shape[1] // attributes.get("groups", 1)
    if stored == "float16":
        x, w = net.relu(x), net.constant(net.eighths((filters, depth, *size), stored))
    else:
        x = net.round_trip(net.cast(x, "float32"), 2**-4, *stored)
        w = net.dequantize(net.constant(net.bytes((filters, depth, *size))), 2**-9)
    y = net.conv(x, w, kernel_layout="OIHW", **attributes)
    y = net.add(y, net.eighths(net.shape(1, filters, 1, 1), y.dtype))
    if skip:
        y = net.in_arena(net.add(y, net.input(net.eighths(y.value.shape, y.dtype))))
    # A second reader keeps the layer that makes `x` apart from the one before it, or the one after.
    if fused and shape[1] <= 4:
        return net, [y]
    return net, [y, net.pool("max", source if fused else x, (2, 2), (2, 2))]


def check_staged(backend, stored, shape, filters, size, attributes):
    net, outputs = staged_net(stored, shape, filters, size, **attributes)
    model = check_all_exact(backend, net, *outputs)
    if backend != "reference":
        (stage,) = (stage for stage in stages_of(model) if stage["op"] == "conv")
        assert len(stage["layers"]) == 1 + attributes["fused"]


@backends("depthwise_staged")
@pytest.mark.parametrize(
    ("stored", "shape", "size", "attributes"),
    [
        ((-3, "int8"), (2, 40, 17, 30), (5, 5), {"fused": True, "padding": 3, "skip": True}),
        ((37, "uint8"), (3, 19, 9, 6), (5, 6), {"fused": True, "padding": 2, "stride": 2}),
        ((0, "int8"), (1, 72, 7, 7), (3, 3), {"fused": True, "padding": 2, "dilation": 2}),
        ("float16", (2, 24, 15, 9), (7, 5), {"fused": False, "padding": (3, 2, 3, 1)}),
    ],
)
def test_one_channel_a_group(backend, stored, shape, size, attributes):
    check_staged(backend, stored, shape, shape[1], size, {"groups": shape[1], **attributes})


@backends("depthwise_mma", "depthwise_mma@75")
@pytest.mark.parametrize(
    ("stored", "shape", "size", "attributes"),
    [
        ((-3, "int8"), (2, 40, 17, 31), (7, 7), {"fused": True, "padding": 3, "skip": True}),
        ((37, "uint8"), (12, 130, 14, 28), (9, 6), {"fused": False, "padding": (4, 2, 4, 3)}),
    ],
)
def test_one_channel_a_group_on_tensor_cores(backend, stored, shape, size, attributes):
    check_staged(backend, stored, shape, shape[1], size, {"groups": shape[1], **attributes})


@backends("few_inputs", "few_inputs@75")
@pytest.mark.parametrize(
    ("stored", "shape", "filters", "size", "attributes"),
    [
        ((-3, "int8"), (2, 3, 19, 37), 40, (9, 9), {"fused": True, "padding": 4, "skip": True}),
        ((37, "uint8"), (2, 4, 45, 70), 10, (11, 6), {"fused": False, "padding": 2, "stride": 4}),
        ("float16", (3, 3, 20, 35), 70, (3, 3), {"fused": True, "stride": 2, "layout": "NHWC"}),
        ((-3, "int8"), (2, 16, 21, 37), 32, (3, 3), {"fused": False, "padding": 1, "stride": 2}),
        ((37, "uint8"), (3, 8, 19, 35), 9, (3, 3), {"fused": False, "padding": 1, "skip": True}),
        ((0, "int8"), (1, 13, 9, 40), 50, (5, 2), {"fused": False, "padding": (2, 0, 2, 1)}),
    ],
)
def test_few_input_channels(backend, stored, shape, filters, size, attributes):
    check_staged(backend, stored, shape, filters, size, attributes)


@backends("fma_staged", "fma_staged@61")
@pytest.mark.parametrize(
    ("layout", "shape", "filters", "size", "attributes"),
    [
        ("NHWC", (2, 3, 45, 71), 64, (7, 7), {"stride": 2, "padding": 3}),
        ("NCHW", (40, 1, 61, 35), 100, (2, 5), {"padding": (1, 0, 0, 2)}),
        ("NCHW", (1, 4, 3, 3), 10, (3, 3), {}),
    ],
)
def test_few_input_channels_of_float32(backend, layout, shape, filters, size, attributes):
    net = Net(layout=layout)
    x = net.relu(net.input(net.eighths(net.shape(*shape), "float32", 64)))
    w = net.constant(net.eighths((filters, shape[1], *size), "float32"))
    y = net.conv(x, w, kernel_layout="OIHW", **attributes)
    check_all_exact(backend, net, net.add(y, net.eighths(net.shape(1, filters, 1, 1), "float32")))


@backends("few_outputs", "few_outputs@75")
@pytest.mark.parametrize(
    ("stored", "shape", "filters", "size", "attributes"),
    [
        ((-3, "int8"), (2, 40, 35, 37), 3, (9, 9), {"fused": False, "padding": 4}),
        ((37, "uint8"), (1, 64, 9, 20), 1, (4, 3), {"fused": True, "padding": 1, "skip": True}),
        ("float16", (2, 20, 12, 19), 4, (3, 5), {"fused": False, "padding": (0, 2, 1, 2)}),
    ],
)
def test_few_output_channels(backend, stored, shape, filters, size, attributes):
    check_staged(backend, stored, shape, filters, size, attributes)


@backends("few_inputs", "mma", "split_k")
def test_an_infinity_reaches_only_the_windows_that_hold_it(backend):
    net, image = Net(), np.ones((1, 3, 6, 9), "float16")
    image[0, 0, 2, 4] = np.inf
    y = net.conv(net.input(image), net.constant(np.ones((8, 3, 3, 3), "float16")))
    assert np.isinf(y.value).sum() == 8 * 9
    check_all_exact(backend, net, y)


@pytest.mark.parametrize(
    ("architecture", "stored"),
    [(75, "float16"), (90, (5, "uint8")), pytest.param(80, "float16", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(
    ("tactic", "channels", "filters", "groups"),
    [("depthwise", 16, 16, 16), ("few_inputs", 3, 16, 1), ("few_outputs", 16, 3, 1)],
)
def test_kernels_compile(architecture, stored, tactic, channels, filters, groups):
    net, outputs = staged_net(stored, (1, channels, 9, 9), filters, (9, 6), True, groups=groups)
    model = compile_for("reference", net.module(*outputs))
    if groups > 1:
        tactic += "_staged" if stored == "float16" else "_mma"
    assert tactic in {k["tactic"] for k in model._query("compile_kernels", 1, architecture, 1)}
