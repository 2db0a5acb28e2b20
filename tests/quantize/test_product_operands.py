"""Products of two tensors get float16 operands, which tensor cores need, where that is safe."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import tvm_cudnn_int8 as ci8
from support.arena import program_of
from support.commands import relative_error
from support.running import ops_of
from support.texts import by_onnxruntime, parse

TOKENS = 12
# q, k and v are [batch, 2, tokens, 16].
HEADS = "".join(
    f"{x}0 = MatMul(x, w{x}) {x}1 = Reshape({x}0, heads) {x} = Transpose<perm=[0,2,1,3]>({x}1) "
    for x in "qkv"
)
MERGED = " m = Transpose<perm=[0,2,1,3]>(o)  j = Reshape(m, flat)  y = MatMul(j, wo)"
SCORES = " kt = Transpose<perm=[0,1,3,2]>(k2)  s = MatMul(q2, kt) "
ATTEND = " p = Softmax(s)  o = MatMul(p, v)"
LINEAR = """q2 = Relu(q)  k2 = Relu(k)  kt = Transpose<perm=[0,1,3,2]>(k2)
    sums = MatMul(kt, v)  o = MatMul(q2, sums)"""


def both(text):
    return " ".join(text.replace("#", x) for x in "qk")


FORMS = {
    "cosine": both("#n = ReduceL2<axes=[3]>(#)  #c = Clip(#n, floor)  #2 = Div(#, #c)")
    + SCORES
    + ATTEND,
    "rotary": both(
        """#a, #b = Split<axis=3>(#)  #m = Neg(#b)  #r = Concat<axis=3>(#m, #a)
        #c = Mul(#, cosines)  #s = Mul(#r, sines)  #2 = Add(#c, #s)"""
    )
    + SCORES
    + ATTEND,
    "capped scores": both("#2 = Identity(#)")
    + SCORES
    + "t = Tanh(s) p = Softmax(t) o = MatMul(p, v)",
    "linear": LINEAR,
    # As PyTorch's older exporter writes scaled_dot_product_attention. One layer makes all its
    # operands, so no epilogue can take the scale.
    "scaled by a size": "z = Shape<start=3>(v)  f = Cast<to=1>(z)  r = Sqrt(f) "
    + both("#2 = Div(v, r)")
    + SCORES
    + ATTEND,
}
LAYERS = {
    "cosine": ["normalize", "normalize", "attention"],
    "rotary": ["rearrange", "rearrange", "attention"],
    "scaled by a size": ["attention"],
}


def quantized(body, gain=1, inputs=""):
    """And its samples. It is near the float model."""
    original = parse(17, f"float[n,{TOKENS},32] x{inputs}", HEADS + body + MERGED)
    random = np.random.default_rng(0)
    arrays = {f"w{x}": random.normal(0, 0.1, (32, 32)).astype("f4") for x in "qkvo"}
    arrays |= {x: random.uniform(-1, 1, (TOKENS, 16)).astype("f4") for x in ("cosines", "sines")}
    arrays |= {"heads": np.array([0, TOKENS, 2, 16]), "flat": np.array([0, TOKENS, 32])}
    arrays |= {"floor": np.float32(1e-12), "one": np.array([1])}
    original.graph.initializer.extend(from_array(array, name) for name, array in arrays.items())
    samples = {"x": gain * random.normal(size=(8, TOKENS, 32)).astype("f4")}
    if inputs:
        samples["places"] = random.integers(0, 4, (8, 1, TOKENS, TOKENS))
    result = ci8.quantize(original, samples)
    model = ci8.compile(result, device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    assert relative_error(model(**samples), by_onnxruntime(original, samples)[0]) < 0.03
    return result, model


def operand_types(source):
    (region,) = program_of(source)[1]["regions"]
    return [
        [region["tensors"][view["tensor"]]["dtype"] for view in layer["views"]]
        for layer in region["layers"]
        if layer["op"] in ("product", "attention")
    ]


@pytest.mark.parametrize("form", FORMS)
def test_every_operand_is_float16(form):
    source, model = quantized(FORMS[form])
    assert {dtype for views in operand_types(source) for dtype in views} == {"float16"}
    if form in LAYERS:
        assert [op for op in ops_of(model) if op != "conv"] == ["pointwise", *LAYERS[form]]


def test_a_sum_over_tokens_keeps_room_for_more_of_them():
    source, _ = quantized(LINEAR, gain=20)
    assert operand_types(source) == [["float16", "float16"], ["float16", "float32"]]


def test_positions_stay_float32():
    source, _ = quantized(
        "f = Cast<to=1>(places)  o = MatMul(f, v)", 1, ", int64[n,1,12,12] places"
    )
    assert "float32" in operand_types(source)[0]
