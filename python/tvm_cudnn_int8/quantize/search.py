"""Measures the calibrated model, and moves layers to float16 where it falls short."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from .._support.terminal import announce
from .accuracy import Judge, Measured
from .effects import measure_effects
from .mixing import affordable, by_merit, fewest_that_suffice
from .network import Network
from .rewrite import Calibration, write_quantized
from .samples import Samples
from .settings import Settings
from .stated import match, read_layers
from .subsets import spread

_WORTHWHILE = 0.8  # unasked, float16 must leave at most this much of the error
_CONFIRMING_SAMPLES = 100


@dataclass(frozen=True)
class Mix:
    float16: list[str]
    measured: Measured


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
        effects = measure_effects(self._network.model, pairs, self._samples)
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
        if added := affordable(self._network, self.effects, start.float16):
            mix = self._measure([*start.float16, *added])
            if mix.measured.error < _WORTHWHILE * start.measured.error:
                return mix
        return start

    def run(self, float16: Sequence[str]) -> Mix:
        """`float16` are the layers that are so in any case."""
        start = self._measure(float16)
        if self._settings.target is not None:
            return self._reach(start, self._settings.target)
        return (
            self._mend(start) if start.measured.poor_outputs and self._calibration.layers else start
        )
