"""Relay's products of two tensors, against stock TVM."""

import numpy as np
import pytest
from building import build, layers_of, module_of, run, run_stock
from tvm import relay

RANDOM = np.random.default_rng(0)
SHAPES = {"q": (2, 5, 16), "k": (2, 7, 16), "v": (2, 7, 8)}
INPUTS = {name: RANDOM.integers(-128, 128, shape, "int8") for name, shape in SHAPES.items()}
Q, K, V = (relay.var(name, shape=shape, dtype="int8") for name, shape in SHAPES.items())


def compared(result, device, tolerance=0):
    mod = module_of(result)
    inputs = {var.name_hint: INPUTS[var.name_hint] for var in mod["main"].params}
    lib = build(mod, device)
    np.testing.assert_allclose(run(lib, inputs, device), run_stock(mod, inputs), 0, tolerance)
    return [layer["op"] for layer in layers_of(lib) if layer["op"] != "pointwise"]


@pytest.mark.parametrize("zero_points", [(0, 0), (3, -9)])
def test_a_quantized_batch_matmul_is_exact(device, zero_points):
    numbers = map(relay.const, (*zero_points, 0.1, 0.1))
    assert compared(relay.qnn.op.batch_matmul(Q, K, *numbers), device) == ["product"]


def test_attention_is_one_layer(device):
    q, k, v = (relay.qnn.op.dequantize(x, relay.const(1 / 64), relay.const(2)) for x in (Q, K, V))
    weights = relay.nn.softmax(relay.nn.batch_matmul(q, k) * relay.const(0.25))
    result = relay.nn.batch_matmul(weights, v, transpose_b=False)
    assert compared(result, device, 2e-3) == ["attention"]
