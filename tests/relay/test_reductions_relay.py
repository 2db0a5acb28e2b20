"""Reductions and norms join a region, and agree with stock TVM."""

import numpy as np
import pytest
import tvm
from building import assert_one_region, build, module_of, random, run, var_for
from tvm import relay

GAINS = [relay.const(random((16,), "float32", seed)) for seed in (1, 2)]
OPS = {
    "sum": lambda x: relay.sum(x, (1, 3)),
    "mean": lambda x: relay.mean(x, (0, 2), keepdims=True, exclude=True),
    "max": lambda x: relay.max(x, 1),
    "min": lambda x: relay.min(x, -1, keepdims=True),
    "argmax": lambda x: relay.argmax(x, 1),
    "std": lambda x: relay.std(x, 2, unbiased=True),
    "layer": lambda x: relay.nn.layer_norm(x, *GAINS, axis=1, center=False),
    "instance": lambda x: relay.nn.instance_norm(x, *GAINS, scale=False),
    "group": lambda x: relay.nn.group_norm(x, *GAINS, 4),
    "l2": lambda x: relay.nn.l2_normalize(x, 15.0, [1]),
    "lrn": lambda x: relay.nn.lrn(x, 5, alpha=0.1),
    "log_softmax": lambda x: relay.nn.log_softmax(x, 1),
    "adaptive": lambda x: relay.nn.adaptive_avg_pool2d(x, (4, 3)),
}


@pytest.mark.parametrize("name", OPS)
def test_after_a_convolution(name):
    data, weights = random((2, 8, 6, 7), "int8") // 16, random((16, 8, 1, 1), "int8") // 16
    sums = relay.nn.conv2d(
        var_for("x", data), relay.const(weights), kernel_size=(1, 1), out_dtype="int32"
    )
    mod = module_of(OPS[name](relay.cast(sums, "float32") * relay.const(2.0**-6)))
    lib = build(mod)
    assert_one_region(lib)
    # At level 3 TVM splits the channels for the CPU, and then reduces over the wrong axes.
    with tvm.transform.PassContext(opt_level=1, disabled_pass=["tir.CommonSubexprElimTIR"]):
        stock = relay.build(mod, "llvm")
    np.testing.assert_allclose(run(lib, {"x": data}), run(stock, {"x": data}), 1e-5, 1e-5)
