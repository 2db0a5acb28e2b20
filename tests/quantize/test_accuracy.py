"""`quantize` measures its result, warns of a poor one, and reaches a target."""

import json
import shlex
import warnings

import numpy as np
import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, command_runner, relative_error
from support.models import images, run_onnxruntime, small_resnet

pytestmark = pytest.mark.filterwarnings("error::tvm_cudnn_int8.AccuracyWarning")
SAMPLES = images(40, 8)
HELD_BACK = SAMPLES[4::5]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", SAMPLES)
    return command_runner(capsys)


def ending_in(kind):
    net = FloatNet(8)
    x = net.op("Relu", "x", net.conv("first", "image", 3, 16, 3))
    if kind == "values":
        return net.model(net.conv("y", x, 16, 4))
    x = net.op("Flatten", "flat", x)
    if kind == "embedding":
        return net.model(x)
    return net.model(net.op("Gemm", "y", x, net.constant(net.random.normal(size=(1024, 500)))))


def fragile(width=4):
    """The layer "fragile" takes the difference of large values that are nearly equal."""
    net = FloatNet(8)
    x = net.op("Relu", "x", net.conv("first", "image", 3, 16, 3))
    x = net.conv("pairs", net.op("Relu", "wide", net.conv("second", x, 16, 16, 3)), 16, width)
    x = net.op("Add", "offset", x, net.constant(400))
    x = net.conv("fragile", x, width, 4)
    weights = net.constants[net.nodes[-1].input[1]]
    weights -= weights.mean(1, keepdims=True)
    return net.model(x)


@pytest.mark.parametrize("kind", ["scores", "embedding", "values"])
def test_the_figures_are_those_of_the_samples_held_back(cli, kind):
    original = ending_in(kind)
    onnx.save(original, "float.onnx")
    quantized = ci8.quantize(original, SAMPLES)
    accuracy = ci8.accuracy_of(quantized)
    printed = json.loads(cli("quantize float.onnx --calibration x.npy -o int8.onnx --json"))
    assert accuracy == printed["accuracy"] == ci8.accuracy_of("int8.onnx")
    assert (accuracy["samples"], accuracy["held_back"], accuracy["poor"]) == (8, True, False)

    (output,) = accuracy["outputs"]
    ours, theirs = (run_onnxruntime(m, HELD_BACK).reshape(8, -1) for m in (quantized, original))
    cosines = [
        a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True)
    ]
    assert output["kind"] == kind
    assert output["error"] == pytest.approx(relative_error(ours, theirs), 0.01)
    same_class = np.mean(ours.argmax(1) == theirs.argmax(1))
    assert output["same_class"] == (same_class if kind == "scores" else None)
    assert output["cosine"] == (
        pytest.approx(np.mean(cosines), 1e-6) if kind == "embedding" else None
    )
    assert "On 8 samples held back" in cli("quantize float.onnx --calibration x.npy -o int8.onnx")


def test_samples_held_back_have_no_say_in_the_calibration():
    changed = SAMPLES.copy()
    changed[4::5] *= 0.5
    first, second = (ci8.quantize(ending_in("values"), samples) for samples in (SAMPLES, changed))
    assert first.graph == second.graph
    assert ci8.accuracy_of(first) != ci8.accuracy_of(second)
    assert not ci8.accuracy_of(ci8.quantize(ending_in("values"), SAMPLES[:8]))["held_back"]


def test_a_fixed_batch_counts_each_sample_once():
    samples = images(25)
    quantized = ci8.quantize(small_resnet(batch=4), samples)
    filled = np.resize(samples[4::5], (8, 3, 32, 32))
    ours, theirs = (
        np.concatenate([run_onnxruntime(model, half) for half in np.split(filled, 2)])[:5]
        for model in (quantized, small_resnet(batch=4))
    )
    (output,) = ci8.accuracy_of(quantized)["outputs"]
    assert output["error"] == pytest.approx(relative_error(ours, theirs), 0.01)


def test_the_users_metric():
    def metric(expected, actual):
        return -np.abs(expected - actual).max()

    original = ending_in("values")
    quantized = ci8.quantize(original, SAMPLES, metric=metric)
    ours, theirs = (run_onnxruntime(model, HELD_BACK) for model in (quantized, original))
    reached = np.mean(list(map(metric, theirs, ours)))
    assert ci8.accuracy_of(quantized)["metric"] == pytest.approx(reached, 0.01)
    accuracy = ci8.accuracy_of(ci8.quantize(original, SAMPLES, metric=metric, target=reached / 5))
    assert accuracy["target_met"] and accuracy["metric"] >= reached / 5


def test_a_cheap_layer_that_does_harm_goes_to_float16_unasked():
    accuracy = ci8.accuracy_of(quantized := ci8.quantize(fragile(), SAMPLES))
    assert (accuracy["float16_layers"], accuracy["poor"]) == (["fragile"], False)
    assert relative_error(*(run_onnxruntime(m, HELD_BACK) for m in (quantized, fragile()))) < 0.15


def test_a_poor_result_gets_advice_that_mends_it(cli):
    onnx.save(fragile(width=200), "float.onnx")
    with pytest.warns(ci8.AccuracyWarning, match="far from the float one") as caught:
        accuracy = ci8.accuracy_of(ci8.quantize("float.onnx", SAMPLES, "int8.onnx"))
    assert accuracy["poor"] and accuracy["float16_layers"] == []
    advice = str(caught[0].message).rpartition(": ")[2]
    assert advice == "--float16 fragile"
    assert advice in cli("compare float.onnx int8.onnx --input x.npy")
    command = "quantize float.onnx --calibration x.npy -o int8.onnx --json"
    assert not json.loads(cli([*command.split(), *shlex.split(advice)]))["accuracy"]["poor"]


def test_a_target_takes_the_layers_that_it_needs_and_no_more(cli):
    onnx.save(original := fragile(width=200), "float.onnx")
    command = "quantize float.onnx --calibration x.npy -o int8.onnx --target 0.85 --json"
    result = json.loads(cli(command))
    assert result["float16_layers"] == ["fragile"] and result["accuracy"]["target_met"]
    assert relative_error(*(run_onnxruntime(m, HELD_BACK) for m in ("int8.onnx", original))) <= 0.15


def test_an_output_whose_shape_changes_does_not_meet_a_target_by_default():
    net = FloatNet(8)
    x = net.op("Greater", "found", net.conv("first", "image", 3, 64), net.constant(0.5))
    original = net.model(net.op("NonZero", "y", x))
    original.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        (output,) = ci8.accuracy_of(ci8.quantize(original, SAMPLES))["outputs"]
        accuracy = ci8.accuracy_of(ci8.quantize(original, SAMPLES, target=0.9))
    assert output["same_shape"] < 0.9
    assert accuracy["float16_layers"] == ["first"] or not accuracy["target_met"]


def test_a_target_out_of_reach():
    with pytest.warns(ci8.AccuracyWarning, match="target of 1 was not reached"):
        accuracy = ci8.accuracy_of(ci8.quantize(ending_in("values"), SAMPLES, target=1))
    assert (accuracy["target_met"], accuracy["float16_layers"]) == (False, ["first", "y"])
    with pytest.raises(ValueError, match=r"such as 0\.99, not 99"):
        ci8.quantize(ending_in("values"), SAMPLES, target=99)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros_like(SAMPLES), "each sample is constant"),
        (SAMPLES[[0] * 6], "all 6 samples are the same"),
        (SAMPLES * 60 + 120, "too large for the first layer, 'first'"),
        (SAMPLES / 2000, "vary too little for the first layer, 'first'"),
    ],
)
def test_samples_that_look_wrong(samples, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ci8.quantize(ending_in("values"), samples)
    assert message in str(caught[0].message)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_sample_that_is_not_finite_is_named(value):
    samples = SAMPLES.copy()
    samples[19, 1, 2, 3] = value
    with pytest.raises(ValueError, match="input 'image' is not finite in sample 19"):
        ci8.quantize(ending_in("values"), samples)


@pytest.mark.parametrize("exporter", ["TorchScript", "dynamo", "weights alone"])
def test_layers_by_their_modules_names_and_by_kind(cli, exporter):
    net = FloatNet(8)
    x = net.conv("node_Conv_1", net.conv("node_Conv_0", "image", 3, 8, 3), 8, 8, 3, group=8)
    model = net.model(net.conv("node_Conv_2", x, 8, 8))
    modules = ["conv_dw", "conv_dw", "conv_pw"]
    for index, (node, module) in enumerate(zip(model.graph.node, modules, strict=True)):
        if exporter == "TorchScript":
            node.name = f"/blocks/blocks.{index}/{module}/Conv"
        elif exporter == "dynamo":
            scopes = ["", "blocks", f"blocks.{index}", f"blocks.{index}.{module}", "conv2d"]
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(scopes))
        else:
            (weights,) = (t for t in model.graph.initializer if t.name == node.input[1])
            weights.name = node.input[1] = f"blocks.{index}.{module}.weight"
    for pattern, expected in [
        ("blocks.1.conv_dw", ["blocks.1.conv_dw"]),
        (model.graph.node[1].name, ["blocks.1.conv_dw"]),
        ("*_dw", ["blocks.0.conv_dw", "blocks.1.conv_dw"]),
        ("depthwise", ["blocks.1.conv_dw"]),
        ("pointwise", ["blocks.2.conv_pw"]),
    ]:
        quantized = ci8.quantize(model, SAMPLES[:4], "int8.onnx", float16=pattern)
        assert ci8.accuracy_of(quantized)["float16_layers"] == expected
    onnx.save(model, "float.onnx")
    assert "blocks.1.conv_dw " in cli("compare float.onnx int8.onnx --input x.npy")
