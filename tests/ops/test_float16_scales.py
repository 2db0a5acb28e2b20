"""Q/DQ with float16 scales, as ModelOpt exports it, and a float16 stream beside int8 products."""

import numpy as np
import onnx.numpy_helper
import onnx.parser

from support.net import Net
from support.running import (
    assert_meets_contract,
    backends,
    check,
    compile_for,
    layers_of,
    operands_of,
    ops_of,
)
from support.texts import by_onnxruntime

BLOCK = """<ir_version: 10, opset_import: ["" : 19]>
block (float[2,16,9,9] x) => (int8[2,16,9,9] y) <int8 z = {{0}}> {{
    h = Cast<to={code}>(x)
    xq = QuantizeLinear(h, s, z)  xd = DequantizeLinear(xq, s, z)
    wq = QuantizeLinear<axis=0>(w, ws, wz)  wd = DequantizeLinear<axis=0>(wq, ws, wz)
    c = Conv<pads=[1,1,1,1]>(xd, wd, b)  sum = Add(c, xd)  r = Relu(sum)
    y = QuantizeLinear(r, t, z)
}}"""


def block(dtype):
    """The same numbers in either type."""
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(BLOCK.format(code=10 if dtype == "float16" else 1))
    floats = {
        "s": 0.0213,
        "t": 0.0371,
        "w": random.normal(0, 0.1, (16, 16, 3, 3)),
        "ws": random.uniform(0.002, 0.003, 16),
        "b": random.normal(0, 0.3, 16),
    }
    arrays = {name: np.asarray(x, np.float16).astype(dtype) for name, x in floats.items()}
    arrays["wz"] = np.zeros(16, np.int8)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in arrays.items())
    return model


@backends("wgmma")
def test_float16_scales_run_in_int8_as_precisely_as_float32_ones(backend):
    x = np.random.default_rng(1).normal(size=(2, 16, 9, 9)).astype(np.float16).astype(np.float32)
    model = compile_for(backend, block("float16"))
    assert model.report.declined == () and operands_of(model) == ["int8"]
    assert layers_of(model)[1]["fused"] == ["channel_affine", "add", "round"]
    (expected,) = by_onnxruntime(block("float32"), {"x": x})
    assert_meets_contract(model(x), expected)


@backends("wgmma")
def test_stream_between_casts_is_stored_once_as_float16(backend):
    net = Net()
    stream = net.features(32)
    for _ in range(3):
        branch = net.exact_conv(net.round_trip(stream, 2**-4), 32)
        stream = net.cast(net.cast(net.add(stream, branch), "float16"), "float32")
    model = check(backend, net, stream, roundings=0)
    assert ops_of(model) == ["pointwise", *["conv", "pointwise"] * 3, "conv"]
    assert not any("float32[" in layer["signature"] for layer in layers_of(model)[:-1])
