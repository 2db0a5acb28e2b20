"""Keras's layers, as TFLite's converter writes them in each form, against its interpreter."""

import functools

import numpy as np
import pytest

from support.layer_by_layer import compile_tflite, results_of, tflite_layers
from support.lite import in_tensorflow

pytestmark = pytest.mark.xdist_group("tflite")

FAMILIES = [
    *("activations", "attention", "convolutions", "decoding", "merging", "normalizations"),
    *("pools", "recurrent", "reshaping", "unet", "unrolled"),
]
# The others have no layer of 1,024 weights, and their dynamic-range file is the float one.
WITH_LARGE_WEIGHTS = ["attention", "convolutions", "recurrent", "unet", "unrolled"]
CASES = [
    *((family, "float") for family in FAMILIES),
    *((family, "float16") for family in FAMILIES),
    *((family, "dynamic") for family in WITH_LARGE_WEIGHTS),
    *((family, "int8") for family in FAMILIES if family != "recurrent"),
]
# The layers that we refuse, and what the message says of them.
REFUSED = {
    ("stateful", "float"): r"READ_VARIABLE \(it keeps state between calls\)",
    ("beyond_the_builtins", "flex"): ", ".join(
        rf"Flex{op} \(it needs TensorFlow\)"
        for op in ("AvgPool3D", "MaxPool3D", "ResizeBicubic", "Roll")
    ),
}
QUICK = {("merging", "int8"), ("normalizations", "float"), ("unet", "int8")}
FLOAT_NOISE = 1e-4  # of the largest value


def cases(chosen):
    slow = pytest.mark.slow
    return [pytest.param(*case, marks=() if case in QUICK else slow) for case in chosen]


@functools.cache
def converted(family, form):
    """The file's content, its inputs, and its outputs' names."""
    content, samples = in_tensorflow("converting.converted_family", family, form)
    inputs, outputs = in_tensorflow("interpreting.port_names", content)
    return content, [samples[name] for name in inputs], outputs


def is_close(actual, expected, share=FLOAT_NOISE):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if actual.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return np.abs(actual - expected).max() <= share * np.abs(expected).max()


def wrong_outputs(names, results, expected, **bound):
    outputs = zip(names, results, expected, strict=True)
    return [name for name, actual, wanted in outputs if not is_close(actual, wanted, **bound)]


@pytest.mark.parametrize(("family", "form"), cases(c for c in CASES if "float" in c[1]))
def test_float_layers(family, form, device, tmp_path):
    content, inputs, names = converted(family, form)
    results = results_of(compile_tflite(content, tmp_path, device), inputs)
    assert wrong_outputs(names, results, in_tensorflow("interpreting.run", content, inputs)) == []


@pytest.mark.parametrize(("family", "form"), cases(c for c in CASES if c[1] == "dynamic"))
def test_dynamic_range_layers(family, form, tmp_path):
    """The interpreter rounds each layer's input to 8 bits on the fly, and we do not."""
    content, inputs, names = converted(family, form)
    results = results_of(compile_tflite(content, tmp_path), inputs)
    unrounded = in_tensorflow("interpreting.run_in_float", content, inputs)
    assert wrong_outputs(names, results, unrounded) == []
    rounded = in_tensorflow("interpreting.run", content, inputs)
    assert wrong_outputs(names, results, rounded, share=0.05) == []
    assert wrong_outputs(names, results, rounded), "no layer has int8 weights"


@pytest.mark.parametrize(("family", "form"), cases(c for c in CASES if c[1] == "int8"))
def test_full_integer_layers(family, form, tmp_path):
    content, inputs, _ = converted(family, form)
    _, layers = tflite_layers(content, inputs, tmp_path)
    quantized = [layer for layer in layers if layer.is_quantized]
    assert quantized
    # ONE_HOT copies its two values without regard to their scales, so its float twin differs.
    assert [(x.kind, x.name) for x in quantized if not x.is_nearest and x.kind != "ONE_HOT"] == []
    others = [layer for layer in layers if not layer.is_quantized]
    assert [(x.kind, x.name) for x in others if not is_close(x.ours, x.theirs)] == []
    assert [(x.kind, x.name) for x in quantized if not x.is_within_a_step] == []


@pytest.mark.parametrize(("family", "form"), cases(c for c in CASES if c[1] in ("float", "int8")))
def test_layers_compile_for_cuda(family, form, tmp_path):
    report = compile_tflite(converted(family, form)[0], tmp_path, "cuda").report
    assert report.regions > 0


@pytest.mark.parametrize("form", ["float", "int8"])
def test_upsampling_stays_in_the_region(form, tmp_path):
    report = compile_tflite(converted("unet", form)[0], tmp_path).report
    assert (report.regions, report.declined, report.convs_offloaded) == (1, (), 4)


@pytest.mark.slow
def test_open_sizes_are_given_when_compiling(tmp_path):
    content, (image,), names = converted("any_size", "float")
    with pytest.raises(ValueError, match=r"SPACE_TO_BATCH_ND .* --input-shape"):
        compile_tflite(content, tmp_path)
    model = compile_tflite(content, tmp_path, input_shapes={"input2d": image.shape})
    expected = in_tensorflow("interpreting.run", content, [image])
    assert wrong_outputs(names, [model(image)], expected) == []
    assert model.report.convs_offloaded == 3


@pytest.mark.parametrize(("family", "form"), cases(REFUSED))
def test_refused_layers(family, form, tmp_path):
    with pytest.raises(ValueError, match=REFUSED[family, form]) as refusal:
        compile_tflite(converted(family, form)[0], tmp_path)
    assert "\n" not in str(refusal.value)
