"""ONNX's elementwise ops join the convolution before them, however the importer spells them."""

import numpy as np
import onnx.numpy_helper
import onnx.parser
import pytest

import tvm_cudnn_int8 as ci8
from support.running import ops_of
from support.texts import by_onnxruntime, parse

HEAD = """<ir_version: 10, opset_import: ["" : 20]>
g (float[n,4,5,6] x) => (float[n,3,5,6] y)
<float three = {3}, float[3,1,1] slopes = {0.1, -0.2, 0.3}, float s = {0.01}, uint8 top = {90}>
{ c = Conv(x, w) """
BODIES = {
    **{op: f"y = {op}(c)" for op in ("Celu", "Elu", "Gelu", "Mish", "Reciprocal", "Round", "Selu")},
    **{op: f"y = {op}(c)" for op in ("Shrink", "Softplus", "Softsign", "ThresholdedRelu")},
    "tanh form of Gelu": 'y = Gelu<approximate="tanh">(c)',
    "Mish in parts": "p = Softplus(c)  t = Tanh(p)  y = Mul(c, t)",
    "PRelu": "y = PRelu(c, slopes)",
    "Pow": "y = Pow(c, three)",
    "Max of tensors": "t = Tanh(c)  y = Max(t, c, slopes)",
    "Clip to a dequantized bound": "high = DequantizeLinear(top, s)  y = Clip(c, s, high)",
    "Cast to bool": "r = Relu(c)  b = Cast<to=9>(r)  y = Cast<to=1>(b)",
    "Cast to int32": "m = Mul(c, three)  i = Cast<to=6>(m)  y = Cast<to=1>(i)",
    "IsNaN and Where": "r = Sqrt(c)  bad = IsNaN(r)  y = Where(bad, three, r)",
    "Cast to int64": "m = Mul(c, three)  i = Cast<to=7>(m)  y = Cast<to=1>(i)",
}


@pytest.mark.parametrize("name", BODIES)
def test_op_joins_the_convolution(name):
    random = np.random.default_rng(0)
    source = onnx.parser.parse_model(HEAD + BODIES[name] + "}")
    weights = random.integers(-9, 9, (3, 4, 1, 1)).astype(np.float32) / 16
    source.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    x = random.integers(-64, 64, (2, 4, 5, 6)).astype(np.float32) / 32
    model = ci8.compile(source, device="cpu")
    assert model.report.declined == () and ops_of(model) == ["pointwise", "conv"]
    np.testing.assert_allclose(model(x), by_onnxruntime(source, {"x": x})[0], 2e-6, 1e-6)


def _selu(x):
    return 1.0507009873554805 * np.where(x < 0, 1.6732632423543772 * np.expm1(x), x)


EXACT = {
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Selu": _selu,
    "Tanh": np.tanh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Sinh": np.sinh,
    "Asinh": np.arcsinh,
    "Atanh": np.arctanh,
}


@pytest.mark.parametrize("source", ["Identity(x)", "MatMul(x, one)"], ids=["TVM", "engine"])
def test_small_results_are_kept(source):
    x = np.array([[-1e-3], [-1e-5], [-1e-8], [1e-8], [-1e-20], [-20], [30]], np.float32)
    body = f"c = {source} " + " ".join(f"{op}_ = {op}(c)" for op in EXACT)
    outputs = ", ".join(f"{op}_" for op in EXACT)
    model = ci8.compile(
        parse(20, "float[n,1] x", body, "float[1,1] one = {1}", outputs), device="cpu"
    )
    assert model.report.regions == ("MatMul" in source)
    for (op, exact), actual in zip(EXACT.items(), model(x), strict=True):
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(actual, exact(x.astype(np.float64)), 2e-6, err_msg=op)
