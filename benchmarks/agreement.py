"""How close a quantized model's outputs are to the float model's, on photos or on an .npz file.

    python benchmarks/agreement.py FLOAT.onnx INT8.onnx|INT8.so SAMPLES [--device cpu|onnxruntime]

The float model runs in onnxruntime. FLOAT may also be an .npy file of its output, in file order.
If the photos' names tell their classes, as `compare` reads them, top-1 is given too.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._data.onnx_file import describe_inputs
from tvm_cudnn_int8.quantize.samples import open_samples


def in_onnxruntime(path: Path):
    """With its default settings, as a user would run it."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda **feeds: tuple(session.run(None, feeds))


def outputs_of(model, samples) -> list[np.ndarray]:
    results = (model(**feeds) for feeds in samples.batches("Running"))
    rows = [result if isinstance(result, tuple) else (result,) for result in results]
    return [np.concatenate(parts)[: samples.count] for parts in zip(*rows, strict=True)]


def same_class(expected, actual, labels) -> str:
    theirs, ours = expected[0].argmax(1), actual[0].argmax(1)
    same = ours == theirs
    text = f"same class on {same.sum()} of {len(same)} ({same.mean():.2%})"
    if labels:
        int8, exact = ((picks == labels).mean() for picks in (ours, theirs))
        text += f"; top-1 {int8:.2%}, which is {int8 / exact:.2%} of the float model's {exact:.2%}"
    return text


def cosine(expected, actual, _labels) -> str:
    theirs, ours = (x[0] / np.linalg.norm(x[0], axis=1, keepdims=True) for x in (expected, actual))
    cosines = (theirs * ours).sum(1)
    return f"mean cosine {cosines.mean():.4f} on {len(cosines)}, and at least {cosines.min():.4f}"


def detections(logits, boxes, least: float):
    """Of one image, from DETR's outputs. The last class is "no object"."""
    scores = np.exp(logits - logits.max(1, keepdims=True))
    scores = (scores / scores.sum(1, keepdims=True))[:, :-1]
    kept = scores.max(1) > least
    centres, sizes = np.split(boxes[kept], 2, 1)
    return scores.argmax(1)[kept], centres - sizes / 2, centres + sizes / 2


def boxes(expected, actual, _labels) -> str:
    found = []
    for index in range(len(expected[0])):
        classes, lows, highs = detections(*(x[index] for x in actual), 0.5)
        for kind, low, high in zip(*detections(*(x[index] for x in expected), 0.9), strict=True):
            shared = (np.minimum(high, highs) - np.maximum(low, lows)).clip(0).prod(1)
            overlap = shared / ((high - low).prod() + (highs - lows).prod(1) - shared)
            found.append(((classes == kind) & (overlap >= 0.8)).any())
    return (
        f"{sum(found)} of {len(found)} boxes that score above 0.9 are found ({np.mean(found):.2%})"
    )


MEASURES = {"class": same_class, "cosine": cosine, "boxes": boxes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("float", "int8", "samples"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device")
    parser.add_argument("--measure", choices=MEASURES, default="class")
    for flag in ("--mean", "--std"):
        parser.add_argument(flag, type=float)
    arguments = parser.parse_args()

    if arguments.device == "onnxruntime":
        model, inputs = in_onnxruntime(arguments.int8), describe_inputs(onnx.load(arguments.int8))
    else:
        open_model = ci8.load if arguments.int8.suffix == ".so" else ci8.compile
        model = open_model(arguments.int8, device=arguments.device)
        inputs = model._inputs
    samples = open_samples(arguments.samples, inputs, mean=arguments.mean, std=arguments.std)
    if arguments.float.suffix == ".npy":
        expected = [np.load(arguments.float)]
    else:
        expected = outputs_of(in_onnxruntime(arguments.float), samples)
    result = MEASURES[arguments.measure](expected, outputs_of(model, samples), samples.labels)
    print(f"{arguments.int8.name}: {result}")


if __name__ == "__main__":
    main()
