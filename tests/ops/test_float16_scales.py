"""Q/DQ with float16 scales, as ModelOpt exports it, and a float16 stream beside int8 products."""

import numpy as np
import onnx.numpy_helper
import onnx.parser
import pytest
from tvm import relax

import tvm_cudnn_int8 as ci8
from support.net import Net
from support.running import (
    assert_meets_contract,
    backends,
    check,
    compile_for,
    dtypes_of,
    layers_of,
    operands_of,
    ops_of,
    stages_of,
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
    assert "float32" not in dtypes_of(layers_of(model)[1:-1])


def dual_net(first, channels, height):
    """A stream that is read both as it is and quantized, with a scale for each channel."""
    net = Net(layout="NHWC")
    x = net.exact_conv(net.features(32, height, 9), channels)
    if first == "normalize":
        ones = relax.const(np.ones(channels, np.float32))
        root = np.sqrt(np.mean(x.value**2, -1, keepdims=True) + 1e-5)
        x = net.term(relax.op.nn.rms_norm(x.expr, ones, -1, 1e-5), x.value / root)
    stream = net.cast(net.cast(x, "float16"), "float32")
    scaled = net.multiply(stream, 2.0 ** net.random.integers(-1, 2, channels))
    y = net.add(net.exact_conv(net.round_trip(scaled, 2**-4, 5), channels), stream)
    return net, y


DUALS = [("conv", 40, 3), ("conv", 96, 700), ("normalize", 40, 3), ("normalize", 768, 20)]


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "channels", "height"), DUALS)
def test_one_kernel_writes_the_stream_and_its_int8_form(first, channels, height):
    net, y = dual_net(first, channels, height)
    model = compile_for("dual", net.module(y))
    results = [model(*net.arrays) for _ in range(2)]
    (stage,) = (stage for stage in stages_of(model) if stage["tactic"] == "dual")
    assert stage["op"] == first
    assert not any(c["rejection"].startswith("failed") for c in stage["candidates"])
    for result in results:
        if first == "conv":
            assert_meets_contract(result, y.value, roundings=0)
        else:  # a norm's last bit may flip a float16 rounding, and rarely an int8 one after it
            assert (np.abs(result - y.value) > 4e-3).any(-1).mean() <= 0.02


@pytest.mark.parametrize("first", ["conv", "normalize"])
def test_kernels_with_two_outputs_compile(first):
    net, y = dual_net(first, 40, 3)
    kernels = ci8.compile(net.module(y))._query("compile_kernels", 2, 90, 1)
    assert "dual" in {kernel["tactic"] for kernel in kernels}
