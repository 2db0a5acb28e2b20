"""An open size may be 0, or make a tensor within the network empty."""

import numpy as np
import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.running import compile_for, reference_and_mma
from support.texts import by_onnxruntime, random_inputs

# Each has the sequences x and z, and ends in y.
NETWORKS = {
    "dense": "a = MatMul(x, w)  y = Relu(a)",
    "norm and softmax": "a = MatMul(x, w)  b = LayerNormalization(a, bias)  y = Softmax(b)",
    "two joined": "a = MatMul(x, w)  b = MatMul(z, w)  c = Concat<axis=1>(a, b)  y = MatMul(c, w)",
    "padded": "a = MatMul(x, w)  b = Pad(a, pads)  c = MatMul(b, w)  y = Add(c, bias)",
    "padded last": "a = MatMul(x, w)  y = Pad(a, pads, half)",
    "summed": """a = MatMul(x, w)  b = ReduceSum<keepdims=0>(a, one)
        c = MatMul(b, w)  y = Add(c, bias)""",
    "multiplied": """a = MatMul(x, w)  t = Transpose<perm=[0, 2, 1]>(a)
        p = MatMul(t, x)  y = Add(p, bias)""",
    "attended to": """q = MatMul(z, w)  k = MatMul(x, w)  t = Transpose<perm=[0, 2, 1]>(k)
        s = MatMul(q, t)  p = Softmax(s)  v = MatMul(p, x)  y = Add(v, q)""",
    "gated by its own mean": """a = MatMul(x, w)  m = ReduceMean(a, one)
        g = Sigmoid(m)  b = Mul(a, g)  c = Concat<axis=1>(b, z1)  y = MatMul(c, w)""",
    "without its last": "a = Slice(x, zero, last, one)  y = MatMul(a, w)",
}


def network(body):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 18]>
        net (float[n, length, 16] x, float[n, other, 16] z) => (y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}},
         float half = {{0.5}}, int64[6] pads = {{0, 1, 0, 0, 1, 0}}> {{ z1 = Relu(z)  {body} }}"""
    )
    random = np.random.default_rng(0)
    for name, shape in {"w": (16, 16), "bias": (16,)}.items():
        values = random.normal(0, 0.3, shape).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


@reference_and_mma
@pytest.mark.parametrize("name", NETWORKS)
def test_an_empty_sequence_gives_what_onnxruntime_gives(name, backend):
    model = network(NETWORKS[name])
    compiled = compile_for(backend, model)
    assert (compiled.report.regions, compiled.report.declined) == (1, ())
    for n, length, other in [(2, 0, 3), (2, 1, 0), (1, 0, 0), (2, 0, 3), (0, 2, 3), (2, 4, 3)]:
        feeds = random_inputs(model, n=n, length=length, other=other)
        actual, (wanted,) = compiled(**feeds), by_onnxruntime(model, feeds)
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4, err_msg=f"{n, length, other}")


@pytest.mark.parametrize("pick", ["ReduceMax(a, one)", "Gather<axis=1>(a, zero)"])
def test_a_result_that_has_no_value_is_refused(pick):
    model = network(f"a = MatMul(x, w)  b = {pick}  y = MatMul(b, w)")
    compiled = ci8.compile(model, device="cpu")
    with pytest.raises(ValueError, match=r"'x' cannot have length 0.*b has no value for an empty"):
        compiled(**random_inputs(model, length=0, other=2))


def test_the_mean_of_nothing_is_nan_as_in_numpy():
    model = network("a = MatMul(x, w)  b = ReduceMean(a, one)  y = MatMul(b, w)")
    result = ci8.compile(model, device="cpu")(**random_inputs(model, n=2, length=0, other=2))
    np.testing.assert_array_equal(result, np.full((2, 1, 16), np.nan, "f4"), strict=True)
