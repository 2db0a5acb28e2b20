"""What an error in one tensor does to a model's outputs, when all else is exact."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from .editing import Editor, name_of, redirect
from .errors import RelativeError
from .samples import Feeds, Samples
from .session import Probe, output_names
from .stated import Pair
from .subsets import spread
from .twins import Twins

# Each layer costs a run of the model for each sample, so large models get fewer.
_MOST_SAMPLES = 8
_MOST_WEIGHTS_RUN = 2e10
# A mean error is taken over this many samples. Over too few, it would swallow the error itself.
MEAN_SAMPLES, LEAST_FOR_A_MEAN = 20, 16


class Nudger:
    """Runs a float model with errors added to some of its tensors."""

    def __init__(self, model: ir.Model, tensors: Sequence[str], results: Sequence[str]) -> None:
        editor, self._inputs = Editor(model.clone()), {}
        for name in tensors:
            nudge = ir.val(editor.fresh(f"{name}_nudge"), ir.DataType.FLOAT)
            editor.model.graph.inputs.append(nudge)
            value = editor.values[name]
            if value.producer() is None:  # an input must keep its name
                readers = value.consumers()
                redirect(readers, value, editor.node("Add", [value, nudge], f"{name}_nudged"))
            else:
                editor.follow(value, "Add", [nudge])
            self._inputs[name] = name_of(nudge)
        self._none = dict.fromkeys(self._inputs.values(), np.zeros((), np.float32))
        self._probe = Probe(editor.finish(), results)

    def __call__(self, feeds: Feeds, errors: Feeds) -> Feeds:
        nudges = {self._inputs[tensor]: error for tensor, error in errors.items()}
        return self._probe({**feeds, **self._none, **nudges})


class Effect:
    """The relative error of the outputs. Each output counts alike, whatever its size."""

    def __init__(self) -> None:
        self._errors: dict[str, RelativeError] = {}

    def add(self, expected: Feeds, actual: Feeds) -> None:
        for name, values in actual.items():
            if isinstance(values, np.ndarray) and values.dtype.kind in "fiub":
                self._errors.setdefault(name, RelativeError()).add(expected[name], values)

    @property
    def is_finite(self) -> bool:
        return all(error.is_finite for error in self._errors.values())

    @property
    def share(self) -> float:
        squares = [(error.share or 0) ** 2 for error in self._errors.values()]
        return math.sqrt(sum(squares) / max(len(squares), 1))


def _mean_errors(twins: Twins, pairs: Sequence[Pair], samples: Samples) -> list[np.ndarray]:
    """For each pair, by channel."""
    means: list[list[np.ndarray]] = [[] for _ in pairs]
    for feeds in samples.batches("Finding each layer's mean error"):
        results = twins.results(twins.probe(feeds))
        for (layer, _), seen, (exact, twin) in zip(pairs, means, results, strict=True):
            axis = 1 if layer.weights.ndim > 2 else exact.ndim - 1
            if exact.size:
                error = np.moveaxis(twin - exact, axis, 0).reshape(exact.shape[axis], -1)
                seen.append(layer.by_channel(error.mean(1)))
    return [np.mean(seen or [np.zeros((), np.float32)], 0) for seen in means]


def measure_effects(
    float_model: ir.Model,
    pairs: Sequence[Pair],
    samples: Samples,
    is_corrected: bool,
    least_samples: int = 2,
    judged: Sequence[str] = (),
) -> list[float]:
    """For each pair: the outputs' error if that layer alone is quantized.

    A corrected bias also makes up for roundings before the layer, such as a pool's. Alone, that
    would look like an error, so then the mean error is left out.
    """
    run = len(pairs) * sum(exact.weights.size for exact, _ in pairs)
    few = spread(samples, max(least_samples, int(min(_MOST_WEIGHTS_RUN // run, _MOST_SAMPLES))))
    judged = judged or output_names(float_model)
    twins = Twins(float_model, pairs, judged)
    nudged = Nudger(float_model, [exact.result for exact, _ in pairs], judged)
    means = [np.zeros((), np.float32)] * len(pairs)
    if is_corrected and samples.count >= LEAST_FOR_A_MEAN:
        means = _mean_errors(twins, pairs, spread(samples, MEAN_SAMPLES))
    effects = [Effect() for _ in pairs]
    for feeds in few.batches("Finding each layer's effect"):
        probed = twins.probe(feeds)
        for (layer, _), mean, effect, (exact, twin) in zip(
            pairs, means, effects, twins.results(probed), strict=True
        ):
            effect.add(probed, nudged(feeds, {layer.result: twin - exact - mean}))
    return [effect.share for effect in effects]
