"""Resizes, pads, slices and transposes."""

import itertools

import numpy as np
import pytest
import tvm
from tvm import relax

from support.net import Net
from support.running import (
    assert_meets_contract,
    backends,
    check,
    check_all_exact,
    compile_for,
    layers_of,
    ops_of,
    reference_and_mma,
    run,
    stages_of,
)

both_layouts = pytest.mark.parametrize("layout", ["NCHW", "NHWC"])


@reference_and_mma
@both_layouts
def test_nearest_resize(backend, layout):
    net = Net(layout=layout)
    x = net.features(zero_point=5)
    halves = net.resize(x, (7, 19), coordinates="half_pixel", rounding="round_prefer_floor")
    check_all_exact(backend, net, net.resize(x, (22, 42)), net.quantize(halves, 2**-4))


@reference_and_mma
@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners", "asymmetric"])
def test_linear_resize(backend, coordinates):
    net = Net()
    y = net.resize(net.features(zero_point=5), (25, 9), "linear", coordinates)
    model = check(backend, net, net.quantize(y, net.fitting_scale(y)))
    assert ops_of(model) == ["pointwise", "conv", "interpolate"]


@backends("upsample")
@pytest.mark.parametrize(
    ("size", "coordinates", "stored"),
    [
        ((88, 56), "half_pixel", "int8"),
        ((13, 9), "align_corners", "int8"),
        ((37, 29), "asymmetric", "float32"),
    ],
)
def test_upsampling_keeps_input_rows_while_they_serve(backend, size, coordinates, stored):
    net = Net()
    y = net.resize(net.features(zero_point=5), size, "linear", coordinates)
    y = net.quantize(y, net.fitting_scale(y)) if stored == "int8" else y
    model = compile_for(backend, net.module(y))
    assert_meets_contract(model(*net.arrays), y.value, roundings=int(stored == "int8"))
    assert ops_of(model)[-1] == "interpolate"
    if backend == "upsample":
        assert stages_of(model)[-1]["tactic"] == "upsample"


def test_resize_settings_mean_what_they_do_in_tvm():
    net = Net()
    x = net.conv(net.input(net.floats((1, 1, 6, 9))), net.constant(net.floats((1, 1, 1, 1))))
    coordinates = ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"]
    roundings = ["round", "round_prefer_ceil", "ceil", ""]
    settings = [("nearest_neighbor", *pair) for pair in itertools.product(coordinates, roundings)]
    settings += [("linear", "pytorch_half_pixel", "round"), ("linear", "tf_half_pixel_for_nn", "")]
    outputs = [
        net.term(relax.op.image.resize2d(x.expr, (12, 5), None, "NCHW", *setting), None)
        for setting in settings
    ]
    stock = relax.VirtualMachine(
        tvm.compile(net.module(*outputs), tvm.target.Target("llvm")), tvm.cpu()
    )
    expected = stock["main"](tvm.runtime.tensor(net.arrays[0]))
    for actual, tensor in zip(run("reference", net, *outputs)[1], expected, strict=True):
        assert_meets_contract(actual, tensor.numpy(), roundings=0)


@reference_and_mma
@both_layouts
def test_pads(backend, layout):
    net = Net(layout=layout)
    x = net.features(zero_point=-7)
    modes = [
        net.pad(x, mode, H=(2, 1), W=(0, 3)) for mode in ("constant", "reflect", "edge", "wrap")
    ]
    check_all_exact(backend, net, *modes, net.pad(x, value=0.375, W=(1, 0)), net.pad(x, C=(2, 3)))


@reference_and_mma
@both_layouts
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_pads_of_infinity(backend, layout, dtype):
    net = Net(layout=layout, any_batch=True)
    x = net.cast(net.features(zero_point=-7), dtype)
    low, high = net.pad(x, value=-np.inf, H=(0, 1), W=(2, 1)), net.pad(x, value=np.inf, C=(1, 0))
    pooled = net.pool("max", low, (3, 3), (2, 2))
    check_all_exact(backend, net, low, high, pooled)


@reference_and_mma
def test_float16_stays_narrow_where_it_holds_the_fill(backend):
    net = Net(any_batch=True)
    x = net.cast(net.cast(net.features(), "float16"), "float32")
    model = check_all_exact(backend, net, *(net.pad(x, value=v, W=(1, 0)) for v in (1, 1 + 2**-12)))
    gathers = [layer for layer in layers_of(model) if layer["op"] == "gather"]
    assert sorted(layer["input_dtype"] for layer in gathers) == ["float16", "float32"]


@reference_and_mma
@pytest.mark.parametrize("before_quantizing", [False, True])
def test_unequal_padding_as_an_op_is_the_same_as_the_attribute(backend, before_quantizing):
    signatures = []
    for as_op in (False, True):
        net = Net()
        x = net.input((net.bytes((2, 17, 10, 10)) / 32).astype("float32"))
        x = x if before_quantizing else net.round_trip(x, 2**-5, 21)
        x = net.round_trip(net.pad(x, H=(0, 1), W=(0, 1)) if as_op else x, 2**-5, 21)
        w = net.dequantize(net.constant(net.bytes((5, 17, 3, 3))), 2**-8)
        y = net.conv(x, w, stride=2, padding=0 if as_op else (0, 0, 1, 1))
        signatures.append(
            [layer["signature"] for layer in layers_of(check_all_exact(backend, net, y))]
        )
    assert signatures[0] == signatures[1]


@reference_and_mma
@pytest.mark.parametrize(("zero_point", "gathers"), [(-128, 0), (100, 1)])
def test_pad_joins_a_max_pool_only_if_it_cannot_win(backend, zero_point, gathers):
    net = Net()
    padded = net.pad(net.features(zero_point=zero_point), H=(1, 1), W=(1, 1))
    model = check_all_exact(backend, net, net.pool("max", padded, (3, 3), (2, 2)))
    assert ops_of(model).count("gather") == gathers


@reference_and_mma
@both_layouts
def test_slices(backend, layout):
    net = Net(layout=layout)
    x = net.features(40)
    outputs = [
        net.slice(x, H=(1, 99, 2), W=(-2, 2, -3)),
        net.slice(x, C=(3, -5, 1), W=(0, 7, 1)),
        net.slice(x, C=(1, 40, 3)),
        net.exact_conv(net.slice(x, C=(16, 40, 1)), 4),
    ]
    check_all_exact(backend, net, *outputs)


@reference_and_mma
@pytest.mark.parametrize("shape", [(4, 5, 6), (2, 3, 4, 5), (12, 10)])
def test_every_transpose(backend, shape):
    net = Net()
    x = net.reshape(net.features(6, 4, 5), *shape)
    orders = list(itertools.permutations(range(1, len(shape) + 1)))
    orders = orders if backend == "reference" else orders[::5]
    check_all_exact(backend, net, *(net.transpose(x, [0, *order]) for order in orders))


@reference_and_mma
def test_channel_shuffle(backend):
    net = Net()
    groups = net.transpose(net.reshape(net.features(12, 4, 5), 2, 6, 4, 5), [0, 2, 1, 3, 4])
    check_all_exact(backend, net, net.exact_conv(net.reshape(groups, 12, 4, 5), 3))
