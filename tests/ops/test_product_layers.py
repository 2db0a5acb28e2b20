"""The attention and product layers, with each of their kernels, against numpy in float64."""

import numpy as np
import pytest

from support.attention import Case, assert_within_bound, random_operand, softmax
from support.programs import Layers, places_in
from support.running import backends
from tvm_cudnn_int8.graph.ir.layers import Product
from tvm_cudnn_int8.graph.ir.tensors import Tensor
from tvm_cudnn_int8.graph.ir.views import view_of

HALVES = ("float16",) * 3
CASES = {
    "a ragged last tile": Case(3, 197, 197, 64),
    "one query": Case(2, 1, 33, 32, result="float32"),
    "one key": Case(2, 20, 1, 16),
    "float16": Case(2, 70, 100, 64, dtypes=HALVES, result="float16"),
    "float16 with a mask": Case(2, 130, 200, 32, dtypes=HALVES, biases=("input key partly",)),
    "float16 in heads of 36": Case(4, 20, 150, 36, 6, dtypes=HALVES),
    "more float16 than fits": Case(1, 40, 900, 64, dtypes=HALVES),
    "deep float16": Case(
        1, 70, 77, 80, 112, dtypes=HALVES, biases=("input head infinite",), result="float32"
    ),
    "float32": Case(2, 9, 40, 10, 130, dtypes=("float32",) * 3, result="float32"),
    "zero points": Case(2, 40, 77, 48, 32, ("uint8", "int8", "uint8"), (100, -7, 140)),
    "mixed types": Case(2, 40, 24, 24, 40, ("int8", "uint8", "float16"), (5, 3, 0)),
    "bytes by float16": Case(1, 17, 50, 36, 20, ("float16", "uint8", "int8"), (0, 120, -9)),
    "heads of 36 channels": Case(4, 64, 64, 36, zero_points=(-3, 0, 0)),
    "odd sizes": Case(3, 5, 11, 7, 5, result="float16"),
    "tokens in the channels": Case(2, 48, 32, 32, transposed=True),
    "more keys than fit": Case(1, 90, 1100, 64, zero_points=(9, 0, 0), biases=("input key",)),
    "many queries": Case(1, 3000, 64, 32),
    "enough float16 for wgmma": Case(40, 197, 77, 48, dtypes=HALVES, biases=("input key",)),
    "deep": Case(1, 33, 70, 160, result="float32"),
    "sharp": Case(2, 64, 300, 32, sharpness=12, result="float32"),
    "a negative scale": Case(1, 20, 20, 32, sharpness=-1),
    "windows": Case(3, 49, 49, 32, windows=4, biases=("constant head", "constant window partly")),
    "rolled windows": Case(2, 16, 16, 32, windows=9, rolled=True, dtypes=HALVES),
    "three biases": Case(2, 30, 70, 32, biases=("constant head", "input key", "input head")),
    **{
        bias: Case(2, 35, 130, 32, biases=(bias,), result="float32")
        for source in ("constant head", "input key", "input head")
        for bias in (f"{source} lowest", f"{source} infinite")
    },
}


def assert_ran(layers, backend, op):
    tactics = [stage["tactic"] for stage in layers.stages if stage["op"] == op]
    assert tactics == ([] if backend == "reference" else [backend.partition("@")[0]])


@backends("attention", "attention_mma", "attention_mma@75")
@pytest.mark.parametrize("name", CASES)
def test_attention(backend, name):
    CASES[name].check(backend)
    if name != "float32":  # which tensor cores cannot multiply
        assert_ran(CASES[name].layers, backend, "attention")


def test_the_bound_fails_attention_that_drops_a_key():
    scores, values = np.random.default_rng(0).normal(size=(2, 197, 197))
    with pytest.raises(AssertionError):
        wrong = softmax(scores[:, 1:]) @ values[1:]
        assert_within_bound(wrong, softmax(scores) @ values, np.abs(values).max(), step=0.03)


def product_of(dtypes, zero_points, sizes, transposed):
    """The layers, and their result in float64."""
    rng, layers, views, values = np.random.default_rng(0), Layers(), [], []
    groups, rows, columns, depth = sizes
    for dtype, zero_point, lines, flip in zip(
        dtypes, zero_points, (rows, columns), transposed, strict=True
    ):
        shape = (groups * depth, lines) if flip else (groups * lines, depth)
        array, _ = random_operand(rng, (2, *shape), dtype, zero_point)
        tensor = layers.input(array)
        places = places_in(tensor).reshape(groups, -1, shape[1])
        places = places.swapaxes(1, 2) if flip else places
        views.append(view_of(tensor, places, zero_point))
        values.append(array.reshape(2, -1)[:, places] - np.float64(zero_point))
    output = Tensor("float32" if "float" in dtypes[0] else "int32", groups, rows, columns)
    layers.output(layers.add(Product(tuple(views)), output))
    return layers, (values[0] @ values[1].swapaxes(-1, -2)).reshape(2, -1, columns)


PRODUCTS = {
    "bytes": (("int8", "int8"), (0, 0), (3, 70, 130, 128), (False, False)),
    "zero points": (("uint8", "int8"), (7, -20), (2, 33, 64, 197), (False, True)),
    "unsigned": (("uint8", "uint8"), (128, 0), (1, 48, 5, 36), (True, False)),
    "float16": (("float16", "float16"), (0, 0), (2, 65, 48, 100), (False, True)),
    "both widths": (("float32", "float16"), (0, 0), (2, 7, 9, 11), (True, False)),
}


@backends("product", "product_mma", "product_mma@75")
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(backend, name):
    layers, expected = product_of(*PRODUCTS[name])
    (actual,) = layers.run(backend)
    slack = 1e-5 * np.abs(expected).max() if actual.dtype.kind == "f" else 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=slack)
    if name != "both widths":
        assert_ran(layers, backend, "product")


@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(old, marks=pytest.mark.slow) for old in (75, 80, 86))]
)
def test_the_kernels_compile(architecture):
    attention = (CASES[name].build(2) for name in ("three biases", "enough float16 for wgmma"))
    programs = *attention, product_of(*PRODUCTS["zero points"])[0]
    kernels = [one for program in programs for one in program.compile_kernels(architecture, 2)]
    assert any(one["knobs"].get("wgmma") for one in kernels) == (architecture == 90)
    tactics = {one["tactic"] for one in kernels}
    assert tactics >= {"attention", "attention_mma", "product", "product_mma"}
