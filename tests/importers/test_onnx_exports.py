"""The forms in which exporters write real networks: computed sizes, recurrences and selections."""

import numpy as np
import pytest
import tvm
from onnx.numpy_helper import from_array

import tvm_cudnn_int8 as ci8
from support.texts import assert_gives, by_onnxruntime, parse, random_inputs

pytestmark = pytest.mark.filterwarnings("ignore:TVM has no CUDA kernel")

NUMBERS = """int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 four = {4},
    int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2}, int64[1] at4 = {4},
    int64[1] rest = {-1}, int64[1] end = {9223372036854775807}, int64[2] two_two = {2, 2}"""


def text(inputs, body, constants="", outputs="y", opset=18, **weights):
    """`s` is the shape of `x`, `n` its batch, and `ns` that as a vector."""
    body = f"s = Shape(x)  n = Gather(s, zero)  ns = Unsqueeze(n, at0)  {body}"
    model = parse(opset, inputs, body, ", ".join(filter(None, (NUMBERS, constants))), outputs)
    random = np.random.default_rng(1)
    for name, shape in weights.items():
        model.graph.initializer.append(from_array(random.normal(0, 0.4, shape).astype("f4"), name))
    return model


def recurrence(op, settings, directions):
    """A CRNN's head, with the first state of zeros that PyTorch writes."""
    width = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * 4
    return text(
        "float[n,3,t] x",
        f"""c = Conv(x, k)  steps = Transpose<perm=[2,0,1]>(c)
        size = Concat<axis=0>(at{directions}, ns, at4)  first = ConstantOfShape(size)
        y, last = {op}<hidden_size=4{settings}>(steps, w, r, b, , first)""",
        outputs="y, last",
        k=(5, 3, 1),
        w=(directions, width, 5),
        r=(directions, width, 4),
        b=(directions, 2 * width),
    )


# As Ultralytics has it: each NonZero has a count of its own, and the rows are padded to a limit.
DETECTOR = text(
    "float[1,6,12] x",
    """c = Conv(x, k)  all = Transpose<perm=[0,2,1]>(c)  rows = Gather(all, zero)
    boxes = Slice(rows, at0, at4, at1)  scores = Gather<axis=1>(rows, four)
    none = Slice(rows, five, five, at1)  high = Greater(scores, least)
    a = NonZero(high)  at = Transpose(a)  good = GatherND(boxes, at)  extra = GatherND(none, at)
    b = NonZero(high)  bt = Transpose(b)  sure = GatherND(scores, bt)
    column = Unsqueeze(sure, at1)  shifted = Add(good, column)
    found = Concat<axis=-1>(shifted, column, extra)
    bs = Unsqueeze(shifted, at0)  ss = Unsqueeze(sure, first_two)
    picks = NonMaxSuppression(bs, ss, end, overlap)  which = Gather<axis=1>(picks, two)
    best = Slice(which, at0, at4)  kept = Gather(found, best)
    sizes = Shape<end=1>(kept)  lack = Sub(at4, sizes)  pads = Concat<axis=0>(at0, at0, lack, at0)
    padded = Pad(kept, pads)  one_image = Reshape(padded, whole)
    y = ScatterND(blank, place, one_image)""",
    """int64[1] five = {5}, float least = {0.0}, float[1] overlap = {0.1}, int64[1,1] place = {0},
    int64[2] first_two = {0, 1}, int64[3] whole = {1, 4, 5}""",
    k=(5, 6, 1),
    blank=(2, 4, 5),
)
# The mask's axes have names of their own, and the positions are cut to the sentence's length.
MASKED_ATTENTION = text(
    "int64[n,t] x, int64[m,u] mask",
    """words = Gather(table, x)  length = Slice(s, at1, at2)
    places = Slice(positions, at0, length)  e = Add(words, places)
    et = Transpose<perm=[0,2,1]>(e)  scores = MatMul(e, et)
    seen = Cast<to=9>(mask)  by_row = Unsqueeze(seen, at1)  masked = Where(by_row, scores, low)
    weights = Softmax(masked)  y = MatMul(weights, e)""",
    "float low = {-1e30}",
    table=(5, 4),
    positions=(8, 4),
)
NETWORKS = {
    "swin_windows": text(
        "float[n,4,4,2] x",
        """many = Mul(ns, at4)  size = Concat<axis=0>(many, at4, at2)  windows = Reshape(x, size)
        count = Shape<end=1>(windows)  images = Div(count, at4)
        apart = Concat<axis=0>(images, at4, rest, at2)  split = Reshape(windows, apart)
        masked = Add(split, mask)  y = Conv(masked, k)""",
        mask=(4, 4, 1),
        k=(3, 4, 1, 1),
    ),
    "batch_divided_in_float": text(
        "float[n,8] x",
        """size = Concat<axis=0>(rest, at2)  pairs = Reshape(x, size)  count = Shape<end=1>(pairs)
        f = Cast<to=1>(count)  q = Div(f, quarter)  images = Cast<to=7>(q)
        back = Concat<axis=0>(images, rest)  flat = Reshape(pairs, back)  y = MatMul(flat, k)""",
        "float quarter = {4.0}",
        k=(8, 3),
    ),
    "convnext_as_strided": text(
        "float[n,4] x",
        """flat = Reshape(x, rest)  rows = Range(zero, n, one)  starts = Mul(rows, four)
        column = Unsqueeze(starts, at1)  index = Add(column, offsets)  picked = Gather(flat, index)
        y = LayerNormalization(picked, gain)""",
        "int64[4] offsets = {0, 1, 2, 3}",
        gain=(4,),
    ),
    "class_token": text(
        "float[n,3,4] x",
        """size = Concat<axis=0>(ns, rest, rest)  rank = Shape(size)
        ones = ConstantOfShape<value=int64[1] {1}>(rank)  minus = Mul(ones, rest)
        same = Equal(size, minus)  wanted = Where(same, ones, size)  tokens = Expand(token, wanted)
        times = Concat<axis=0>(ns, at1, at1)  more = Tile(token, times)
        y = Concat<axis=1>(tokens, more, x)""",
        token=(1, 1, 4),
    ),
    "padded_to_whole_windows": text(
        "float[n,t] x",
        """t = Slice(s, at1, at2)  over = Mod(t, at4)  lack = Sub(at4, over)  some = Mod(lack, at4)
        pads = Concat<axis=0>(at0, at0, at0, some)  padded = Pad(x, pads)
        size = Concat<axis=0>(ns, rest, at4)  windows = Reshape(padded, size)
        w = MatMul(windows, k)  flat = Flatten(w)  y = Slice(flat, at0, t, at1)""",
        k=(4, 4),
    ),
    "sizes_as_values": text(
        "float[n,t] x",
        """t = Gather(s, one)  less = Sub(n, t)  half = Div(less, two)  count = Size(x)
        f = Cast<to=1>(t)  part = Mul(f, fraction)  low = Floor(part)  high = Ceil(part)
        y = Add(low, high)  backwards = Slice(x, rest, before, at1, back)""",
        "float fraction = {0.3}, int64[1] before = {-9223372036854775807}, int64[1] back = {-2}",
        outputs="y, half, count, backwards",
    ),
    "masked_attention": MASKED_ATTENTION,
    "detector": DETECTOR,
    "lstm": recurrence("LSTM", ', direction="bidirectional"', 2),
    "gru": recurrence("GRU", ', direction="bidirectional", linear_before_reset=1', 2),
    "gru_that_resets_first": recurrence("GRU", ', direction="reverse", clip=0.5', 1),
    "rnn": recurrence("RNN", ', direction="bidirectional", activations=["Relu", "Tanh"]', 2),
}


def check(model, device="cpu"):
    compiled = ci8.compile(model, device=device)
    for batch, length in (1, 8), (3, 5):
        feeds = random_inputs(model, n=batch, m=batch, t=length, u=length)
        assert_gives(compiled, feeds, by_onnxruntime(model, feeds))
    return compiled


@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_onnxruntime(name, device, capfd):
    check(NETWORKS[name], device)
    assert "Warning" not in capfd.readouterr().err  # of TVM's C++


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_only_loops_go_to_the_host_when_compiling_for_cuda(name, tmp_path, recwarn):
    ci8.compile(NETWORKS[name]).save(tmp_path / "model.so")
    loops = {"lstm": "lstm", "gru": "gru", "rnn": "rnn"}
    loop = loops.get(name.partition("_")[0])
    said = [str(w.message).partition(".")[0] for w in recwarn if w.category is UserWarning]
    assert said == ([f"TVM has no CUDA kernel for {loop}"] if loop else [])


@pytest.mark.filterwarnings("ignore::tvm_cudnn_int8.DeclinedWarning")  # the width is open
@pytest.mark.parametrize("name", ["lstm", "detector"])
def test_what_quantize_accepts_compiles(name):
    samples = np.random.default_rng(2).normal(size=(8, 6 if name == "detector" else 3, 12))
    model = ci8.quantize(NETWORKS[name], samples.astype("f4"))
    compiled, feeds = ci8.compile(model, device="cpu"), random_inputs(model)
    assert_gives(compiled, feeds, by_onnxruntime(model, feeds))


def test_detector_that_finds_nothing(device):
    feeds = {"x": np.zeros((1, 6, 12), np.float32)}
    (expected,) = by_onnxruntime(DETECTOR, feeds)
    assert not expected[0].any()
    assert_gives(ci8.compile(DETECTOR, device=device), feeds, [expected])


def test_sizes_that_must_agree_are_checked_by_each_call():
    compiled = ci8.compile(MASKED_ATTENTION, device="cpu")
    for sizes in {"t": 5, "u": 4}, {"t": 9, "u": 9}:  # a short mask; too few positions
        with pytest.raises(ValueError, match=f"input 'x' cannot have t {sizes['t']}"):
            compiled(**random_inputs(MASKED_ATTENTION, **sizes))


def test_anchors_from_constant_shapes_are_folded():
    model = text(
        "float[n,2,12,12] x",
        """c = Conv(x, k)  sizes = Shape(c)  h = Gather(sizes, two)  f = Cast<to=1>(h)
        steps = Range(start, f, step)  grid = Slice(sizes, at2, at4)  xs = Expand(steps, grid)
        ys = Transpose(xs)  x3 = Unsqueeze(xs, at0)  y3 = Unsqueeze(ys, at0)
        anchors = Concat<axis=0>(x3, y3)  strides = ConstantOfShape<value=float[1] {8}>(grid)
        scaled = Mul(anchors, strides)  y = Add(c, scaled)""",
        "float start = {0.5}, float step = {1.0}",
        k=(2, 2, 1, 1),
    )
    assert check(model).report.declined == ()


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_that_are_an_input(mode):
    body = f'y = Pad<mode="{mode}">(x, pads, fill)'
    model = text("float[n,5] x, int64[4] pads", body, "float fill = {7.0}", opset=19)
    compiled, x = ci8.compile(model, device="cpu"), np.arange(15, dtype="f4").reshape(3, 5)
    fill = {"constant_values": 7} if mode == "constant" else {}
    expected = np.pad(x[:, 1:], [(1, 2), (0, 2)], mode, **fill)
    np.testing.assert_array_equal(compiled(x, np.array([1, -1, 2, 2])), expected, strict=True)


@pytest.mark.parametrize("axes", ["at2", "given"])
def test_slices_whose_ends_are_inputs_broadcast_and_feed_layers(axes):
    model = text(
        "float[n,3,9] x, int64[1] last, int64[1] given",
        f"""c = Conv(x, k)  part = Slice(c, at1, last, {axes})  more = Add(part, bias)
        y = Softmax(more)"""
        + "  z = Conv(more, k)" * (axes == "at2"),
        outputs="y, z" if axes == "at2" else "y",
        k=(3, 3, 1),
        bias=(3, 1),
    )
    compiled = ci8.compile(model, device="cpu")
    for last in 2, 5, -1, 99:
        feeds = random_inputs(model) | {"last": np.array([last]), "given": np.array([-1])}
        assert_gives(compiled, feeds, by_onnxruntime(model, feeds))
    assert ci8.compile(model).report.convs_offloaded


def test_a_node_that_tvm_cannot_compile_goes_to_onnxruntime_at_open_sizes(monkeypatch):
    compile_module = tvm.compile

    def without_asinh(mod, target):
        if "R.asinh" in mod["main"].script():
            raise RuntimeError("no kernel")
        return compile_module(mod, target)

    monkeypatch.setattr(tvm, "compile", without_asinh)
    model = text("float[n,3,t] x", "c = Conv(x, k)  y = Asinh(c)", k=(3, 3, 2))
    with pytest.warns(UserWarning, match="onnxruntime runs Asinh"):
        compiled = ci8.compile(model, device="cpu")
    feeds = random_inputs(model, t=7)
    assert compiled.report.convs_offloaded == 1
    assert_gives(compiled, feeds, by_onnxruntime(model, feeds))


@pytest.mark.parametrize("centered", [0, 1])
def test_suppression_with_limits_that_are_inputs(centered):
    model = text(
        "float[n,t,4] x, float[n,2,t] scores, int64[1] most, float[1] overlap, float[1] least",
        f"y = NonMaxSuppression<center_point_box={centered}>(x, scores, most, overlap, least)",
    )
    compiled = ci8.compile(model, device="cpu")
    for boxes, most, least in (40, 99, -9), (40, 3, 0.5), (40, 0, 0), (40, 5, 9), (0, 5, 0):
        feeds = random_inputs(model, t=boxes)
        feeds |= {"most": np.int64([most]), "least": np.float32([least])}
        feeds |= {"overlap": np.float32([0.2]), "x": abs(feeds["x"]) if centered else feeds["x"]}
        assert_gives(compiled, feeds, by_onnxruntime(model, feeds))


def test_lstm_with_lengths_peepholes_and_kerass_gates():
    model = text(
        "float[t,n,3] x, int32[n] lengths, float[2,n,4] state, float[2,n,4] cell",
        """y, last, memory = LSTM<hidden_size=4, direction="bidirectional",
            activations=["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "LeakyRelu", "Tanh"],
            activation_alpha=[0.3, 0.1], activation_beta=[0.4]
        >(x, w, r, , lengths, state, cell, p)""",
        outputs="y, last, memory",
        w=(2, 16, 3),
        r=(2, 16, 4),
        p=(2, 12),
    )
    feeds = random_inputs(model, t=5) | {"lengths": np.int32([5, 0, 2])}
    assert_gives(ci8.compile(model, device="cpu"), feeds, by_onnxruntime(model, feeds))
