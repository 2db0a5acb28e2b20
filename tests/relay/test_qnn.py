"""`qnn` ops, against float64 by the arithmetic contract, and against stock TVM."""

import contextlib

import building
import convolving
import numpy as np
import pytest
from building import assert_one_region, build, module_of, random, run, run_stock, var_for
from tvm import relay
from tvm.relay.qnn import op as qnn

import tvm_cudnn_int8 as ci8

X = random((2, 16, 12, 12), "uint8")
W = random((16, 16, 3, 3), "int8")
BIAS = random((16,), "int32") >> 18


def f32(value):
    return relay.const(np.asarray(value, "float32"))


def i32(value):
    return relay.const(np.asarray(value, "int32"))


def exactly(scale):
    return np.asarray(scale, "float32").astype(float)


def layer(scales, rounding="None", zero_point=5, dtype="int8"):
    """A convolution as TFLite's importer gives it."""
    sums = qnn.conv2d(
        var_for("x", X), relay.const(W), i32(37), i32(0), f32(1), f32(scales), (3, 3), 16, padding=1
    )
    sums = relay.nn.bias_add(sums, i32(BIAS))
    ends = f32(scales), i32(0), f32(1), i32(zero_point)
    return qnn.requantize(sums, *ends, axis=1, rounding=rounding, out_dtype=dtype)


def passed_through(name, array):
    """A region needs a convolution, so this is one that changes nothing."""
    identity = relay.const(np.eye(16, dtype="int8")[:, :, None, None])
    sums = relay.nn.conv2d(
        var_for(name, array), identity, channels=16, kernel_size=1, out_dtype="int32"
    )
    return relay.cast(relay.clip(sums, -128, 127), "int8")


def assert_contract(actual, steps, zero_point):
    """One step off on at most 0.1% of the elements, ties aside."""
    limits = np.iinfo(actual.dtype)
    error = np.abs(actual - np.clip(np.rint(steps) + zero_point, limits.min, limits.max))
    assert error.max() <= 1
    assert (error[np.abs(steps % 1 - 0.5) > 1e-9] != 0).mean() <= 0.001
    assert len(np.unique(actual)) > 20


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -128), ("int8", 5), ("uint8", 100)])
def test_convolution_with_a_scale_for_each_channel(dtype, zero_point, device):
    scales = np.linspace(3e-4, 9e-4, 16)
    lib = build(module_of(layer(scales, zero_point=zero_point, dtype=dtype)), device)
    assert_one_region(lib)
    sums = convolving.conv2d(X - 37.0, W, padding=(1,) * 4) + BIAS[:, None, None]
    assert_contract(run(lib, {"x": X}, device), sums * exactly(scales)[:, None, None], zero_point)


@pytest.mark.parametrize("rounding", ["None", "TONEAREST"])
def test_powers_of_two_are_identical_to_stock_tvm(rounding):
    mod = module_of(layer(2.0 ** -(np.arange(16) % 4 + 8), rounding))
    lib = build(mod)
    assert_one_region(lib)
    np.testing.assert_array_equal(run(lib, {"x": X}), run_stock(mod, {"x": X}))


def test_without_fusion_the_strategy_gets_what_tvm_legalizes_it_to(device):
    mod = module_of(layer(2.0**-9))
    lib = build(mod, device, fusion=False)
    assert building.strategy_calls(lib, "conv2d") == ci8.relay.report(lib).convs_offloaded == 1
    np.testing.assert_array_equal(run(lib, {"x": X}, device), run_stock(mod, {"x": X}))


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("UPWARD", [1, 2, 3, 0, -1, -2]), ("TONEAREST", [1, 2, 3, -1, -2, -3])],
)
def test_ties(rounding, expected, device):
    x = np.resize(np.array([1, 3, 5, -1, -3, -5], "int8"), (1, 16, 1, 1))
    with qnn.requantize_config(rounding=rounding):
        y = qnn.requantize(passed_through("x", x), f32(1), i32(0), f32(2), i32(0))
        lib = build(module_of(y), device)
    assert_one_region(lib)
    assert run(lib, {"x": x}, device).ravel()[:6].tolist() == expected


def test_quantize_and_dequantize_around_a_float_convolution(device):
    image = (random((2, 16, 5, 5), "int8") / 16).astype("float32")  # half of them ties
    x = qnn.quantize(var_for("x", image), f32(2**-3), i32(3), out_dtype="int8")
    weights = qnn.dequantize(relay.const(W), f32(2.0 ** -(np.arange(16) % 3)), i32(0), axis=0)
    real = qnn.dequantize(x, f32(2**-3), i32(3))
    mod = module_of(relay.nn.conv2d(real, weights, channels=16, kernel_size=3))
    lib = build(mod, device)
    assert_one_region(lib)
    np.testing.assert_array_equal(run(lib, {"x": image}, device), run_stock(mod, {"x": image}))


def test_dense_with_both_zero_points(device):
    x, w = random((3, 40), "uint8"), random((10, 40), "uint8")
    y = qnn.dense(var_for("x", x), relay.const(w), i32(9), i32(128), f32(1), f32(1), 10)
    lib = build(module_of(y), device)
    assert_one_region(lib)
    np.testing.assert_array_equal(run(lib, {"x": x}, device), (x - 9.0) @ (w - 128.0).T)


def test_weights_whose_zero_point_takes_them_beyond_int8():
    w = random((16, 16, 1, 1), "uint8")
    y = qnn.conv2d(var_for("x", X), relay.const(w), i32(9), i32(100), f32(1), f32(1), (1, 1), 16)
    np.testing.assert_array_equal(
        run(build(module_of(y)), {"x": X}), convolving.conv2d(X - 9.0, w - 100.0)
    )


@pytest.mark.parametrize("fusion", [True, False])
def test_transposed_convolution(fusion):
    w, settings = random((16, 5, 2, 2), "int8"), {"strides": (2, 2), "padding": (0,) * 4}
    y = qnn.conv2d_transpose(
        var_for("x", X), relay.const(w), i32(37), i32(0), f32(1), f32(1), channels=5,
        kernel_size=(2, 2), **settings,
    )  # fmt: skip
    with pytest.warns(ci8.DeclinedWarning) if not fusion else contextlib.nullcontext():
        lib = build(module_of(y), fusion=fusion)
    assert ci8.relay.report(lib).convs_offloaded == fusion  # TVM legalizes this one to int16
    expected = convolving.conv2d_transpose(X - 37.0, w, **settings)
    np.testing.assert_array_equal(run(lib, {"x": X}), expected)


A, B = (random((2, 16, 12, 12), "int8", seed) for seed in (1, 2))
REAL_A, REAL_B = (A - 3.0) * exactly(0.031), (B + 7.0) * exactly(0.017)
OF_A, OF_B, OF_RESULT = (f32(0.031), i32(3)), (f32(0.017), i32(-7)), (f32(0.023), i32(-11))
OPS = {
    "add": (lambda a, b: qnn.add(a, b, *OF_A, *OF_B, *OF_RESULT), REAL_A + REAL_B),
    "subtract": (lambda a, b: qnn.subtract(a, b, *OF_A, *OF_B, *OF_RESULT), REAL_A - REAL_B),
    "mul": (lambda a, b: qnn.mul(a, b, *OF_A, *OF_B, *OF_RESULT), REAL_A * REAL_B),
    "concatenate": (
        lambda a, b: qnn.concatenate([a, b], *zip(OF_A, OF_B, strict=True), *OF_RESULT, axis=1),
        np.concatenate([REAL_A, REAL_B], 1),
    ),
    "sigmoid": (lambda a, _: qnn.sigmoid(a, *OF_A, *OF_RESULT), 1 / (1 + np.exp(-REAL_A))),
    "tanh": (lambda a, _: qnn.tanh(a, *OF_A, *OF_RESULT), np.tanh(REAL_A)),
    "hardswish": (
        lambda a, _: qnn.hardswish(a, *OF_A, *OF_RESULT),
        REAL_A * np.clip(REAL_A + 3, 0, 6) / 6,
    ),
    "leaky_relu": (
        lambda a, _: qnn.leaky_relu(a, 0.25, *OF_A, *OF_RESULT),
        np.maximum(REAL_A, REAL_A / 4),
    ),
    "softmax": (
        lambda a, _: qnn.softmax(a, *OF_A, *OF_RESULT, axis=1),
        np.exp(REAL_A) / np.exp(REAL_A).sum(1, keepdims=True),
    ),
    "avg_pool2d": (
        lambda a, _: qnn.avg_pool2d(
            a, *OF_A, *OF_RESULT, (2, 2), (2, 2), (0, 0), (1, 1), layout="NCHW"
        ),
        REAL_A.reshape(2, 16, 6, 2, 6, 2).mean((3, 5)),
    ),
}


@pytest.mark.parametrize("op", OPS)
def test_other_ops(op):
    make, real = OPS[op]
    mod = module_of(make(passed_through("a", A), passed_through("b", B)))
    lib = build(mod)
    assert_one_region(lib)
    inputs = dict(zip("ab", (A, B)[: len(mod["main"].params)], strict=False))
    assert_contract(run(lib, inputs), real / exactly(0.023), -11)


def test_an_op_that_we_could_take_only_in_part_is_left_whole():
    y = qnn.requantize(passed_through("a", A), *OF_A, *OF_RESULT, out_dtype="int32")
    lib = build(module_of(y))
    assert list(map(building.is_region, building.kernels_of(lib))) == [True, False]
    (declined,) = ci8.relay.report(lib).declined
    assert (declined.op, declined.reason) == ("qnn.requantize", "it quantizes to int32")
    np.testing.assert_array_equal(run(lib, {"a": A}), run_stock(module_of(y), {"a": A}))
