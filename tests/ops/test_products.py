"""Products of two tensors, from Relax, against numpy in float64."""

import numpy as np
import pytest
from tvm import relax

from support.net import Net
from support.running import check, check_exact, compile_for, ops_of, reference_and_gpu
from tvm_cudnn_int8._reasons import Cause


def quantized(net, shape, zero_point=0, dtype="int8"):
    return net.dequantize(net.input(net.bytes(shape, dtype)), 0.013, zero_point)


def matmul(net, left, right, dtype=None):
    return net.term(relax.op.matmul(left.expr, right.expr, dtype), left.value @ right.value)


def einsum(net, equation, *operands):
    product = relax.op.einsum([operand.expr for operand in operands], equation)
    return net.term(product, np.einsum(equation, *(operand.value for operand in operands)))


def counts(model):
    return model.report.int8_products, model.report.float_products


@reference_and_gpu
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 5, 20), (2, 3, 20, 7)),
        ((2, 3, 5, 20), (2, 1, 20, 7)),
        ((2, 1, 4, 5, 8), (2, 3, 1, 8, 6)),
        ((2, 1, 9), (2, 9, 1)),
    ],
)
def test_dequantized_bytes_multiply_in_int8(backend, shapes):
    net = Net(any_batch=True)
    left, right = quantized(net, shapes[0], 130, "uint8"), quantized(net, shapes[1], -4)
    assert counts(
        check(backend, net, net.round_trip(matmul(net, left, right), 1.37), step=1.37)
    ) == (1, 0)


@reference_and_gpu
@pytest.mark.parametrize("by_row", [False, True])
def test_a_quantized_constant_on_the_left(backend, by_row):
    net = Net(any_batch=True)
    scale = net.random.uniform(0.01, 0.02, 6 if by_row else ())
    weights = net.dequantize(net.constant(net.bytes((6, 10), "uint8")), scale, 120, axis=0)
    product = matmul(net, weights, quantized(net, (2, 10, 33)))
    assert counts(check(backend, net, product, roundings=0)) == (1, 0)


@reference_and_gpu
@pytest.mark.parametrize("shape", [(3, 8, 5), (1, 3, 8, 5), (8,)])
def test_a_float_constant_that_is_no_matrix(backend, shape):
    net = Net(any_batch=True)
    product = matmul(net, quantized(net, (2, 3, 4, 8), 5), net.constant(net.floats(shape)))
    assert counts(check(backend, net, product, roundings=0)) == (0, 1)


@reference_and_gpu
def test_float16_sums_in_float32(backend):
    net = Net()
    left, right = (net.input(net.floats(shape, "float16")) for shape in ((2, 9, 300), (2, 300, 4)))
    check(backend, net, matmul(net, left, right, "float32"), roundings=0)


@reference_and_gpu
def test_integers_are_exact(backend):
    net = Net()
    left, right = net.input(net.bytes((2, 5, 700), "uint8")), net.input(net.bytes((2, 700, 3)))
    shifted = net.binary("subtract", net.cast(left, "int32"), 200)
    check_exact(backend, net, matmul(net, shifted, net.cast(right, "int32")))


def test_bytes_whose_sums_could_overflow_multiply_in_float():
    net = Net()
    left, right = (
        net.dequantize(net.input(np.full(shape, 255, "uint8")), 1.0)
        for shape in ((1, 1, 34000), (1, 34000, 1))
    )
    assert counts(check("reference", net, matmul(net, left, right), roundings=0)) == (0, 1)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqc,bchw->bqhw", ((2, 5, 8), (2, 8, 3, 4))),
        ("bihd,bjhd->bhij", ((2, 5, 3, 8), (2, 6, 3, 8))),
        ("bc,bd->bdc", ((2, 5), (2, 3))),
        ("bxy,bxy->b", ((2, 5, 3), (2, 5, 3))),
        ("bij,bkl->bik", ((2, 5, 3), (2, 4, 6))),
        ("...ik,...jk->...ji", ((2, 3, 5, 8), (2, 3, 4, 8))),
    ],
)
def test_einsum(equation, shapes):
    net = Net(any_batch=True)
    product = einsum(net, equation, *(quantized(net, shape, 3) for shape in shapes))
    assert ops_of(check("reference", net, product, roundings=0)).count("product") == 1


@pytest.mark.parametrize(
    ("equation", "constant", "cause"),
    [
        ("bij,bjk->ik", False, Cause.BATCH_AXIS),
        ("aij,bjk->abik", False, Cause.BATCH_AXIS),
        ("bij,bjk->bik", True, Cause.BATCH_AXIS),
        ("bii,bik->bk", False, Cause.FORM),
    ],
)
def test_what_mixes_images_or_takes_a_diagonal_is_left_to_tvm(equation, constant, cause):
    net = Net()
    left, right = net.input(net.floats((2, 4, 4))), net.floats((2, 4, 4))
    product = einsum(net, equation, left, (net.constant if constant else net.input)(right))
    model = compile_for("reference", net.module(product))
    assert [node.cause for node in model.report.declined] == [cause]
    np.testing.assert_allclose(model(*net.arrays), product.value, atol=1e-5)
