"""ONNX's norms and reductions join the region before them, and agree with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tvm_cudnn_int8 as ci8
from support.running import ops_of

RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "w": RANDOM.normal(0, 0.5, (8, 4, 1, 1)),
    **{name: RANDOM.normal(size=8) for name in ("gain", "bias")},
    **{name: RANDOM.normal(size=6) for name in ("row_gain", "row_bias")},
    "ones": np.ones(2),
    "zeros": np.zeros(2),
    "one": np.array([1]),
    "rows": np.array([2, 3]),
    "groups": np.array([0, 2, -1]),
    "image": np.array([-1, 8, 5, 6]),
    "windows": np.array([-1, 20, 6]),
}
# From x, which is [batch, 8, 5, 6], and with the layers that reduce.
FORMS = {
    "instance": ("y = InstanceNormalization(x, gain, bias)", ["normalize"]),
    "group": ("y = GroupNormalization<num_groups=2>(x, gain, bias)", ["normalize"]),
    "group by reshapes": (
        "a = Reshape(x, groups) b = InstanceNormalization(a, ones, zeros) y = Reshape(b, image)",
        ["normalize"],
    ),
    "batch in the middle": (
        "a = Transpose<perm=[2, 1, 0, 3]>(x) b = LayerNormalization(a, row_gain, row_bias)"
        " y = Transpose<perm=[2, 1, 0, 3]>(b)",
        ["normalize"],
    ),
    "windows": (
        "a = Reshape(x, windows) b = LayerNormalization(a, row_gain) y = Reshape(b, image)",
        ["normalize"],
    ),
    "rms": ("y = RMSNormalization(x, row_gain)", ["normalize"]),
    "lp": ("y = LpNormalization<axis=1>(x)", ["reduce"]),
    "response": ("y = LRN<size=3, alpha=0.5>(x)", ["average_pool"]),
    "length": ("y = ReduceL2(x, rows)", ["reduce"]),
    "maximum": ("y = ReduceMax<keepdims=0>(x, one)", ["reduce"]),
    "minimum": ("y = ReduceMin(x, rows)", ["reduce"]),
    "index": ("a = ArgMax<axis=1>(x) y = Cast<to={code}>(a)", ["reduce"]),
    "log softmax": ("y = LogSoftmax<axis=1>(x)", ["reduce"] * 3),
}


def model_of(body, dtype, batch):
    name, code = {"float32": ("float", 1), "float16": ("float16", 10)}[dtype]
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 23]>
        main ({name}[{batch}, 4, 5, 6] input) => (y) {{
            x = Conv(input, w) {body.format(code=code)}
        }}"""
    )
    for key, array in CONSTANTS.items():
        if key in body or key == "w":
            # Both types get the numbers of the narrower one.
            array = array.astype("float16").astype(dtype) if array.dtype.kind == "f" else array
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, key))
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize(("dtype", "batch"), [("float32", "N"), ("float16", 1)])
@pytest.mark.parametrize("name", FORMS)
def test_after_a_convolution(name, dtype, batch):
    body, wanted = FORMS[name]
    x = np.random.default_rng(1).normal(size=(3 if batch == "N" else 1, 4, 5, 6)).astype(dtype)
    model = ci8.compile(model_of(body, dtype, batch), device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    assert [op for op in ops_of(model) if op in ("normalize", "reduce", "average_pool")] == wanted
    peer = onnxruntime.InferenceSession(model_of(body, "float32", batch).SerializeToString())
    (expected,) = peer.run(None, {"input": x.astype("float32")})
    tolerance = 1e-5 if dtype == "float32" else 5e-3
    np.testing.assert_allclose(model(x), expected, tolerance, tolerance)
