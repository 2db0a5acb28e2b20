"""Convolutions on [batch * frames, ...], as networks for video and for patches have them."""

import numpy as np
import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.running import compile_for, layers_of, reference_and_mma
from support.texts import by_onnxruntime, random_inputs

WINDOWS = {
    "same": (3, "pads=[1, 1, 1, 1]"),
    "valid": (3, "pads=[0, 0, 0, 0]"),
    "strided": (7, "pads=[3, 3, 3, 3], strides=[4, 4]"),
    "padded below": (3, "pads=[0, 0, 1, 1], strides=[2, 2]"),
    "padded above": (2, "pads=[1, 0, 0, 0], strides=[3, 1]"),
    "dilated": (3, "pads=[2, 2, 2, 2], dilations=[2, 2]"),
    "full": (3, "pads=[2, 2, 2, 2]"),
    "skipping rows": (1, "strides=[3, 3]"),
}


def video_net(size, settings):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> net (float[n, 3, 4, 10, 9] x) => (y)
        <int64[4] frames = {{-1, 4, 10, 9}}, int64[3] clips = {{-1, 3, 8}}, int64[1] one = {{1}}> {{
            f = Reshape(x, frames)  a = Conv<{settings}>(f, first)  r = Relu(a)
            b = Conv<pads=[1, 1, 1, 1]>(r, second)  s = Mul(b, b)  m = GlobalAveragePool(s)
            y = Reshape(m, clips)
        }}"""
    )
    random = np.random.default_rng(0)
    for name, shape in {"first": (16, 4, size, size), "second": (8, 16, 3, 3)}.items():
        weights = random.normal(0, 0.2, shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


@pytest.mark.parametrize("name", WINDOWS)
def test_frames_do_not_see_each_other(name):
    model = video_net(*WINDOWS[name])
    compiled, feeds = ci8.compile(model, device="cpu"), random_inputs(model, n=2)
    assert (compiled.report.regions, compiled.report.declined) == (1, ())
    np.testing.assert_allclose(compiled(**feeds), by_onnxruntime(model, feeds)[0], 1e-4, 1e-5)


@reference_and_mma
def test_they_run_in_int8(backend):
    model = video_net(*WINDOWS["same"])
    feeds = random_inputs(model, n=4)
    quantized = ci8.quantize(model, [feeds])
    compiled = compile_for(backend, quantized)
    assert (compiled.report.int8_products, compiled.report.declined) == (2, ())
    assert len(layers_of(compiled)) <= 8
    np.testing.assert_allclose(compiled(**feeds), by_onnxruntime(quantized, feeds)[0], 5e-3)
