"""Finds samples that cannot be what the model will see."""

from __future__ import annotations

import numpy as np

from .editing import name_of
from .network import Network
from .samples import Feeds, Samples
from .session import Probe
from .subsets import spread

# A trained first convolution brings what it expects to a size of about 1.
_LARGE = 15
_FLAT = 0.02  # of its result's size: less variation than this, and its bias is all that is left
_PROBED_SAMPLES = 8
_REMEDY = (
    "Preprocess them as in training. For photos, `mean` and `std` (--mean, --std) apply to pixels "
    "that run from 0 to 1"
)


def _require_finite(name: str, values: np.ndarray, index: int) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        is_mask = np.isin(values, (0, -np.inf)).all()
        if not is_mask:
            found = "NaN" if np.isnan(values).any() else "an infinity"
            raise ValueError(f"input {name!r} is not finite in sample {index}: it holds {found}")


def check_values(samples: Samples) -> list[str]:
    """Raises for what cannot be calibrated on, and returns warnings for what should not be."""
    first: Feeds = {}
    all_flat = all_alike = True
    for index, sample in enumerate(samples.read()):
        first = first or sample
        for name, values in sample.items():
            _require_finite(name, values, index)
            all_flat = all_flat and values.size > 1 and bool((values == values.flat[0]).all())
            all_alike = all_alike and np.array_equal(values, first[name])
    advice = "so they show nothing of the ranges that real inputs reach. Calibrate on real inputs"
    if all_flat:
        return [f"each sample is constant, {advice}"]
    if all_alike and samples.count > 1:
        return [f"all {samples.count} samples are the same, {advice}"]
    return []


def check_scale(network: Network, samples: Samples) -> list[str]:
    """Warnings for samples far outside what the first layer was trained on."""
    layer = next(iter(network.layers.values()))
    if layer.node.op_type != "Conv":
        return []
    names = name_of(layer.input), name_of(layer.result)
    probe, rows = Probe(network.model, names), []
    for feeds in spread(samples, _PROBED_SAMPLES).batches("Checking the samples"):
        data, result = (array.astype(np.float64) for array in probe(feeds).values())
        variation = result.var((0, *range(2, result.ndim))).mean()
        rows.append((np.square(data).mean(), np.square(result).mean(), variation))
    has_pixels = result.size > 16 * result.shape[1]
    data_size, size, variation = np.sqrt(np.mean(rows, 0))
    start = f"for the first layer, {layer.name!r}: it reads values of about {data_size:.3g}"
    if min(data_size, size) > _LARGE:
        return [f"the samples seem too large {start}, and gives {size:.3g}. {_REMEDY}"]
    if has_pixels and variation < _FLAT * size:
        return [f"the samples vary too little {start}, and gives nearly a constant. {_REMEDY}"]
    return []
