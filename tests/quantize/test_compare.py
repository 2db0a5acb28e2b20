"""`compare`, and how commands show a model's names."""

import html.parser
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, command_runner, relative_error
from support.models import images, quantize_with_onnxruntime, run_onnxruntime, small_resnet
from support.processes import child_environment

SAMPLES = images(8)
ODD_NAME = "<script>alert('é')</script>[/red]\"\x1b[2J"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", SAMPLES)
    return command_runner(capsys)


@pytest.fixture
def compare(cli):
    def run(original, quantized):
        onnx.save(original, "float.onnx")
        onnx.save(quantized, "int8.onnx")
        return json.loads(cli("compare float.onnx int8.onnx --input x.npy --json"))

    return run


def test_the_figures_are_those_of_the_two_models(compare):
    net = FloatNet()
    original = net.model(net.conv("y", "image", 3, 8, 3))
    quantized = ci8.quantize(original, SAMPLES)
    error = relative_error(*(run_onnxruntime(model, SAMPLES) for model in (quantized, original)))
    result = compare(original, quantized)
    (layer,), (output,) = result["layers"], result["outputs"]
    for figure in (layer["error"], layer["accumulated_error"], output["error"]):
        assert figure == pytest.approx(error, 1e-3)
    assert layer["snr_db"] == pytest.approx(-20 * np.log10(error), 1e-3)


@pytest.mark.filterwarnings("ignore::tvm_cudnn_int8.AccuracyWarning")
def test_the_worst_layer_comes_first_and_float16_mends_it(compare):
    """One huge channel, which the second layer ignores, takes all the steps of its input."""
    net = FloatNet()
    x = net.op("Softsign", "x", net.conv("first", "image", 3, 8))
    x = net.op("Mul", "uneven", x, net.constant(np.reshape([100] + [1] * 7, (8, 1, 1))))
    x = net.conv("second", x, 8, 8)
    net.constants[net.nodes[-1].input[1]][:, 0] = 0
    original = net.model(net.conv("third", x, 8, 8))

    before = compare(original, ci8.quantize(original, SAMPLES, equalization=False))
    worst, *others = before["layers"]
    assert worst["name"] == "second" and all(x["error"] < worst["error"] / 10 for x in others)
    (third,) = (layer for layer in others if layer["name"] == "third")
    assert third["accumulated_error"] > 10 * third["error"]

    after = compare(original, ci8.quantize(original, SAMPLES, float16=[worst["name"]]))
    assert (after["layers"][-1]["name"], after["layers"][-1]["precision"]) == ("second", "float16")
    assert after["outputs"][0]["error"] < before["outputs"][0]["error"] / 10


@pytest.mark.parametrize("maker", ["ours", "renamed", "QDQ", "QOperator"])
def test_a_damaged_layer_is_found_in_any_quantizers_model(compare, maker):
    original = small_resnet()
    if maker == "ours":
        quantized = ci8.quantize(original, SAMPLES)
    else:
        form = quantization.QuantFormat["QDQ" if maker == "renamed" else maker]
        path = quantize_with_onnxruntime(original, SAMPLES, Path("ort.onnx"), quant_format=form)
        quantized = onnx.load(path)
    for node in quantized.graph.node if maker == "renamed" else ():
        node.name = ""
    sound = compare(original, quantized)
    assert sorted(layer["name"] for layer in sound["layers"]) == ["first", "head", "second"]
    assert all(max(x["error"], x["accumulated_error"]) < 0.05 for x in sound["layers"])
    classes = [run_onnxruntime(model, SAMPLES).argmax(1) for model in (original, quantized)]
    assert sound["outputs"][0]["same_class"] == np.mean(classes[0] == classes[1])

    (weights,) = (t for t in quantized.graph.initializer if t.dims == [16, 16, 3, 3])
    coarse = numpy_helper.to_array(weights) // 16 * 16
    weights.CopyFrom(numpy_helper.from_array(coarse, weights.name))
    worst = compare(original, quantized)["layers"][0]
    assert worst["name"] == "second" and worst["error"] > 0.1


@pytest.mark.parametrize("record", ["by layer", "as 0.1.0 wrote it"])
@pytest.mark.parametrize("names", [["a", "b", "c", "d"], ["third", "relu", "first", "second"]])
def test_the_float_models_names_do_not_matter(compare, names, record):
    net = FloatNet()
    x = net.op("Relu", "x", net.conv("first", "image", 3, 16, gains=np.geomspace(1, 30, 16)))
    original = net.model(net.conv("third", net.conv("second", x, 16, 16), 16, 16))
    quantized = ci8.quantize(original, SAMPLES)
    expected = compare(original, quantized)["layers"]
    assert max(layer["error"] for layer in expected) < 0.03
    if record != "by layer":
        (entry,) = (entry for entry in quantized.metadata_props if "factors" in entry.key)
        written = {k: v["output"] for k, v in json.loads(entry.value).items() if "output" in v}
        entry.key, entry.value = "tvm_cudnn_int8.channel_factors", json.dumps(written)
    for node, name in zip(original.graph.node, names, strict=True):
        node.name = name
    for before, after in zip(expected, compare(original, quantized)["layers"], strict=True):
        for figure in ("position", "error", "accumulated_error"):
            assert after[figure] == pytest.approx(before[figure], 1e-3)


def test_a_quantized_model_that_lost_its_names_is_refused(cli):
    onnx.save(small_resnet(), "float.onnx")
    quantized = ci8.quantize("float.onnx", SAMPLES)
    for node in quantized.graph.node:
        node.name = ""
    onnx.save(quantized, "int8.onnx")
    assert "renamed after" in cli("compare float.onnx int8.onnx --input x.npy", status=1)


def test_several_folders_and_files(cli):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    for path, photo in zip(["a/0", "a/1", "b/2", "b/3", "4"], pixels, strict=True):
        Path(path).parent.mkdir(exist_ok=True)
        Image.fromarray(photo).save(f"{path}.png")
    onnx.save(small_resnet(), "float.onnx")
    ci8.quantize("float.onnx", "a", "int8.onnx")
    assert "on 5 samples" in cli("compare float.onnx int8.onnx --input a b 4.png")


@pytest.mark.parametrize("form", ["photos/{label}/{index}.png", "photos/{label:03}_{index}.png"])
def test_top_1_of_labelled_photos(cli, form):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    arrays = (pixels / np.float32(255)).transpose(0, 3, 1, 2)
    labels = run_onnxruntime(small_resnet(), arrays).argmax(1)
    labels[0] = (labels[0] + 1) % 10
    for index, (label, photo) in enumerate(zip(labels, pixels, strict=True)):
        path = Path(form.format(label=label, index=index))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(path)
    onnx.save(small_resnet(), "float.onnx")
    quantized = ci8.quantize("float.onnx", arrays, "int8.onnx")
    command = "compare float.onnx int8.onnx --input photos --mean 0 --std 1 --json"
    (output,) = json.loads(cli(command))["outputs"]
    assert output["float_top1"] == 0.75
    assert output["top1"] == np.mean(run_onnxruntime(quantized, arrays).argmax(1) == labels)


def test_layers_rank_by_their_effect_on_the_outputs(compare):
    """The layer "noisy" errs far more by itself, but the output hardly depends on it."""
    net = FloatNet()
    noisy = net.conv("noisy", net.op("Add", "shifted", "image", net.constant(100)), 3, 4)
    weights = net.constants[net.nodes[-1].input[1]]
    weights -= weights.mean(1, keepdims=True)
    faint = net.op("Mul", "faint", noisy, net.constant(1e-3))
    original = net.model(net.op("Add", "y", faint, net.conv("main", "image", 3, 4)))
    result = compare(original, ci8.quantize(original, SAMPLES))
    first, second = result["layers"]
    assert (first["name"], second["name"]) == ("main", "noisy")
    assert second["error"] > 10 * first["error"]
    total = np.hypot(first["effect"], second["effect"])
    assert total == pytest.approx(result["outputs"][0]["error"], 0.05)


def test_a_model_with_8_bit_ends(compare):
    net = FloatNet()
    original = net.model(net.conv("y", "image", 3, 8, 3))
    quantized = ci8.quantize(original, SAMPLES)
    expected = compare(original, quantized)["outputs"][0]["error"]
    graph, node = quantized.graph, onnx.helper.make_node
    (first,) = (one for one in graph.node if one.op_type == "QuantizeLinear")
    first.CopyFrom(node("Identity", ["image"], first.output))
    graph.node.append(node("QuantizeLinear", ["y", "step", "image_zero_point"], ["bytes"]))
    graph.node.append(node("Identity", ["bytes"], ["result"]))
    graph.initializer.append(numpy_helper.from_array(np.float32(0.08), "step"))
    graph.output[0].name = "result"
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.INT8
    assert expected < compare(original, quantized)["outputs"][0]["error"] < 0.04


def test_unrelated_models_are_refused(cli):
    net = FloatNet()
    onnx.save(net.model(net.conv("first", "image", 3, 16, 5)), "other.onnx")
    ci8.quantize(small_resnet(), SAMPLES, "int8.onnx")
    assert "not quantized from" in cli("compare other.onnx int8.onnx --input x.npy", status=1)


@pytest.fixture
def oddly_named(cli):
    model = small_resnet()
    model.graph.node[0].name = ODD_NAME
    onnx.save(model, "float.onnx")
    ci8.quantize(model, SAMPLES, "<b>.onnx")


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)

    def assert_self_contained(self):
        assert not {"script", "link", "img"} & {*self.tags}
        assert not {"src", "href"} & self.attributes
        assert "<b>.onnx" in "".join(self.texts)


def test_compare_page(cli, oddly_named):
    cli("compare float.onnx <b>.onnx --input x.npy --html page.html")
    page = Page("page.html")
    page.assert_self_contained()
    assert ODD_NAME in page.texts
    assert (page.tags.count("rect"), page.tags.count("circle")) == (3, 6)


def test_bench_page(cli, oddly_named, device):
    printed = cli(f"bench <b>.onnx --profile --json --html page.html --device {device}")
    (result,), page = json.loads(printed), Page("page.html")
    page.assert_self_contained()
    assert f"{result['latency_milliseconds']['p99']:.3f}" in page.texts
    stages = [stage for region in result["regions"] for stage in region["stages"]]
    assert page.tags.count("rect") == 4 + 2 * len(stages)
    assert any(ODD_NAME in text for text in page.texts) == (device == "cuda")


@pytest.mark.parametrize(
    "command", ["compare float.onnx <b>.onnx --input x.npy", "bench <b>.onnx --device cpu"]
)
def test_the_page_is_written_though_the_reader_has_gone(oddly_named, command):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-um", "tvm_cudnn_int8", *command.split(), "--html", "page.html"]
    done = subprocess.run(arguments, stdout=writer, env=child_environment(), timeout=300)
    os.close(writer)
    assert done.returncode == 141
    Page("page.html").assert_self_contained()


def on_a_terminal(command):
    ours, theirs = pty.openpty()
    environment = child_environment(TERM="xterm", COLUMNS="160")
    arguments = [sys.executable, "-m", "tvm_cudnn_int8", *command.split()]
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        chunks = []
        with open(ours, "rb", buffering=0) as screen, pytest.raises(OSError):  # ends with EIO
            chunks.extend(iter(lambda: screen.read(4096), None))
    assert process.returncode == 0
    return b"".join(chunks).decode()


@pytest.mark.parametrize(
    "command", ["compare float.onnx <b>.onnx --input x.npy", "inspect <b>.onnx"]
)
def test_tables_on_a_terminal_and_plain_text_in_a_pipe(cli, oddly_named, command):
    piped, shown = cli(command), on_a_terminal(command)
    assert not re.search("[\x1b│─]", piped) and "│" in shown
    assert ("Comparing" in shown) == command.startswith("compare")
    for text in (piped, shown):
        assert ODD_NAME.replace("\x1b", r"\x1b") in text and "\x1b[2J" not in text
