"""Functions, operators and selection, and the graphs of them that join one layer."""

import math

import numpy as np
import pytest
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.net import Net, Term
from support.running import (
    backends,
    check,
    check_all_exact,
    layers_of,
    ops_of,
    reference_and_mma,
    run,
)

erf = np.vectorize(math.erf)
ROOT = math.sqrt(2 / math.pi)
NUMPY = {
    "erf": erf,
    "rsqrt": lambda x: x**-0.5,
    "round": np.rint,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(ROOT * (x + 0.044715 * x**3))) / 2,
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
}


class Ops:
    """`Ops(net).power(x, 3)` is Relax's op and numpy's. Numbers and arrays become constants."""

    def __init__(self, net):
        self.net = net

    def __getattr__(self, name):
        def call(*operands):
            dtypes = [x.dtype for x in operands[name == "where" :] if isinstance(x, Term)]
            dtype = (*dtypes, "float32")[0]
            terms = [x if isinstance(x, Term) else self.constant(x, dtype) for x in operands]
            with np.errstate(all="ignore"):
                value = (NUMPY.get(name) or getattr(np, name))(*(term.value for term in terms))
            op = getattr(relax.op, name, None) or getattr(relax.op.nn, name)
            return self.net.term(op(*(term.expr for term in terms)), value.astype(np.float64))

        return call

    def constant(self, array, dtype):
        return Term(relax.const(np.asarray(array, dtype), dtype), np.asarray(array, dtype) * 1.0)


def sums(net, channels=21):
    """Exact floats from a convolution, mostly between -4 and 4."""
    return net.exact_conv(net.dequantize(net.input(net.bytes((2, 16, 9, 9))), 2**-6), channels)


def check_close(backend, net, outputs, tolerance=1e-6):
    model, results = run(backend, net, *outputs.values())
    for (name, output), result in zip(outputs.items(), results, strict=True):
        np.testing.assert_allclose(result, output.value, tolerance, tolerance, err_msg=name)
    return model


@reference_and_mma
def test_each_function(backend):
    net = Net()
    op, x = Ops(net), sums(net)
    small = op.multiply(x, 1 / 8)
    names = "abs sign floor ceil round trunc negative square sqrt rsqrt exp log erf softplus"
    outputs = {name: getattr(op, name)(x) for name in [*names.split(), "sin", "cos", "atan"]}
    outputs |= {name: getattr(op, name)(small) for name in ("tan", "asin", "acos", "sinh", "cosh")}
    check_close(backend, net, outputs)


@reference_and_mma
def test_gelu_is_within_a_millionth_everywhere(backend):
    net = Net()
    values = np.concatenate([np.linspace(-12, 12, 20_000), [-1e30, -1e4, 1e4, 1e30, np.inf]])
    x = net.input(values.astype(np.float32).reshape(1, 1, -1, 1))
    x = net.add(x, net.exact_conv(net.dequantize(net.input(np.zeros((1, 4, 1, 1), "int8")), 1), 1))
    _, results = run(backend, net, *(outputs := [Ops(net).gelu(x), Ops(net).gelu_tanh(x)]))
    for result, output in zip(results, outputs, strict=True):
        np.testing.assert_allclose(result, output.value, rtol=2e-7, atol=1e-6)


@reference_and_mma
@pytest.mark.parametrize(
    "name", ["subtract", "divide", "power", "minimum", "maximum", "less", "greater_equal", "equal"]
)
def test_operator_with_each_kind_of_operand_on_either_side(backend, name):
    net = Net()
    x = net.features(20, 5, 6, zero_point=3)
    others = {
        "number": 1.5,
        "by channel": net.random.integers(-8, 8, (20, 1, 1)) / 4,
        "by pixel": net.random.integers(-8, 8, (5, 6)) / 4,
        "floats": net.input(net.random.integers(-8, 8, (2, 1, 5, 6)).astype(np.float32) / 4),
        "bytes": net.dequantize(net.input(net.bytes((2, 20, 1, 1))), 2**-5, -7),
        "itself": net.add(net.multiply(x, 0.5), 0.25),
    }
    op = getattr(Ops(net), name)
    outputs = {f"x, {kind}": op(x, other) for kind, other in others.items()}
    outputs |= {f"{kind}, x": op(other, x) for kind, other in others.items()}
    check_close(backend, net, outputs, 2e-6)


def cubic(op, x, cube):
    return op.tanh(op.multiply(op.add(x, op.multiply(cube, 0.044715)), ROOT))


def one_plus_erf(op, x):
    return op.add(op.erf(op.divide(x, math.sqrt(2))), 1)


GELUS = {
    "torchscript": lambda op, x: op.multiply(op.multiply(x, one_plus_erf(op, x)), 0.5),
    "dynamo": lambda op, x: op.multiply(x, op.multiply(0.5, one_plus_erf(op, x))),
    "halved first": lambda op, x: op.multiply(op.multiply(x, 0.5), one_plus_erf(op, x)),
    "one op": lambda op, x: op.gelu(x),
    "tanh, by a power": lambda op, x: op.multiply(
        op.multiply(0.5, x), op.add(1, cubic(op, x, op.power(x, 3)))
    ),
    "tanh, by products": lambda op, x: op.multiply(
        0.5, op.multiply(x, op.add(1, cubic(op, x, op.multiply(x, op.multiply(x, x)))))
    ),
}


@backends("wgmma")
@pytest.mark.parametrize("name", GELUS)
def test_gelu_is_one_step_however_it_is_spelled(backend, name):
    net = Net()
    y = GELUS[name](Ops(net), net.conv_layer(net.quantized_input(2, 16, 9, 9), 21))
    model = check(backend, net, net.quantize(y, net.fitting_scale(y, 230), -107))
    step = "gelu_tanh" if "tanh" in name else "gelu"
    assert layers_of(model)[-1]["fused"] == ["channel_affine", step, "affine", "round"]


def slopes(op, x):
    alpha = op.constant(np.linspace(-0.5, 0.5, 21), "float32")
    value = np.where(x.value < 0, x.value * alpha.value[:, None, None], x.value)
    return op.net.term(relax.op.nn.prelu(x.expr, alpha.expr, 1), value)


GRAPHS = {
    "mish": lambda op, x: op.multiply(x, op.tanh(op.softplus(x))),
    "prelu": slopes,
    "elu": lambda op, x: op.where(op.less(x, 0), op.subtract(op.exp(x), 1), x),
    "softsign": lambda op, x: op.divide(x, op.add(op.abs(x), 1)),
    "cube": lambda op, x: op.multiply(op.multiply(x, x), x),
    "not quite gelu": lambda op, x: op.multiply(x, op.add(op.erf(x), 1.001)),
    "three branches": lambda op, x: op.add(
        op.multiply(op.sin(x), op.cos(x)), op.maximum(op.sigmoid(x), op.negative(x))
    ),
    "shared branch": lambda op, x: op.where(
        op.greater(y := op.tanh(x), 0.25), op.multiply(y, y), op.subtract(x, y)
    ),
}


@backends("cudnn", "wgmma")
@pytest.mark.parametrize("name", GRAPHS)
def test_graph_over_one_value_joins_the_convolution(backend, name):
    net = Net()
    model = check_close(backend, net, {name: GRAPHS[name](Ops(net), sums(net))}, 2e-6)
    assert ops_of(model) == ["pointwise", "conv"]


@reference_and_mma
@pytest.mark.parametrize("name", ["mish", "elu", "softsign", "three branches"])
def test_graph_over_a_byte_is_a_table(backend, name):
    net = Net()
    y = GRAPHS[name](Ops(net), net.features(zero_point=11))
    model = check(backend, net, net.quantize(y, net.fitting_scale(y)))
    assert layers_of(model)[-1]["fused"][-1] == "integer_lookup"


@reference_and_mma
@pytest.mark.parametrize("seed", range(6))
def test_random_graph(backend, seed):
    """Long enough to run out of steps. Every value is a small multiple of a power of two."""
    net = Net(seed)
    op, pick = Ops(net), net.random.choice
    values = [
        net.features(5, 3, 4, zero_point=seed),
        net.input(np.float32(net.bytes((2, 5, 1, 1)))),
    ]
    for _ in range(16):
        a, b, c = values[-1], pick(values), pick(values)
        if len(values) == 2:
            a = values[0]
        a, b = (a, b) if pick(2) else (b, a)
        name = pick(["add", "subtract", "minimum", "maximum", "where", "abs", "floor"])
        if name == "where":
            values.append(op.where(op.less(a, c), a, b))
        else:
            values.append(
                getattr(op, name)(*((a, b) if name not in ("abs", "floor") else [values[0]]))
            )
    check_all_exact(backend, net, values[-1], op.add(values[-2], values[-5]))


@reference_and_mma
def test_both_operands_broadcast(backend):
    net = Net(any_batch=True)
    op, rows = Ops(net), net.features(20, 5, 1, zero_point=3)
    columns = net.input(np.float32(net.bytes((2, 1, 1, 6))))
    plane = net.random.integers(-4, 4, (5, 6))
    outputs = (
        op.subtract(columns, rows),
        op.maximum(rows, plane),
        op.where(op.less(rows, 0), columns, 1),
    )
    check_all_exact(backend, net, *outputs)


@backends("fma")
def test_padded_channels_stay_finite_for_a_float_convolution(backend):
    net = Net()
    op = Ops(net)
    x = op.log(op.abs(net.input(net.floats((2, 5, 4, 4)))))
    check_close(backend, net, {"": net.conv(x, net.constant(net.floats((3, 5, 1, 1))))}, 1e-5)


@backends("fma")
def test_padded_channels_stay_finite_after_a_transposed_convolution(backend):
    net = Net()
    op, weights = Ops(net), net.constant(np.abs(net.floats((4, 5, 2, 2))))
    x = net.conv(op.exp(net.input(net.floats((2, 4, 3, 3)))), weights, stride=2, output_padding=0)
    y = net.conv(op.log(x), net.constant(net.floats((3, 5, 1, 1))))
    model = check_close(backend, net, {"": y}, 1e-5)
    assert [layer["op"] for layer in layers_of(model) if "log" in layer["fused"]] == ["gather"]


def test_division_before_a_floor_is_not_a_multiplication():
    net = Net()
    op = Ops(net)
    whole = op.multiply(net.features(scale=2**-5), 32 * 41)
    check_all_exact("reference", net, op.floor(op.divide(whole, 41)))
    x = net.add(net.input(np.float32(net.bytes((2, 20, 1, 1))) * 41), whole)
    check_all_exact("reference", net, op.floor(op.divide(x, 41)))


@reference_and_mma
def test_masks_of_each_type_and_constant(backend):
    net = Net(any_batch=True)
    op, x = Ops(net), net.features()
    flags = net.input(net.random.random((2, 20, 11, 14)) < 0.5)
    mask = net.input(net.random.integers(0, 2, (2, 1, 1, 14)))
    lowest = np.finfo(np.float32).min
    keep = net.cast(mask, "bool")
    stripes = op.constant(np.arange(11)[:, None] % 2, "bool")
    outputs = (
        op.where(flags, x, -np.inf),
        op.where(op.logical_not(keep), lowest, x),
        op.where(stripes, 0, x),
        op.where(op.logical_xor(op.logical_and(flags, keep), op.less(x, 0)), 2, -3),
        op.maximum(op.add(x, op.multiply(op.subtract(1, net.cast(mask, "float32")), lowest)), -9),
        op.add(x, np.where(np.arange(20) % 3, 0, -np.inf)[:, None, None]),
        op.logical_or(op.isinf(op.divide(1, x)), op.isnan(op.sqrt(x))),
        op.add(op.multiply(net.cast(op.greater(x, 0), "int64"), -5), mask),
    )
    check_all_exact(backend, net, *outputs)


@reference_and_mma
def test_argmax_gives_int64(backend):
    net = Net()
    x = net.features()
    classes = net.term(relax.op.argmax(x.expr, 1), x.value.argmax(1))
    assert classes.dtype == "int64"
    check_all_exact(backend, net, classes, Ops(net).equal(classes, 3))


@reference_and_mma
def test_integers_are_compared_and_combined_exactly(backend):
    net = Net()
    op = Ops(net)
    x = net.add(
        net.conv(net.input(net.bytes((2, 1, 9, 9))), net.constant(np.ones((3, 1, 1, 1), "int8"))),
        2**30,
    )
    other = net.input(net.bytes((2, 3, 9, 9)).astype(np.int32) + 2**30)
    small = net.cast(x, "int8")
    outputs = (
        op.less(x, other),
        op.equal(x, 2**30 + 1),
        op.where(op.greater(other, x), x, other),
        op.maximum(x, other),
        op.abs(op.negative(x)),
        net.binary("multiply", x, other),
        net.binary("bitwise_xor", x, other),
        net.binary("multiply", small, op.sign(small)),
    )
    check_all_exact(backend, net, *outputs)


@reference_and_mma
def test_int64_that_does_not_fit_never_passes_for_one_that_does(backend):
    net = Net()
    op, x = Ops(net), net.features(4, 1, 1, batch=1)
    given = net.input(np.int64([7, 2**32 + 7, -(2**32) + 7, 2**31 - 1000]).reshape(1, 4, 1, 1))
    wide = op.add(net.cast(op.greater(x, 99), "int64"), given)
    outputs = op.equal(wide, 7), net.cast(wide, "float32"), op.add(op.multiply(wide, 2), -9)
    scaled = op.add(op.multiply(x, 0), net.cast(net.slice(given, C=(-1, -9, -1)), "float32"))
    _, (equal, floats, integers, direct) = run(backend, net, *outputs, scaled)
    np.testing.assert_array_equal(direct, np.float32(scaled.value))
    assert equal.ravel().tolist() == [True, False, False, False]
    assert floats.ravel().tolist() == [7, np.inf, -np.inf, np.float32(2**31 - 1000)]
    assert integers.ravel().tolist() == [5, 2**31 - 1, 1 - 2**31, 2**31 - 1]


@pytest.mark.parametrize("architecture", [75, 90])
def test_each_kind_of_operand_and_port_compiles(architecture):
    net = Net()
    op, x = Ops(net), sums(net)
    ids = net.input(np.zeros((2, 1, 9, 9), np.int64))
    y = op.where(op.equal(ids, 1), GRAPHS["elu"](op, slopes(op, op.gelu(x))), -np.inf)
    outputs = op.power(y, net.cast(ids, "float32")), op.add(ids, 1)
    kernels = ci8.compile(net.module(*outputs))._query("compile_kernels", 2, architecture, 1)
    assert any("select" in k["signature"] and k["tactic"] == "mma" for k in kernels)
