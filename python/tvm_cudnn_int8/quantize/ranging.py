"""Adjusts each tensor's range by the effect of its rounding on the model's outputs.

Most tensors' rounding hardly shows there, while one value beyond their range may ruin a result.
Those get room for data that goes further than the samples. The few whose rounding makes most of
the error get the range that is measured to do the least harm.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from .calibration import MASKED
from .editing import name_of
from .effects import MEAN_SAMPLES, Effect, Nudger
from .network import Network
from .placement import Group, Placement
from .samples import Samples
from .scales import Grid
from .session import Probe
from .subsets import spread

# Each trial is a run of the float model for each sample. Ranking and trying may each take
# about this many multiplications, so large models get fewer samples.
_MULTIPLICATIONS = 1e12
_RANKING_SAMPLES = 4
_TRYING_SAMPLES = 40
_LEAST_SAMPLES = 16  # fewer say too little of what clipping costs
_ROOM_PRICE = 0.05  # widening adds at most this share to the outputs' squared error
_WIDEST = 3.0
_HARMFUL = 0.08  # of the outputs' squared error
_REACHES = (1.41, 1.19, 1, 0.84, 0.71, 0.59)
_CHOOSING = {"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"}


def _watched(network: Network) -> list[str]:
    """The outputs. A choice among boxes or classes hides small errors, so its inputs stand in."""
    graph, chosen = network.model.graph, set[ir.Value | None]()
    for node in graph:
        if node.op_type in _CHOOSING or not chosen.isdisjoint(node.inputs):
            chosen.update(node.outputs)
    found, pending = [], list(graph.outputs)
    for value in pending:  # grows meanwhile
        if network.is_activation(value) and value not in chosen:
            found.append(name_of(value))
        elif (source := value.producer()) is not None and source.op_type != "Shape":
            pending += [x for x in dict.fromkeys(source.inputs) if x and x not in pending]
    return found


def _error(values: np.ndarray, grid: Grid) -> np.ndarray:
    return np.where(values > MASKED, grid.round(values) - values, np.float32(0))


def _less(error: np.ndarray, means: np.ndarray | None) -> np.ndarray:
    """An axis that was taken for the channels may turn out to vary from sample to sample."""
    if means is None or any(n not in (1, m) for n, m in zip(means.shape, error.shape, strict=True)):
        return error
    return error - means


class _Trials:
    """Measures the outputs' squared error when one group of tensors alone is rounded."""

    def __init__(self, network: Network, corrects_bias: bool) -> None:
        self._network, self._corrects_bias = network, corrects_bias
        self._watched = _watched(network)
        self._axes = {x.input: network.channel_axis(x) for x in network.layers.values()}

    def _channel_means(self, value: ir.Value, error: np.ndarray) -> np.ndarray:
        axis = self._axes.get(value, 1 if error.ndim > 3 else error.ndim - 1)
        return error.mean(tuple(x for x in range(error.ndim) if x != axis), keepdims=True)

    def _corrections(
        self, probe: Probe, trials: Sequence[tuple[Group, Grid]], samples: Samples
    ) -> list[dict[ir.Value, np.ndarray]]:
        """What bias correction takes out. It spreads a clipped outlier's error over all pixels."""
        seen: list[dict[ir.Value, list[np.ndarray]]] = [defaultdict(list) for _ in trials]
        for feeds in samples.batches("Trying ranges") if self._corrects_bias else ():
            exact = probe(feeds)
            for (group, grid), means in zip(trials, seen, strict=True):
                for value in (x for x in group.sources if exact[name_of(x)].size):
                    error = _error(exact[name_of(value)], grid)
                    means[value].append(self._channel_means(value, error))
        return [
            {x: np.mean(all_, 0) for x, all_ in means.items() if len({m.shape for m in all_}) == 1}
            for means in seen
        ]

    def measure(
        self, trials: Sequence[tuple[Group, Grid]], samples: Samples, count: int
    ) -> np.ndarray:
        model, watched = self._network.model, self._watched
        names = list({name_of(value): None for group, _ in trials for value in group.sources})
        probe, nudged = Probe(model, [*names, *watched]), Nudger(model, names, watched)
        corrections = self._corrections(probe, trials, spread(samples, MEAN_SAMPLES))
        effects = [Effect() for _ in trials]
        for feeds in spread(samples, count).batches("Trying ranges"):
            exact = probe(feeds)
            for (group, grid), means, effect in zip(trials, corrections, effects, strict=True):
                errors = {
                    name_of(x): _less(_error(exact[name_of(x)], grid), means.get(x))
                    for x in group.sources
                }
                effect.add(exact, nudged(feeds, errors))
        return np.array([effect.share**2 if effect.is_finite else np.inf for effect in effects])


def _safest(harms: np.ndarray) -> float:
    """The least harmful of `_REACHES`. Other data goes further than the samples, so a narrower
    range counts only if the one after it still beats the present range."""
    present = _REACHES.index(1)
    safe = [at for at in range(len(harms) - 1) if at <= present or harms[at + 1] < harms[present]]
    return _REACHES[min(reversed(safe), key=harms.__getitem__)]


def adjust_grids(
    network: Network,
    placement: Placement,
    grids: Mapping[ir.Value, Grid],
    samples: Samples,
    corrects_bias: bool,
) -> dict[ir.Value, Grid]:
    if samples.count < _LEAST_SAMPLES or not _watched(network):
        return dict(grids)
    groups, trials = placement.groups, _Trials(network, corrects_bias)
    work = sum(map(network.multiplications, network.layers.values())) / samples.batch_size
    runs = int(_MULTIPLICATIONS / max(work, 1))
    chosen = [grids[group.tensors[0]] for group in groups]

    count = int(np.clip(runs // len(groups), 1, _RANKING_SAMPLES))
    harms = trials.measure(list(zip(groups, chosen, strict=True)), samples, count)
    if not 0 < harms.sum() < np.inf:
        return dict(grids)
    allowed = _ROOM_PRICE * harms.mean()
    widths = np.sqrt(1 + allowed / np.maximum(harms, allowed / (_WIDEST**2 - 1)))
    chosen = [grid.widened(width) for grid, width in zip(chosen, widths, strict=True)]

    harmful = np.flatnonzero(harms > _HARMFUL * harms.sum())
    count = min(runs // max(len(harmful) * len(_REACHES), 1), _TRYING_SAMPLES)
    if len(harmful) and count >= _LEAST_SAMPLES:
        pairs = [(groups[at], chosen[at].reaching(factor)) for at in harmful for factor in _REACHES]
        found = trials.measure(pairs, samples, count).reshape(len(harmful), -1)
        for at, row in zip(harmful, found, strict=True):
            chosen[at] = chosen[at].reaching(_safest(row))
    return {x: grid for group, grid in zip(groups, chosen, strict=True) for x in group.tensors}
