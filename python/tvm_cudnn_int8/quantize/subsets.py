"""Parts of the samples: those to calibrate on, and those held back to measure on."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator

from .samples import Feeds, Samples

_HELD_BACK_ONE_IN = 5
_LEAST_TO_SPLIT = 20
_MOST_HELD_BACK = 500


def _subset(samples: Samples, is_kept: Callable[[int], bool]) -> Samples:
    def read() -> Iterator[Feeds]:
        kept = (sample for index, sample in enumerate(samples.read()) if is_kept(index))
        return itertools.islice(kept, count)

    count = sum(map(is_kept, range(samples.count)))
    return dataclasses.replace(samples, count=count, read=read, labels=())


def spread(samples: Samples, most: int) -> Samples:
    """From all over, since folders are often sorted by class."""
    stride = -(-samples.count // most)
    return _subset(samples, lambda index: index % stride == 0)


def first_batch(samples: Samples) -> Feeds:
    (feeds,) = _subset(samples, lambda index: index < samples.batch_size).batches("Reading")
    return feeds


def hold_back(samples: Samples) -> tuple[Samples, Samples | None]:
    """Those to calibrate on, and the rest. A few samples are all needed for calibration."""
    if samples.count < _LEAST_TO_SPLIT:
        return samples, None
    stride = max(_HELD_BACK_ONE_IN, samples.count // _MOST_HELD_BACK)

    def is_held(index: int) -> bool:
        return index % stride == stride - 1

    return _subset(samples, lambda index: not is_held(index)), _subset(samples, is_held)
