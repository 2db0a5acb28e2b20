"""Compiles a row, checks it, and readies it for timing."""

import math
from pathlib import Path

import numpy as np
import tvm
from harness.checking import MOST_DISTANCE, as_tuple, distance
from harness.contestants import called
from harness.timing import input_count

import tvm_cudnn_int8 as ci8

from .rows import CHECKED_IMAGES, Row


def compile_row(row: Row, folder: Path, device: str) -> ci8.Model:
    paths = (folder / f"{row.name}{suffix}" for suffix in (".onnx", ".tflite", ".pt2"))
    with ci8.options(tuning="wait"):
        return ci8.compile(next(filter(Path.exists, paths)), device=device)


def images_for(row: Row, count: int) -> np.ndarray:
    images = row.checked_samples(count)
    return (
        np.ascontiguousarray(images.transpose(0, 2, 3, 1)) if row.producer == "tflite" else images
    )


def check(model: ci8.Model, row: Row, folder: Path, batch: int) -> dict:
    """One rounding that lands a step off spreads, so two correct executors differ a little.

    They must still be closer to each other than the producer is to the float network.
    """
    count = math.ceil(CHECKED_IMAGES / batch) * batch
    results = [model(images) for images in np.split(images_for(row, count), count // batch)]
    outputs = zip(*map(as_tuple, results), strict=True)
    saved = np.load(folder / f"{row.name}.npz")
    differences, errors = [], []
    for index, parts in enumerate(outputs):
        expected = saved[f"producer{index}"]
        differences.append(distance(np.concatenate(parts), expected))
        errors.append(distance(saved[f"float{index}"], expected))
    pairs = zip(differences, errors, strict=True)
    return {
        **model.report.to_dict(),
        "difference": max(differences),
        "quantization_error": max(errors),
        "agrees": all(difference <= min(error, MOST_DISTANCE) for difference, error in pairs),
    }


class Ours:
    def __init__(self, row: Row, folder: Path, batch: int, device: str):
        self.model = compile_row(row, folder, device)
        self.facts = check(self.model, row, folder, batch)
        images, where = images_for(row, batch), self.model._device
        inputs = [tvm.runtime.tensor(images, where) for _ in range(input_count(images.nbytes))]
        self._checked = as_tuple(self.model(images))
        self._contestant = called(self.model, inputs, where.sync)
        self.milliseconds = self._contestant.milliseconds

    def conclude(self) -> dict:
        """The timed calls must have given the same bits as the checked one."""
        for result in self._contestant.results.values():
            for timed, checked in zip(as_tuple(result), self._checked, strict=True):
                if not np.array_equal(timed.numpy(), checked):
                    raise ValueError("a timed call gave another result than the checked one")
        return {"profile": self.model._query("profile")}
