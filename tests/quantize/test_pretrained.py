"""A pretrained network that one scale for each tensor ruins, from photos to the engine."""

import math
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet, relative_error
from support.models import run_onnxruntime

pytestmark = pytest.mark.slow
PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]
CATS = range(281, 286)
LARGEST_ERROR, POOR_ERROR = 0.3, 0.4


def mobilenet_v3_small(checkpoint):
    net = FloatNet(224)

    def conv(x, name, norm=None, stride=1):
        weights = checkpoint[f"{name}.weight"]
        parameters = [weights] if norm else [weights, checkpoint[f"{name}.bias"]]
        groups, pads = len(weights) if name.endswith("dw") else 1, [weights.shape[-1] // 2] * 4
        x = net.op(
            "Conv",
            name,
            x,
            *map(net.constant, parameters),
            strides=[stride] * 2,
            pads=pads,
            group=groups,
        )
        if not norm:
            return x
        parts = ("weight", "bias", "running_mean", "running_var")
        return net.op(
            "BatchNormalization",
            norm,
            x,
            *(net.constant(checkpoint[f"{norm}.{part}"]) for part in parts),
        )

    def after(op, x, **attributes):
        return net.op(op, f"{x}.{op}", x, **attributes)

    def block(skip, name, activation, stride):
        x, norms = skip, (f"{name}.bn{index}" for index in (1, 2, 3))
        expands = f"{name}.conv_pwl.weight" in checkpoint
        if expands:
            x = after(activation, conv(x, f"{name}.conv_pw", next(norms)))
        x = after(activation, conv(x, f"{name}.conv_dw", next(norms), stride))
        if f"{name}.se.conv_reduce.weight" in checkpoint:
            gate = after("Relu", conv(after("GlobalAveragePool", x), f"{name}.se.conv_reduce"))
            gate = after("HardSigmoid", conv(gate, f"{name}.se.conv_expand"), alpha=1 / 6)
            x = net.op("Mul", f"{name}.se", x, gate)
        x = conv(x, f"{name}.conv_pwl" if expands else f"{name}.conv_pw", next(norms))
        return x if name.endswith(".0") else net.op("Add", name, x, skip)

    x = after("HardSwish", conv("image", "conv_stem", "bn1", 2))
    for stage, (count, stride) in enumerate([(1, 2), (2, 2), (3, 2), (2, 1), (3, 2)]):
        for index in range(count):
            activation = "Relu" if stage < 2 else "HardSwish"
            x = block(x, f"blocks.{stage}.{index}", activation, 1 if index else stride)
    x = after("GlobalAveragePool", after("HardSwish", conv(x, "blocks.5.0.conv", "blocks.5.0.bn1")))
    x = after("Flatten", after("HardSwish", conv(x, "conv_head")))
    parameters = (net.constant(checkpoint[f"classifier.{part}"]) for part in ("weight", "bias"))
    return net.model(net.op("Gemm", "classifier", x, *parameters, transB=1))


def crops(count, seed):
    folder, random = (
        Path(pytest.importorskip("skimage").__file__).parent,
        np.random.default_rng(seed),
    )
    found = []
    for index in range(count):
        photo = Image.open(folder / "data" / PHOTOS[index * len(PHOTOS) // count]).convert("RGB")
        size = random.uniform(0.5, 1) * min(photo.size)
        left, top = random.uniform(0, 1, 2) * (np.array(photo.size) - size)
        found.append(np.asarray(photo.resize((224, 224), box=(left, top, left + size, top + size))))
    normalized = (np.array(found) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), np.float32)


@pytest.fixture(scope="module")
def original():
    hub, safetensors = map(pytest.importorskip, ("huggingface_hub", "safetensors.numpy"))
    try:
        path = hub.hf_hub_download("timm/mobilenetv3_small_100.lamb_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"Hugging Face does not give the model: {error}")
    return mobilenet_v3_small(safetensors.load_file(path))


def share_of_multiplications(model, layers):
    graph = onnx.shape_inference.infer_shapes(model).graph
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    pixels = {
        value.name: math.prod(size.dim_value for size in value.type.tensor_type.shape.dim[2:])
        for value in (*graph.value_info, *graph.output)
    }
    products = (node for node in graph.node if node.op_type in ("Conv", "Gemm"))
    work = {node.name: weights[node.input[1]] * pixels[node.output[0]] for node in products}
    return sum(work[name] for name in layers) / sum(work.values())


def test_the_default_keeps_it_close_in_one_int8_region(original, device):
    unseen = crops(20, seed=1)
    expected = run_onnxruntime(original, unseen)
    assert expected[4:8].mean(0).argmax() in CATS
    quantized = ci8.quantize(original, crops(60, seed=0))
    model = ci8.compile(quantized, device=device)
    float16 = ci8.accuracy_of(quantized)["float16_layers"]
    assert (model.report.regions, model.report.declined) == (1, ())
    assert model.report.float_products == len(float16)
    assert share_of_multiplications(original, float16) <= 0.1
    for actual in (run_onnxruntime(quantized, unseen), model(unseen)):
        assert relative_error(actual, expected) < LARGEST_ERROR
        assert actual[4:8].mean(0).argmax() in CATS


def test_without_equalization_it_is_mended_or_called_poor(original):
    with warnings.catch_warnings(record=True):
        quantized = ci8.quantize(original, crops(20, seed=0), equalization=False)
    unseen = crops(10, seed=1)
    error = relative_error(*(run_onnxruntime(model, unseen) for model in (quantized, original)))
    assert ci8.accuracy_of(quantized)["poor"] or error < POOR_ERROR


def test_pixels_that_were_not_normalized_are_noticed(original):
    with pytest.warns(ci8.AccuracyWarning) as caught:
        ci8.quantize(original, crops(5, seed=0) * 58 + 115)
    assert "too large for the first layer" in str(caught[0].message)
