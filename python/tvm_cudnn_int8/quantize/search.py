"""Measures the calibrated model, and moves layers to float16 where it falls short."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from .._support.terminal import announce
from .accuracy import NEAR_TIE_ERROR, Judge, Measured, closeness
from .choices import judged_tensors
from .effects import measure_effects
from .mixing import affordable, by_merit, fewest_that_suffice
from .network import Network
from .placement import Placement
from .rewrite import Calibration, write_quantized
from .samples import Samples
from .settings import Settings
from .stated import match, read_layers
from .subsets import spread
from .weights import round_layers

_WORTHWHILE = 0.8  # unasked, float16 must leave at most this much of the error
_CONFIRMING_SAMPLES = 100
# A result that is not poor, but errs by more than this, is worth a little of its speed.
_ROUGH_ERROR, _ROUGH_SLOWDOWN = 0.1, 0.2
_RANKING_WORK = 1e11  # multiplications, within which a small model is ranked on more samples
_HARMLESS_GROWTH = 1.25  # of an output's error


@dataclass(frozen=True)
class Mix:
    float16: list[str]
    measured: Measured


def _loss(output: dict[str, Any]) -> float:
    """The error where there is one, since a share of a few samples is too coarse."""
    has_error = output["error"] is not None and output["same_shape"] == 1
    return output["error"] if has_error else 1 - closeness(output)


def _is_harmless(new: Measured, old: Measured) -> bool:
    """Scores and embeddings are only ranked, so they also bear any error that is small."""
    for ours, theirs in zip(new.outputs, old.outputs, strict=True):
        borne = NEAR_TIE_ERROR if ours["kind"] in ("scores", "embedding") else 0
        if _loss(ours) > max(_HARMLESS_GROWTH * _loss(theirs), borne):
            return False
    return not new.poor_outputs


class Search:
    def __init__(
        self,
        network: Network,
        calibration: Calibration,
        judge: Judge,
        samples: Samples,
        held_back: Samples | None,
        settings: Settings,
    ) -> None:
        self._network, self._calibration, self._judge = network, calibration, judge
        self._samples, self._held_back, self._settings = samples, held_back, settings
        self.effects: dict[str, float] = {}  # of the int8 layers, once they were needed
        self.target_met: bool | None = None

    def write(self, float16: Sequence[str]) -> ir.Model:
        return write_quantized(self._network, self._calibration, float16, self._settings.symmetric)

    def _measure(self, float16: Sequence[str]) -> Mix:
        measured = self._judge.measure(self.write(float16), self._held_back or self._samples)
        return Mix([name for name in self._network.layers if name in float16], measured)

    def _find_effects(self, float16: Sequence[str]) -> None:
        """The network has the channels' factors too, so none need to be taken out."""
        layers = [one for one in read_layers(self.write(float16)) if one.precision == "int8"]
        pairs = match(read_layers(self._network.model), layers)
        work = len(pairs) * sum(map(self._network.multiplications, self._network.layers.values()))
        count = min(max(int(_RANKING_WORK * self._samples.batch_size / max(work, 1)), 2), 32)
        settings = self._settings.bias_correction, count, judged_tensors(self._network)
        effects = measure_effects(self._network.model, pairs, self._samples, *settings)
        self.effects = {pair[1].name: effect for pair, effect in zip(pairs, effects, strict=True)}

    def _meets(self, mix: Mix, target: float) -> bool:
        """The samples held back are few, and may agree by luck. The others must agree too."""
        figure = mix.measured.figure
        if figure >= target and self._held_back:
            others = spread(self._samples, _CONFIRMING_SAMPLES)
            figure = min(figure, self._judge.measure(self.write(mix.float16), others).figure)
        announce(
            f"With {len(mix.float16)} layers in float16: {figure:.4f}, for a target of {target}"
        )
        return figure >= target

    def _reach(self, start: Mix, target: float) -> Mix:
        self.target_met = self._meets(start, target)
        if self.target_met:
            return start
        if self._calibration.skips:
            return self._reach(self._widen_skips(start.float16), target)
        self._find_effects(start.float16)
        tried = {0: start}

        def suffices(added: Sequence[str]) -> bool:
            tried[len(added)] = self._measure([*start.float16, *added])
            return self._meets(tried[len(added)], target)

        added = fewest_that_suffice(by_merit(self._network, self.effects), suffices)
        self.target_met = added is not None
        if added is None:
            return max(tried.values(), key=lambda mix: mix.measured.figure)
        return tried[len(added)]

    def _mend(self, start: Mix) -> Mix:
        self._find_effects(start.float16)
        slowdown = 1 if start.measured.poor_outputs else _ROUGH_SLOWDOWN
        if added := affordable(self._network, self.effects, start.float16, slowdown):
            # The biases made up for roundings that are now gone.
            float16, before = [*start.float16, *added], self._calibration
            placement, corrects = Placement(self._network, float16), self._settings.bias_correction
            layers = round_layers(self._network, before.grids, placement, self._samples, corrects)
            self._calibration = replace(before, layers=layers)
            mix = self._measure(float16)
            if mix.measured.error < _WORTHWHILE * start.measured.error:
                return mix
            self._calibration = before
        return start

    def _choose_skips(self, float16: Sequence[str]) -> Mix:
        """Leaves them in int8 only if that is harmless."""
        narrow, with_skips = self._measure(float16), self._calibration
        if not with_skips.skips:
            return narrow
        wide = self._widen_skips(float16)
        if not _is_harmless(narrow.measured, wide.measured):
            return wide
        self._calibration = with_skips
        return narrow

    def _widen_skips(self, float16: Sequence[str]) -> Mix:
        self._calibration = replace(self._calibration, skips=())
        return self._measure(float16)

    def run(self, float16: Sequence[str]) -> Mix:
        """`float16` are the layers that are so in any case."""
        start = self._choose_skips(float16)
        if self._settings.target is not None:
            return self._reach(start, self._settings.target)
        falls_short = start.measured.poor_outputs or start.measured.error > _ROUGH_ERROR
        return self._mend(start) if falls_short and self._calibration.layers else start
