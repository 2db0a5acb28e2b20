"""Compiles a row, checks it, and readies it for timing."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tvm

import tvm_cudnn_int8 as ci8

from .rows import CHECKED_IMAGES, Row, sample_images

# An output that ignored its image would be 1 or more away.
_MOST_DIFFERENCE = 0.1


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The RMS difference, as a share of how much the output varies from image to image."""
    variation = np.sqrt(np.mean(expected.var(axis=0)))
    return float(np.sqrt(np.mean((actual - expected) ** 2)) / variation)


def compile_row(row: Row, folder: Path, device: str) -> ci8.Model:
    paths = (folder / f"{row.name}{suffix}" for suffix in (".onnx", ".tflite", ".pt2"))
    return ci8.compile(next(filter(Path.exists, paths)), device=device)


def images_for(row: Row, count: int) -> np.ndarray:
    images = sample_images(CHECKED_IMAGES, row.size)[np.arange(count) % CHECKED_IMAGES]
    return (
        np.ascontiguousarray(images.transpose(0, 2, 3, 1)) if row.producer == "tflite" else images
    )


def check(model: ci8.Model, row: Row, folder: Path, batch: int) -> dict:
    """One rounding that lands a step off spreads, so two correct executors differ a little.

    They must still be closer to each other than the producer is to the float network.
    """
    count = math.ceil(CHECKED_IMAGES / batch) * batch
    results = [model(images) for images in np.split(images_for(row, count), count // batch)]
    outputs = zip(*(r if isinstance(r, tuple) else (r,) for r in results), strict=True)
    saved, repeats = np.load(folder / f"{row.name}.npz"), np.arange(count) % CHECKED_IMAGES
    differences, errors = [], []
    for index, parts in enumerate(outputs):
        expected = saved[f"producer{index}"]
        differences.append(_distance(np.concatenate(parts), expected[repeats]))
        errors.append(_distance(saved[f"float{index}"], expected))
    pairs = zip(differences, errors, strict=True)
    return {
        **model.report.to_dict(),
        "difference": max(differences),
        "quantization_error": max(errors),
        "agrees": all(difference <= min(error, _MOST_DIFFERENCE) for difference, error in pairs),
    }


class Ours:
    def __init__(self, row: Row, folder: Path, batch: int, device: str):
        self.model = compile_row(row, folder, device)
        self.facts = check(self.model, row, folder, batch)
        main = self.model._main()
        images = tvm.runtime.tensor(images_for(row, batch), self.model._device)
        self.call: Callable[[], object] = lambda: main(images)
        self.wait: Callable[[], object] = self.model._device.sync

    def profile(self) -> list:
        return self.model._query("profile")
