"""Attention becomes one layer however it is spelled, and what only resembles it stays right."""

import numpy as np
import onnx
import onnxruntime
import pytest
from tvm import relax

from support.attention import LOWEST, assert_within_bound, softmax
from support.net import Net
from support.running import assert_tactic_ran, compile_for, ops_of, reference_and_gpu, run

TOKENS, STEP = 6, 1 / 64
_RANDOM = np.random.default_rng(0)
CONSTANTS = {
    "step": np.float32(STEP),
    "third": np.float32(1 / 3),
    "three": np.float32(3),
    "zero": np.float32(0),
    "large": np.float32(-1e4),
    "small": np.float32(-2),
    "lowest": LOWEST,
    "infinite": np.float32(-np.inf),
    "bias": _RANDOM.normal(size=(4, TOKENS, TOKENS)).astype(np.float32),
    "window_bias": _RANDOM.normal(size=(2, 1, TOKENS, TOKENS)).astype(np.float32),
    "causal": np.tri(TOKENS, dtype=bool),
    "heads": np.array([0, TOKENS, 4, 8]),
    "tokens": np.array([0, TOKENS, 32]),
    "windows": np.array([-1, 2, 2, TOKENS, TOKENS]),
    "square": np.array([-1, 4, TOKENS, TOKENS]),
    "stacked": np.array([-1, TOKENS, TOKENS]),
    "stacked_values": np.array([-1, TOKENS, 8]),
    "by_head": np.array([-1, 4, TOKENS, 8]),
    "learned": _RANDOM.normal(size=(1, 4, TOKENS, 8)).astype(np.float32),
    "one": np.array([1]),
    "zeros": np.array([0]),
    "middle": np.array([1, 2]),
}
# q, k and v are [batch, heads, tokens, depth], and `seen` is [batch, 1, 1, tokens].
_OPERANDS = "".join(
    f"{x}1 = DequantizeLinear({x}0, step)\n{x}2 = Reshape({x}1, heads)\n"
    f"{x} = Transpose<perm=[0,2,1,3]>({x}2)\n"
    for x in "qkv"
)
_SCORES = "s = MatMul(q, kt)\n"
_REST = "\np = Softmax(t)\no = MatMul(p, v)"
_GUARDED = "\np = Softmax(t)\nn = IsNaN(p)\ng = Where(n, zero, p)\no = MatMul(g, v)"

FUSED = {
    "scaled scores": _SCORES + "t = Div(s, three)" + _REST,
    "a scale on each": "a = Mul(q, third)\nb = Mul(third, kt)\nt = MatMul(a, b)" + _GUARDED,
    "a scale before the heads": "a = Mul(q1, third)\nb = Reshape(a, heads)\n"
    "c = Transpose<perm=[0,2,1,3]>(b)\nt = MatMul(c, kt)" + _REST,
    "a scaled bias": _SCORES + "a = Sub(s, bias)\nt = Mul(a, third)" + _REST,
    "a window's mask": _SCORES + "a = Add(bias, s)\nb = Reshape(a, windows)\n"
    "c = Add(b, window_bias)\nt = Reshape(c, square)" + _REST,
    "stacked heads": _SCORES + "t = Reshape(s, stacked)\np = Softmax(t)\n"
    "w = Reshape(v, stacked_values)\na = MatMul(p, w)\no = Reshape(a, by_head)",
    "a softmax of rows": _SCORES + "r = Flatten<axis=3>(s)\nf = Softmax(r)\n"
    "p = Reshape(f, square)\no = MatMul(p, v)",
    "an added mask": _SCORES + "m = Where(seen, zero, lowest)\nt = Add(s, m)" + _REST,
    "an infinite mask": _SCORES + "m = Where(seen, zero, infinite)\nt = Add(s, m)" + _GUARDED,
    "a large fill": _SCORES + "a = Add(s, bias)\nt = Where(seen, a, large)" + _REST,
    "an infinite fill": _SCORES + "h = Not(seen)\nt = Where(h, infinite, s)" + _GUARDED,
    "a causal fill and a mask": _SCORES + "a = Where(causal, s, lowest)\n"
    "m = Where(seen, zero, lowest)\nt = Add(a, m)" + _REST,
    "transposed weights": _SCORES + "p = Softmax(s)\na = Transpose<perm=[0,1,3,2]>(p)\n"
    "b = Transpose<perm=[0,1,3,2]>(v)\nc = MatMul(b, a)\no = Transpose<perm=[0,1,3,2]>(c)",
    "keys on the left": "s = MatMul(q, kt)\na = Add(s, bias)\np = Softmax<axis=2>(a)\n"
    "b = Transpose<perm=[0,1,3,2]>(p)\no = MatMul(b, v)",
    "einsum": 's = Einsum<equation="bihd,bjhd->bhij">(q2, k2)\np = Softmax(s)\n'
    'o = Einsum<equation="bhij,bjhd->bhid">(p, v2)',
    "casts": _SCORES + "a = Cast<to=1>(s)\np = Softmax(a)\nb = Cast<to=10>(p)\n"
    "c = Cast<to=1>(b)\no = MatMul(c, v)",
    "the standard's op": "o = Attention(q, k, v)",
    "the standard's op, causal": "o = Attention<is_causal=1>(q, k, v)",
    "the standard's op, masked": "m = And(seen, causal)\no = Attention(q, k, v, m)",
}
NOT_FUSED = {
    "a softmax over the queries": _SCORES + "p = Softmax<axis=2>(s)\no = MatMul(p, v)",
    "a softmax of all scores": _SCORES + "r = Flatten<axis=2>(s)\nf = Softmax(r)\n"
    "p = Reshape(f, square)\no = MatMul(p, v)",
    "a log softmax": _SCORES + "p = LogSoftmax(s)\no = MatMul(p, v)",
    "a small fill": _SCORES + "t = Where(seen, s, small)" + _REST,
    "a bias after a large fill": _SCORES + "a = Where(seen, s, large)\nt = Add(a, bias)" + _REST,
    "two fills": _SCORES + "a = Where(causal, s, lowest)\nt = Where(seen, a, lowest)" + _REST,
    "rounded weights": _SCORES + "p = Softmax(s)\na = QuantizeLinear(p, step)\n"
    "b = DequantizeLinear(a, step)\no = MatMul(b, v)",
    "scaled weights": _SCORES + "p = Softmax(s)\na = Mul(p, bias)\no = MatMul(a, v)",
}


def model_of(body):
    inputs = ", ".join(f"int8[N, {TOKENS}, 32] {x}0" for x in "qkv")
    inputs += f", bool[N, {TOKENS}] mask" * ("seen" in body)
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 23]>
        attention ({inputs}) => (float[N, {TOKENS}, 32] y) {{
            {_OPERANDS} kt = Transpose<perm=[0,1,3,2]>(k)
            {"seen = Unsqueeze(mask, middle)" * ("seen" in body)}
            {body}
            merged = Transpose<perm=[0,2,1,3]>(o)
            y = Reshape(merged, tokens)
        }}"""
    )
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(CONSTANTS[name]), name)
        for name in sorted(used & set(CONSTANTS))
    )
    return model


def compared(backend, body):
    """The last image has every key hidden."""
    source, rng = model_of(body), np.random.default_rng(1)
    arrays = list(rng.integers(-128, 128, (3, 3, TOKENS, 32), np.int8))
    arrays += [np.arange(TOKENS) < np.array([[TOKENS], [2], [0]])] * ("seen" in body)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source.SerializeToString(), settings)
    feed = {port.name: array for port, array in zip(source.graph.input, arrays, strict=True)}
    model = compile_for(backend, source)
    assert (model.report.regions, model.report.declined) == (1, ())
    assert_within_bound(model(*arrays), session.run(None, feed)[0], 128 * STEP)
    if backend != "reference":
        assert_tactic_ran(model, backend)
    return model


@reference_and_gpu
@pytest.mark.parametrize("name", FUSED)
def test_each_spelling_is_one_int8_layer_with_no_copy(backend, name):
    model = compared(backend, FUSED[name])
    assert ops_of(model)[-1] == "attention"
    assert len(ops_of(model)) <= 1 + ("seen" in FUSED[name])  # a mask is made beforehand
    assert (model.report.int8_products, model.report.float_products) == (1, 0)


@reference_and_gpu
def test_the_standards_op_in_float16_whose_softmax_is_spelled_out(backend):
    casts = "".join(f"{x}h = Cast<to=10>({x})\n" for x in "qkv")
    model = compared(backend, casts + "a = Attention(qh, kh, vh)\no = Cast<to=1>(a)")
    assert "attention" in ops_of(model)
    assert (model.report.int8_products, model.report.float_products) == (0, 1)


@reference_and_gpu
@pytest.mark.parametrize(
    "body",
    [
        "t = MatMul(learned, kt)" + _REST,
        "n = Shape(q)\na = Expand(learned, n)\nt = MatMul(a, kt)" + _REST,
        "a = Transpose<perm=[0,1,3,2]>(learned)\nt = MatMul(q, a)" + _REST,
        _SCORES + "p = Softmax(s)\no = MatMul(p, learned)",
        "a = Slice(kt, zeros, one, one)\nb = Slice(v, zeros, one, one)\n"
        "t = MatMul(q, a)\np = Softmax(t)\no = MatMul(p, b)",
    ],
    ids=["queries", "expanded queries", "keys", "values", "one head of keys"],
)
def test_operands_may_be_constant_or_shared(backend, body):
    assert ops_of(compared(backend, body)) == ["attention"]


@reference_and_gpu
def test_shifted_windows_take_no_copy(backend):
    net = Net(layout="NHWC", any_batch=True)
    x = net.features(16, 6, 6)

    def moved(x, shape, axes):
        return net.transpose(net.reshape(x, *shape), axes)

    def rolled(x, shift):
        for axis in (1, 2):
            x = net.concat(net.split(x, [shift], axis)[::-1], axis)
        return x

    # [batch, windows down, windows across, heads, tokens, depth]
    v = net.reshape(moved(rolled(x, 1), (2, 3, 2, 3, 2, 8), (0, 1, 3, 5, 2, 4, 6)), 2, 2, 2, 9, 8)
    weights = net.softmax(net.matmul(v, net.transpose(v, (0, 1, 2, 3, 5, 4))), -1)
    y = moved(net.matmul(weights, v), (2, 2, 2, 3, 3, 8), (0, 1, 4, 2, 5, 3, 6))
    y = net.add(rolled(net.reshape(y, 6, 6, 16), 5), x)
    model, (actual,) = run(backend, net, y)
    assert [op for op in ops_of(model) if op != "pointwise"] == ["conv", "attention"]
    assert_within_bound(actual, y.value, np.abs(v.value).max())


@reference_and_gpu
@pytest.mark.parametrize("name", NOT_FUSED)
def test_what_only_resembles_attention_runs_as_products(backend, name):
    assert ops_of(compared(backend, NOT_FUSED[name])).count("product") == 2


@reference_and_gpu
@pytest.mark.parametrize("causal", [None, "TopLeft", "BottomRight"])
def test_relax_attention(backend, causal):
    net = Net(any_batch=True)
    q, k, v, bias = (
        net.input(net.floats(shape, "float16"))
        for shape in ((2, 5, 3, 16), (2, 9, 3, 16), (2, 9, 3, 8), (2, 1, 5, 9))
    )
    scores = np.einsum("bihd,bjhd->bhij", q.value, k.value) / 4 + bias.value
    if causal:
        scores = np.where(np.tri(5, 9, 4 * (causal == "BottomRight")), scores, -np.inf)
    expected = np.einsum("bhij,bjhd->bihd", softmax(scores), v.value)
    call = relax.op.nn.attention(q.expr, k.expr, v.expr, bias.expr, causal_mask=causal)
    model, (actual,) = run(backend, net, net.term(call, expected))
    assert "attention" in ops_of(model)
    assert_within_bound(actual, expected, np.abs(v.value).max())
