"""Networks whose logits drift from their producer's are right in every layer."""

import numpy as np
import pytest
from onnx import numpy_helper

import tvm_cudnn_int8 as ci8
from support.layer_by_layer import compile_tflite, onnx_layers, results_of, tflite_layers
from support.lite import in_tensorflow
from tvm_cudnn_int8.importers import read_model

pytestmark = pytest.mark.xdist_group("tflite")


@pytest.fixture(scope="module")
def int8_tflite():
    content, samples = in_tensorflow("converting.converted_family", "mobile", "int8")
    return content, [samples["image"]]


@pytest.fixture(scope="module")
def our_quantized(tmp_path_factory):
    """The same network, quantized from its float file by us."""
    content, samples = in_tensorflow("converting.converted_family", "mobile", "float")
    path = tmp_path_factory.mktemp("mobile") / "float.tflite"
    path.write_bytes(content)
    return ci8.quantize(read_model(path), samples), samples


@pytest.fixture(params=["tflite", "onnxruntime"])
def compare(request, tmp_path):
    """Gives the model with every layer as an output, its layers, and the plain model's logits."""

    def with_tflite():
        content, inputs = request.getfixturevalue("int8_tflite")
        plain = compile_tflite(content, tmp_path)
        return *tflite_layers(content, inputs, tmp_path), results_of(plain, inputs)[0]

    def with_onnxruntime():
        model, inputs = request.getfixturevalue("our_quantized")
        return *onnx_layers(model, inputs), ci8.compile(model, device="cpu")(**inputs)

    return with_tflite if request.param == "tflite" else with_onnxruntime


def wrong(layers):
    quantized = [layer for layer in layers if layer.is_quantized]
    return [layer for layer in quantized if not (layer.is_nearest and layer.is_within_a_step)]


def test_every_layer_is_right_from_the_same_inputs(compare):
    model, layers, plain_logits = compare()
    assert (model.report.regions, model.report.declined) == (1, ())
    assert sum(layer.is_quantized for layer in layers) > 15
    assert [(layer.kind, layer.name) for layer in wrong(layers)] == []
    logits = layers[0]
    np.testing.assert_allclose(logits.ours, logits.theirs, rtol=1e-5, atol=1e-6)
    # The plain model fuses more, and must keep every rounding.
    np.testing.assert_array_equal(plain_logits, logits.ours)


def spoil(monkeypatch, change):
    """We then compile a model with a fault, and the peer still runs the true one."""
    compile_model = ci8.compile

    def compile_changed(source, **settings):
        model = read_model(source)
        change(model.graph)
        return compile_model(model, **settings)

    monkeypatch.setattr(ci8, "compile", compile_changed)


def test_a_wrong_layer_is_found_and_no_other_is_blamed(compare, monkeypatch):
    def mirror_the_first_filters(graph):
        tensor = next(t for t in graph.initializer if t.dims == [16, 3, 3, 3])
        mirrored = numpy_helper.to_array(tensor)[..., ::-1]
        tensor.CopyFrom(numpy_helper.from_array(mirrored, tensor.name))

    spoil(monkeypatch, mirror_the_first_filters)
    assert len(wrong(compare()[1])) == 1


@pytest.mark.slow
def test_a_scale_that_is_a_thousandth_off_is_found(compare, monkeypatch):
    """No result is then more than a step from the peer's, so that bound alone would miss it."""

    def stretch_the_scales(graph):
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "QuantizeLinear":
                scale = constants[node.input[1]] * np.float32(1.001)
                node.input[1] = f"{node.output[0]} stretched"
                graph.initializer.append(numpy_helper.from_array(scale, node.input[1]))

    spoil(monkeypatch, stretch_the_scales)
    found = wrong(compare()[1])
    assert len(found) > 10 and all(layer.is_within_a_step for layer in found)
