"""The whole network, with seeded weights, from our quantizer and from onnxruntime's."""

import numpy as np
import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.layer_by_layer import onnx_layers
from support.models import images, quantize_with_onnxruntime
from support.running import assert_tactic_ran
from tvm_cudnn_int8._tools.resnet50 import build_resnet50, seeded_parameters
from tvm_cudnn_int8.quantize import quantize_model

FORMS = ["symmetric", "default", "onnxruntime", "onnxruntime_default"]
IMAGES = images(2, 224)


@pytest.fixture(
    scope="module", params=[pytest.param(f, marks=pytest.mark.xdist_group(f)) for f in FORMS]
)
def quantized(request, tmp_path_factory):
    network = build_resnet50(seeded_parameters())
    if not request.param.startswith("onnxruntime"):
        return quantize_model(network, lambda: [{"images": IMAGES}], request.param == "symmetric")
    symmetric = {"per_channel": True, "extra_options": {"ActivationSymmetric": True}}
    path = tmp_path_factory.mktemp("resnet50") / "int8.onnx"
    settings = symmetric if request.param == "onnxruntime" else {}
    return onnx.load(quantize_with_onnxruntime(network, IMAGES, path, **settings))


@pytest.fixture(scope="module")
def library(quantized, tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet50") / "int8.so"
    ci8.compile(quantized).save(path)
    return path


def test_one_small_region(library):
    model = ci8.load(library)
    assert model.report == ci8.Report(convs_total=53, convs_offloaded=53, regions=1)
    (region,) = model._query("describe", 1)
    assert len(region["layers"]) == 57  # and the input's quantize, two pools and the dense layer
    assert region["arena_bytes"] <= 2.5e6
    int8_weights = 25_502_912
    assert library.stat().st_size <= 1.15 * int8_weights


def test_every_layer_agrees_with_onnxruntime(quantized, library):
    """Single steps spread through 50 layers, until the logits say too little to compare."""
    image = IMAGES[:1]
    _, (logits, *layers) = onnx_layers(quantized, {"images": image})
    assert len(layers) > 53
    assert [layer.name for layer in layers if not layer.is_nearest] == []
    model = ci8.load(library, device="cpu")
    np.testing.assert_array_equal(model(image), logits.ours)
    np.testing.assert_allclose(logits.ours, logits.theirs, atol=1e-5 * np.abs(logits.theirs).max())
    assert not np.array_equal(model(image[..., ::-1]), logits.ours), "it ignores its input"


@pytest.mark.gpu
def test_our_kernels_give_the_same_bits_as_the_reference(library):
    with ci8.options(tactics=["wgmma", "stem"]):
        model = ci8.load(library)
    expected = ci8.load(library, device="cpu")(IMAGES)
    for _ in range(3):
        np.testing.assert_array_equal(model(IMAGES), expected)
    assert_tactic_ran(model, "cuda")
