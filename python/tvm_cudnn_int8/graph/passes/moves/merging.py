"""Makes one epilogue of several that differ only in their numbers."""

from __future__ import annotations

import numpy as np

from ...ir.steps import Affine, Clamp, Round, Step, fingerprint
from ..ranges import is_integer_shift


def _alternating(steps: list[Step]) -> list[Step]:
    """With an affine step before and after every other."""
    result: list[Step] = [Affine()]
    for step in steps:
        if not isinstance(step, Affine):
            result += [step, Affine()]
        elif fingerprint(result[-1]) == fingerprint(Affine()):
            result[-1] = step
        else:
            result.append(step)
    return result


def _with_one_rounding(epilogues: list[list[Step]]) -> list[list[Step]]:
    """Roundings that differ only by their zero points saturate after those instead."""
    ends = []
    for steps in epilogues:
        match steps[-2:]:
            case [Round(low, high), Affine(bias=bias) as shift] if (
                is_integer_shift(shift) and np.ndim(bias) == 0
            ):
                ends.append((low, high, low + float(bias), high + float(bias)))
            case _:
                return epilogues
    if len({end[:2] for end in ends}) == 1 or len({end[2:] for end in ends}) > 1:
        return epilogues
    rounding = Round(min(end[0] for end in ends), max(end[1] for end in ends))
    return [[*steps[:-2], rounding, steps[-1], Clamp(*ends[0][2:])] for steps in epilogues]


def merged_by_channel(epilogues: list[list[Step]], used: list[np.ndarray]) -> list[Step] | None:
    """One epilogue that is each of these on the channels that it uses."""
    if len({tuple(map(fingerprint, steps)) for steps in epilogues}) == 1:
        return epilogues[0]
    epilogues = _with_one_rounding(list(map(_alternating, epilogues)))
    if np.sum(used, 0).max() > 1 or len(set(map(len, epilogues))) > 1:
        return None
    merged = []
    for steps in zip(*epilogues, strict=True):
        affines = [step for step in steps if isinstance(step, Affine)]
        if len(set(map(fingerprint, steps))) == 1:
            merged.append(steps[0])
        elif len(affines) == len(steps):
            scale = np.select(used, [np.float64(step.scale) for step in affines], 1.0)
            bias = np.select(used, [np.float64(step.bias) for step in affines], 0.0)
            merged.append(Affine(scale if np.ptp(scale) else scale[0], bias if bias.any() else 0.0))
        else:
            return None
    return merged
