"""How close a quantized model's outputs are to the float model's."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from .editing import name_of
from .errors import RelativeError
from .network import WEIGHTED_OPS
from .placement import SELECTING
from .samples import Feeds, Samples
from .session import Probe, output_names

Metric = Callable[[Any, Any], float]

# What may lie between a classifier's last layer and its scores.
_AFTER_SCORES = {*SELECTING, "Add", "Cast", "Sigmoid"}
_EMBEDDING_NAMES = re.compile("embed|feat|hidden|pool", re.IGNORECASE)
# A result is poor below these figures, or above these errors.
_POOR_SAME_CLASS, _POOR_COSINE = 0.9, 0.99
_POOR_ERROR, _POOR_ERROR_OF_SCORES = 0.15, 0.4
NEAR_TIE_ERROR = 0.05  # a class that changes for less than this was a toss-up


def output_kind(value: ir.Value, shape: Sequence[int], batch: int) -> str:
    """Class "scores", an "embedding" for each sample or token, or other "values"."""
    node = value.producer()
    while node is not None and node.op_type in _AFTER_SCORES:
        node = next(iter(n for n in node.predecessors() if n.inputs), None)
    ends_in_layer = node is not None and node.op_type in (*WEIGHTED_OPS, "Softmax", "LogSoftmax")
    is_scored = ends_in_layer and not _EMBEDDING_NAMES.search(name_of(value))
    if len(shape) < 2 or shape[0] != batch or math.prod(shape[1:]) < 2:
        return "values"
    if math.prod(shape[1:]) == shape[1]:
        return "scores" if is_scored else "embedding"
    is_normalized = node is not None and "Normalization" in node.op_type
    is_named = _EMBEDDING_NAMES.search(name_of(value))
    return "embedding" if len(shape) == 3 and (is_normalized or is_named) else "values"


class OutputFigures:
    def __init__(self, name: str, kind: str) -> None:
        self.name, self.kind, self.error = name, kind, RelativeError()
        self._total, self._count = 0.0, 0
        self._batches = self._reshaped = 0

    def add(self, expected: np.ndarray, actual: np.ndarray, rows: int) -> None:
        """Only the first `rows` are samples. The rest fill up a short batch."""
        self._batches += 1
        if expected.shape != actual.shape:  # a detector may find more boxes, or fewer
            self._reshaped += 1
            return
        if self.kind == "values":
            self.error.add(expected, actual)
            return
        if self.kind == "labels":
            self._total += int((expected == actual).sum())
            self._count += expected.size
            return
        width = expected.shape[1] if math.prod(expected.shape[2:]) == 1 else expected.shape[-1]
        ours, theirs = (x[:rows].reshape(-1, width).astype(np.float64) for x in (actual, expected))
        self.error.add(theirs, ours)
        self._count += len(ours)
        if self.kind == "scores":
            self._total += int((ours.argmax(1) == theirs.argmax(1)).sum())
        else:
            sizes = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
            equal = (ours == theirs).all(1).astype(float)
            self._total += np.divide((ours * theirs).sum(1), sizes, equal, where=sizes > 0).sum()

    def as_dict(self) -> dict[str, Any]:
        mean = self._total / self._count if self._count and self.error.is_finite else None
        return {
            "name": self.name,
            "kind": self.kind,
            "same_class": mean if self.kind in ("scores", "labels") else None,
            "cosine": mean if self.kind == "embedding" else None,
            "error": self.error.share if self.error.is_finite else None,
            "finite": self.error.is_finite,
            "same_shape": 1 - self._reshaped / self._batches,
        }


def closeness(output: dict[str, Any]) -> float:
    """The figure that a target applies to. 1 is perfect."""
    figures = (output["same_class"], output["cosine"], 1 - (output["error"] or 0))
    figure = next(figure for figure in figures if figure is not None)
    return figure * output["same_shape"] if output["finite"] else 0.0


def _is_poor(output: dict[str, Any], samples: int) -> bool:
    error = output["error"] or 0
    if not output["finite"]:
        return True
    if output["same_class"] is not None:
        chance = math.sqrt(_POOR_SAME_CLASS * (1 - _POOR_SAME_CLASS) / samples)
        is_toss_up = output["kind"] == "scores" and error < NEAR_TIE_ERROR
        disagrees = output["same_class"] < _POOR_SAME_CLASS - chance and not is_toss_up
        return disagrees or error > _POOR_ERROR_OF_SCORES
    return error > _POOR_ERROR if output["cosine"] is None else output["cosine"] < _POOR_COSINE


def describe_output(output: dict[str, Any]) -> str:
    if not output["finite"]:
        return f"{output['name']} is not finite"
    parts = []
    if output["same_class"] is not None:
        parts.append(f"the same class on {output['same_class']:.1%}")
    if output["cosine"] is not None:
        parts.append(f"a mean cosine of {output['cosine']:.4f}")
    if output["error"] is not None:
        parts.append(f"an error of {output['error']:.2%}")
    if output["same_shape"] < 1:
        parts.append(f"the same shape on only {output['same_shape']:.1%}")
    return f"{output['name']} has {' and '.join(parts) or 'only zeros to compare with'}"


@dataclass(frozen=True)
class Measured:
    samples: int
    outputs: list[dict[str, Any]]
    metric: float | None

    @property
    def figure(self) -> float:
        """The user's metric, or else that of the worst output."""
        return min(map(closeness, self.outputs), default=1) if self.metric is None else self.metric

    @property
    def error(self) -> float:
        return max((o["error"] or 0 if o["finite"] else math.inf for o in self.outputs), default=0)

    @property
    def poor_outputs(self) -> list[dict[str, Any]]:
        return [output for output in self.outputs if _is_poor(output, self.samples)]


class Judge:
    """Runs both models side by side, so that no outputs pile up."""

    def __init__(self, float_model: ir.Model, metric: Metric | None, judged: Sequence[str]) -> None:
        """The metric gets the outputs, and the other figures are of the `judged` tensors."""
        self._metric, self._outputs = metric, output_names(float_model)
        values = ir.convenience.create_value_mapping(float_model.graph)
        self._judged = [values[name] for name in judged if name in values]
        self._names = [*self._outputs, *map(name_of, self._judged)]
        self._probe = Probe(float_model, self._names)

    def _score(self, expected: Feeds, actual: Feeds) -> float:
        assert self._metric
        results = (tuple(one[name] for name in self._outputs) for one in (expected, actual))
        score = float(self._metric(*(r[0] if len(r) == 1 else r for r in results)))
        if not math.isfinite(score):
            raise ValueError(f"the metric must give a finite number, and gave {score}")
        return score

    def measure(self, quantized: ir.Model, samples: Samples) -> Measured:
        probe, size = Probe(quantized, self._names), samples.batch_size
        figures: dict[str, OutputFigures] = {}
        left, score = samples.count, 0.0
        for feeds in samples.batches("Measuring the result"):
            expected, actual, rows = self._probe(feeds), probe(feeds), min(left, size)
            for name, value in zip(map(name_of, self._judged), self._judged, strict=True):
                if isinstance(array := expected[name], np.ndarray) and array.dtype.kind in "fiub":
                    if name not in figures:
                        kind = output_kind(value, array.shape, size)
                        is_float = array.dtype.kind == "f"
                        figures[name] = OutputFigures(name, kind if is_float else "labels")
                    figures[name].add(array, actual[name], rows)
            score += self._score(expected, actual) * rows if self._metric else 0
            left -= rows
        outputs = [one.as_dict() for one in figures.values()]
        return Measured(samples.count, outputs, score / samples.count if self._metric else None)
