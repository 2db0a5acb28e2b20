"""Forms at the edge of each op are left to TVM with their reason, and the result is still right."""

import numpy as np
import pytest
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import assert_meets_contract
from tvm_cudnn_int8._reasons import Cause


def integers(net, x):
    return net.cast(net.quantize(x, 2**-5), "int32")


def constant_part(net, x):
    return net.concat([x, net.constant(net.floats((2, 1, 4, 5)))])


def shift_by_channel(net, x):
    return net.binary("right_shift", integers(net, x), np.arange(6).reshape(6, 1, 1))


def cubic_grid(net, x):
    centres = np.meshgrid(np.linspace(-1, 1, 5), np.linspace(-1, 1, 4))
    grid = net.input(np.array([centres] * 2, np.float32)).expr
    sampled = relax.op.image.grid_sample(x.expr, grid, "bicubic", align_corners=True)
    return net.term(sampled, x.value)


CASES = [
    (constant_part, "varies along the batch axis", Cause.BATCH_AXIS),
    (shift_by_channel, "differs between channels", Cause.FORM),
    (cubic_grid, "its method is bicubic", Cause.FORM),
    (lambda net, x: net.concat([x, x], 0), "batch axis", Cause.BATCH_AXIS),
    (lambda net, x: net.softmax(x, 0), "batch axis", Cause.BATCH_AXIS),
    (lambda net, x: net.slice(x, N=(-1, -9, -1)), "batch axis", Cause.BATCH_AXIS),
    (
        lambda net, x: net.transpose(net.reshape(x, 2, 60), [1, 0, 2]),
        "batch axis",
        Cause.BATCH_AXIS,
    ),
    (lambda net, x: net.add(x, net.floats((2, 6, 1, 1))), "batch axis", Cause.BATCH_AXIS),
    (
        lambda net, x: net.add(x, net.input(net.floats((1, 6, 4, 5)))),
        "batch axis",
        Cause.BATCH_AXIS,
    ),
    (
        lambda net, x: net.binary("left_shift", integers(net, x), net.clip(integers(net, x), 0, 3)),
        "not a constant",
        Cause.NOT_CONSTANT,
    ),
    (lambda net, x: net.cast(x, "float64"), "float64", Cause.DTYPE),
]


@pytest.mark.parametrize(("build", "reason", "cause"), CASES)
def test_declined_form(build, reason, cause):
    net = Net()
    y = build(net, net.features(6, 4, 5))
    model = ci8.compile(net.module(y), device="cpu")
    (declined,) = model.report.declined
    assert reason in declined.reason and declined.cause is cause
    assert model.report.convs_offloaded == model.report.regions == 1
    assert_meets_contract(model(*net.arrays), y.value, roundings=0)


def test_foreign_ops_on_one_input_do_not_cut_the_region():
    net = Net()
    mask = net.round_trip(net.asinh(net.relu(net.input(np.zeros((2, 6, 4, 5), np.float32)))), 2**-5)
    y = net.exact_conv(net.round_trip(net.add(net.features(6, 4, 5), mask), 2**-5), 3)
    model = ci8.compile(net.module(y), device="cpu")
    assert (model.report.convs_offloaded, model.report.regions) == (2, 1)
    np.testing.assert_array_equal(model(*net.arrays), y.value)
