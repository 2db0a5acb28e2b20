"""The part of service.py that runs one library at several heights, widths or lengths."""

import statistics
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import tvm

import tvm_cudnn_int8 as ci8

from .checking import distance, sample_images

Shape = tuple[int, ...]

# In the order of their first calls.
SHAPES: dict[str, list[Shape]] = {
    "yolov8n": [(1, 3, 384, 640), (1, 3, 640, 640), (1, 3, 320, 256), (16, 3, 480, 640)],
    "segformer_b0": [(1, 3, 384, 672), (1, 3, 512, 512), (1, 3, 161, 225), (8, 3, 480, 640)],
    "bert": [(1, 77), (1, 128), (1, 19), (16, 384)],
    "resnet50": [(1, 3, 320, 416), (1, 3, 224, 224), (1, 3, 129, 97), (32, 3, 256, 256)],
}
# Two correct schedules sum floats in other orders, and a rounding that lands a step off spreads.
MOST_DISTANCE = 0.2


def compared_shapes(name: str) -> list[Shape]:
    """Those for which a model is also compiled alone."""
    return SHAPES[name][1::2]


def label(shape: Shape) -> str:
    return "x".join(map(str, (shape[0], *shape[2:]) if len(shape) > 2 else shape))


def samples(shape: Shape) -> np.ndarray:
    if len(shape) == 2:
        tokens = np.random.default_rng(0).integers(1, 30_000, shape)
        return tokens * (np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None] % 8)
    images = sample_images(min(shape[0], 4), max(shape[2:]))[..., : shape[2], : shape[3]]
    return np.ascontiguousarray(images[np.arange(shape[0]) % len(images)])


def quantized(name: str, path: Path) -> None:
    import torch
    from model_table.networks import architecture, condition
    from model_table.producers import export_onnx

    is_text = len(SHAPES[name][0]) == 2
    examples = samples((8, 64) if is_text else (4, 3, 128, 128))
    network = condition(architecture(name), torch.from_numpy(examples))
    if name == "yolov8n":
        network.model[-1].dynamic = True  # or its anchors are exported as constants
    axes = {1: "length"} if is_text else {2: "height", 3: "width"}
    ci8.quantize(export_onnx(network, examples, axes), examples, path)


def build(name: str, folder: Path) -> None:
    path = folder / f"{name}.onnx"
    quantized(name, path)
    ci8.compile(path).save(folder / f"{name}_any.so")
    for shape in compared_shapes(name):
        alone = ci8.compile(path, input_shapes={"images": shape})
        alone.save(folder / f"{name}_{label(shape)}.so")
    card = f"cuda -arch=sm_{tvm.cuda(0).compute_version.replace('.', '')}"
    ci8.compile(path, card).save(folder / f"{name}_named.so")


def on_device(shape: Shape) -> tvm.runtime.Tensor:
    return tvm.runtime.tensor(samples(shape), tvm.cuda(0))


def call_ms(model: ci8.Model, tensor: tvm.runtime.Tensor, calls: int = 1) -> float:
    start = perf_counter()
    for _ in range(calls):
        model(tensor)
    tvm.cuda(0).sync()
    return 1e3 * (perf_counter() - start) / calls


def device_ms(model: ci8.Model, tensor: tvm.runtime.Tensor) -> float:
    return statistics.median(call_ms(model, tensor, 10) for _ in range(5))


def first_calls(name: str, folder: Path, library: str) -> dict[str, float]:
    """The times on the device are taken at once, before any tuned kernel has come."""
    first, *others = SHAPES[name]
    inputs, found = {shape: samples(shape) for shape in SHAPES[name]}, {}
    with tempfile.TemporaryDirectory() as cache, ci8.options(cache_dir=cache, tuning="background"):
        load = ci8.load
        start = perf_counter()
        model = load(folder / f"{name}_{library}.so")
        model(inputs[first])
        found[f"first call, at {label(first)}, s"] = perf_counter() - start
        for shape in others:
            tensor = tvm.runtime.tensor(inputs[shape], tvm.cuda(0))
            found[f"first call at {label(shape)}, ms"] = call_ms(model, tensor)
            found[f"{label(shape)} at first, ms"] = device_ms(model, tensor)
        model = None
    return found


def tuned(name: str, folder: Path) -> dict[str, float]:
    """Each size's first result must be near the tuned one, and that near the lone model's."""
    found = {}
    with ci8.options(tuning="off", cache_dir=folder / "untuned"):
        untuned = ci8.load(folder / f"{name}_any.so")
    with ci8.options(tuning="wait"):
        model = ci8.load(folder / f"{name}_any.so")
        for shape in SHAPES[name][1:]:
            tensor, others = on_device(shape), [untuned]
            result = model(tensor).numpy()
            found[f"{label(shape)} tuned, ms"] = device_ms(model, tensor)
            if shape in compared_shapes(name):
                others.append(ci8.load(folder / f"{name}_{label(shape)}.so"))
                others[-1](tensor)
                found[f"{label(shape)} compiled alone, ms"] = device_ms(others[-1], tensor)
            for other in others:
                require_near(other(tensor).numpy(), result, f"{name} at {label(shape)}")
    return found


def require_near(actual: np.ndarray, expected: np.ndarray, what: str) -> None:
    """By `distance`, with the places along the last axis standing for images."""
    rows = (np.moveaxis(array, -1, 0) for array in (actual, expected))
    if not (error := distance(*rows)) <= MOST_DISTANCE:
        raise RuntimeError(f"{what}: two schedules' results are {error:.1%} apart")
