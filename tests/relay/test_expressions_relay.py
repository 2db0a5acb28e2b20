"""Elementwise expressions and masks, against stock TVM for llvm."""

import numpy as np
from building import assert_one_region, build, layers_of, module_of, random, run, run_stock, var_for
from tvm import relay


def test_gelu_prelu_and_masks_join_the_convolution(device):
    inputs = {
        "x": random((2, 16, 6, 6), "int8"),
        "flags": random((2, 1, 6, 6), "int8") > 0,
        "ids": random((2, 8, 1, 1), "int8").astype("int64"),
    }
    x, flags, ids = (var_for(*item) for item in inputs.items())
    weights = relay.const(random((8, 16, 1, 1), "int8", 1))
    sums = relay.nn.conv2d(x, weights, channels=8, kernel_size=1, out_dtype="int32")
    y = relay.cast(sums, "float32") * relay.const(2.0**-14)
    y = y * relay.const(0.5) * (relay.erf(y * relay.const(0.5**0.5)) + relay.const(1.0))
    y = relay.nn.prelu(y, relay.const(np.linspace(-1, 1, 8, dtype="float32")))
    keep = relay.logical_or(flags, relay.greater(ids, relay.const(0, "int64")))
    mod = module_of(relay.where(keep, y, relay.const(-9.0)), keep)
    lib = build(mod, device)
    assert_one_region(lib)
    (conv,) = (layer for layer in layers_of(lib) if layer["op"] == "conv")
    assert {"gelu", "prelu", "select"} <= set(conv["fused"])
    for actual, expected in zip(run(lib, inputs, device), run_stock(mod, inputs), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual * 1.0, expected * 1.0, 1e-6, 1e-6)
