"""Models that take uint8 pixels, against the same models behind numpy's preprocessing."""

import functools
import json
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, command_runner
from support.models import onnx_model, run_onnxruntime, small_resnet
from support.running import layers_of, stages_of
from tvm_cudnn_int8.importers import import_model

FORMS = ["nhwc", "nchw", "nhwc_bgr", "nchw_bgr"]
OWN = {"mean": (0.3, 0.5, 0.6), "std": (0.2, 0.25, 0.4)}
# Every byte occurs in every channel.
RGB = np.random.default_rng(0).permuted(np.indices((3, 3, 1024))[2] % 256, axis=2)
RGB = RGB.reshape(3, 3, 32, 32).astype(np.uint8)


def normalized(rgb, mean, std, bgr=False):
    mean, std = (np.float32(values).reshape(-1, 1, 1) for values in (mean, std))
    return ((np.float32(rgb) / 255 - mean) / std)[:, :: -1 if bgr else 1]


def arranged(rgb, form):
    pixels = rgb[:, ::-1] if form.endswith("bgr") else rgb
    return pixels.transpose(0, 2, 3, 1) if form.startswith("nhwc") else pixels


def network(kind):
    """Its output keeps every pixel apart, so that no mean hides one that differs."""
    net, x = FloatNet(), "image"
    if kind == "channels last":
        x = net.op("Transpose", "planes", x, perm=[0, 3, 1, 2])
    size, stride = {"patches": (8, 8), "wide": (11, 4)}.get(kind, (7, 2))
    x = net.conv("first", x, 1 if kind == "grey" else 3, 32, size, strides=[stride] * 2)
    if kind == "patches":
        del net.nodes[-1].attribute[0]  # the padding
    x = net.op("Relu", "relu", x)
    if kind == "pooled":
        x = net.op("MaxPool", "pool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    shape = {"channels last": [32, 32, 3], "grey": [1, 32, 32]}.get(kind, [3, 32, 32])
    outputs = {net.conv("second", x, 32, 16): None}
    return onnx_model(net.nodes, {"image": ["n", *shape]}, outputs, net.constants)


def floats_for(kind, **settings):
    if kind == "grey":
        return normalized(RGB[:, :1], np.mean(settings["mean"]), np.mean(settings["std"]))
    floats = normalized(RGB, **settings)
    return floats.transpose(0, 2, 3, 1) if kind == "channels last" else floats


@functools.cache
def quantized(kind):
    float16 = ["first"] if kind == "float16" else []
    return ci8.quantize(network(kind), floats_for(kind, **OWN), float16=float16, **OWN)


def assert_first_kernel_reads_bytes(model, tactic):
    first = stages_of(model)[0]
    assert first["tactic"] == tactic and first["signature"].startswith("uint8"), first["signature"]
    assert "-> conv" in first["signature"]
    assert not [c for c in first["candidates"] if c["rejection"].startswith("failed")]


@pytest.mark.parametrize(
    ("kind", "form", "tactic"),
    [
        *(("pooled", form, "stem") for form in FORMS),
        *(("channels last", form, "stem") for form in FORMS),
        ("grey", "nhwc", "stem"),
        ("wide", "nhwc_bgr", "few_inputs"),
        ("float16", "nhwc", "few_inputs"),
        ("patches", "nhwc_bgr", None),
    ],
)
def test_the_same_bits_as_preprocessing_on_the_host(kind, form, tactic, device):
    with ci8.options(tactics=[tactic or "mma", "mma"]):
        plain = ci8.compile(quantized(kind), device=device)
    with ci8.options(tactics=[tactic or "mma"]):
        model = ci8.compile(quantized(kind), device=device, pixels=form)
    pixels = arranged(RGB[:, :1] if kind == "grey" else RGB, form)
    assert model.inputs == (("image", ("n", *pixels.shape[1:]), "uint8"),)
    np.testing.assert_array_equal(model(pixels), plain(floats_for(kind, **OWN)))
    assert model.report.declined == ()
    assert len(layers_of(model)) == len(layers_of(plain))
    if kind == "float16":  # it divides, which the tuner may find quicker in a kernel of its own
        return
    assert "divide" not in layers_of(model)[0]["signature"]  # one multiply-add does it
    if device == "cuda" and tactic:
        assert_first_kernel_reads_bytes(model, tactic)


@pytest.mark.parametrize("form", ["nhwc", "nchw_bgr"])
def test_the_same_bits_where_every_pixel_is_a_tie(form, device):
    """From -1 to 1 in 255 steps, each byte lands halfway between two levels."""
    net, half = FloatNet(), {"mean": 0.5, "std": 0.5}

    def dequantized(name, values, scale):
        return net.op("DequantizeLinear", name, values, scale, net.constant(0, np.int8))

    scale = net.constant(2 / 255)
    x = net.op("QuantizeLinear", "q", "image", scale, net.constant(0, np.int8))
    weights = net.constant(net.random.integers(-9, 9, (16, 3, 3, 3)), np.int8)
    y = net.op(
        "Conv", "y", dequantized("x", x, scale), dequantized("w", weights, net.constant(2**-4))
    )
    with ci8.options(tactics=["stem"]):
        plain = ci8.compile(net.model(y), device=device)
        model = ci8.compile(net.model(y), device=device, pixels=form, **half)
    np.testing.assert_array_equal(model(arranged(RGB, form)), plain(normalized(RGB, **half)))
    if device == "cuda":
        assert_first_kernel_reads_bytes(model, "stem")


@pytest.mark.parametrize("form", ["nhwc", "nhwc_bgr"])
def test_open_height_and_width(form):
    settings = {"device": "cpu", "input_shapes": {"image": ["n", 3, "height", "width"]}}
    plain = ci8.compile(quantized("pooled"), **settings)
    model = ci8.compile(quantized("pooled"), pixels=form, **settings)
    assert model.inputs[0].shape == ("n", "height", "width", 3)
    assert model.report.declined == () and len(layers_of(model)) == len(layers_of(plain))
    for rgb in (RGB, RGB[:, :, :21, :27]):
        np.testing.assert_array_equal(model(arranged(rgb, form)), plain(normalized(rgb, **OWN)))


@pytest.mark.parametrize("form", ["nhwc", "nhwc_bgr"])
def test_a_network_that_wants_blue_first_against_onnxruntime(form):
    model = ci8.compile(small_resnet(), device="cpu", pixels=form, bgr=True, **OWN)
    expected = run_onnxruntime(small_resnet(), normalized(RGB, **OWN, bgr=True).copy())
    np.testing.assert_allclose(model(arranged(RGB, form)), expected, atol=1e-5)
    np.testing.assert_allclose(model(arranged(RGB, form)[1]), expected[1], atol=1e-5)


def test_an_image_beside_other_inputs_and_read_in_a_branch():
    def branch(name):
        result = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node("Neg", ["image"], [name])], name, [], [result])

    nodes = [
        helper.make_node("If", ["yes"], ["x"], then_branch=branch("a"), else_branch=branch("b")),
        helper.make_node("Mul", ["x", "gain"], ["pixels.scaled"]),  # a name that we would use
    ]
    inputs = {"gain": [1], "image": [3, 3, 32, 32]}
    net = onnx_model(nodes, inputs, {"pixels.scaled": None}, {"yes": True})
    model = ci8.compile(net, device="cpu", pixels="NHWC", **OWN)
    actual = model(image=arranged(RGB, "nhwc"), gain=np.float32([2]))
    np.testing.assert_allclose(actual, -2 * normalized(RGB, **OWN), atol=1e-5)


def test_a_guess_is_announced():
    with pytest.warns(UserWarning, match="ImageNet's mean and std are built in"):
        model = ci8.compile(small_resnet(), device="cpu", pixels="nchw")
    floats = normalized(RGB, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    np.testing.assert_allclose(model(RGB), run_onnxruntime(small_resnet(), floats), atol=1e-5)
    with pytest.raises(ValueError, match=r"must be uint8\[batch, 3, 32, 32\], and is float32"):
        model(floats)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean": 0.5}, "only with pixels"),
        ({"pixels": "hwc"}, "one of nhwc, nchw"),
        ({"pixels": "nhwc", "std": 0}, "positive"),
        ({"pixels": "nhwc", "mean": (0, 1)}, "one number or three"),
        ({"pixels": "nhwc", "mean": np.nan}, "one number or three"),
    ],
)
def test_settings_that_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        ci8.compile(small_resnet(), device="cpu", **settings)


def test_models_that_are_refused():
    dense = onnx_model([helper.make_node("Relu", ["x"], ["y"])], {"x": [1, 8]}, {"y": None}, {})
    with pytest.raises(ValueError, match=r"one float image input.*'x' float32\[1, 8\]"):
        ci8.compile(dense, device="cpu", pixels="nhwc")
    with pytest.raises(ValueError, match="Relax module"):
        ci8.compile(import_model(dense, None), device="cpu", pixels="nhwc")


def test_commands_remember_what_quantize_was_told(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli, photos = command_runner(capsys), tmp_path / "p"
    photos.mkdir()
    for index, pixels in enumerate(arranged(RGB, "nhwc")):  # "stretch" undoes this
        Image.fromarray(pixels).resize((64, 32)).save(photos / f"{index}.png")
    small = [Image.open(path).resize((32, 32)) for path in sorted(photos.iterdir())]
    floats = normalized(np.stack(small).transpose(0, 3, 1, 2), **OWN, bgr=True)
    onnx.save(small_resnet(), "float.onnx")
    told = "--mean .3 .5 .6 --std .2 .25 .4 --bgr --resize stretch"
    cli(f"quantize float.onnx --calibration p -o q.onnx {told}")
    cli("compile q.onnx -o floats.so --device cpu")
    cli("compile q.onnx -o bytes.so --device cpu --pixels nchw_bgr")
    pickle.loads(pickle.dumps(ci8.load("bytes.so"))).save("again.so")
    expected = ci8.load("floats.so")(floats)
    for model in ("q.onnx", "floats.so", "bytes.so", f"again.so {told}"):
        cli(f"run {model} --input p --output y.npy --device cpu")
        np.testing.assert_array_equal(np.load("y.npy"), expected)

    cli("run floats.so --input p --output y.npy --no-bgr")
    np.testing.assert_array_equal(np.load("y.npy"), ci8.load("floats.so")(floats[:, ::-1]))
    assert "[0.3, 0.5, 0.6] built in" in cli("run bytes.so --input p --mean 0", status=1)
    compare = "compare float.onnx q.onnx --input p --json"
    same, other = (json.loads(cli(f"{compare} {flags}")) for flags in (told, "--no-bgr"))
    assert json.loads(cli(compare)) == same != other
