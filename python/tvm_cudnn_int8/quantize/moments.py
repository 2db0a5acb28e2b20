"""The mean and the covariance of what each layer's filters see, from a share of their windows."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from .editing import attributes_of, name_of
from .network import Layer, Network
from .samples import Samples
from .scales import Grid
from .session import Probe

# A filter's weights are cut into blocks, and the covariance between blocks is not kept. So time and
# memory grow with a layer's width, and not with its square.
_LARGEST_BLOCK = 512
_WINDOWS = 16384  # for each layer, over all samples


def _windows(layer: Layer, data: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
    """[input channel, tap, window]. Each pixel that a transposed convolution reads is a window."""

    def pick(count: int) -> np.ndarray:
        return np.arange(count) if count <= most else np.sort(random.choice(count, most, False))

    if layer.is_dense:
        rows = data.reshape(-1, data.shape[-1])
        return rows[pick(len(rows))].T[:, None]
    sizes, rank = np.array(data.shape[2:]), data.ndim - 2
    is_transposed = layer.node.op_type == "ConvTranspose"
    attributes = {} if is_transposed else attributes_of(layer.node)
    kernel = np.ones(rank, int) if is_transposed else np.array(layer.weights.shape[2:])
    strides, dilations = (np.array(attributes.get(k, [1] * rank)) for k in ("strides", "dilations"))
    reach = (kernel - 1) * dilations + 1
    before, after = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank))
    if (mode := attributes.get("auto_pad", "")).startswith("SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + reach - sizes, 0)
        before = (total + (mode == "SAME_LOWER")) // 2
        after = total - before
    counts = (len(data), *((sizes + before + after - reach) // strides + 1))
    image, *places = np.unravel_index(pick(math.prod(counts)), counts)
    taps = np.indices(kernel.tolist()).reshape(rank, -1)
    flat, is_inside = image[None], np.ones((taps.shape[1], len(image)), bool)
    for axis in range(rank):
        at = places[axis] * strides[axis] + taps[axis, :, None] * dilations[axis] - before[axis]
        is_inside &= (at >= 0) & (at < sizes[axis])
        flat = flat * sizes[axis] + at
    windows = data.swapaxes(0, 1).reshape(data.shape[1], -1).take(flat, 1, mode="clip")
    return windows if is_inside.all() else np.multiply(windows, is_inside, windows)


class Moments:
    """Arrays are by group, and then by a filter's weights: each input channel's taps."""

    def __init__(self, groups: int, length: int, grid: Grid) -> None:
        self.count, self._grid = 0, grid
        self._blocks = -(-length // _LARGEST_BLOCK)
        self._size = -(-length // self._blocks)
        self._sums = np.zeros((2, groups, length))  # of the exact values, and of the rounded
        self._products = np.zeros((groups * self._blocks, self._size, self._size), np.float32)
        self._centre: np.ndarray | None = None  # near the mean, so that float32 is enough
        self._pending: list[np.ndarray] = []

    def add(self, windows: np.ndarray) -> None:
        exact = windows.reshape(*self._sums.shape[1:], -1)
        rounded = self._grid.round(exact)
        self.count += exact.shape[2]
        self._sums += exact.sum(2), rounded.sum(2)
        if self._centre is None:
            self._centre = rounded.mean(2, keepdims=True)
        rounded -= self._centre
        rounded /= np.float32(self._grid.scale)  # whose square float32 may not hold
        self._pending.append(rounded)
        # A product over few windows would cost more in memory traffic than in arithmetic.
        if 2 * sum(part.shape[2] for part in self._pending) >= self._size:
            self._multiply()

    def in_blocks(self, array: np.ndarray) -> np.ndarray:
        """[group, weight, any] as [block, weight, any], with zeros to fill the last block."""
        if missing := self._blocks * self._size - array.shape[1]:
            array = np.pad(array, ((0, 0), (0, missing), (0, 0)))
        return array.reshape(len(self._products), self._size, -1)

    def _multiply(self) -> None:
        if self._pending:
            blocks = self.in_blocks(np.concatenate(self._pending, 2))
            self._products += blocks @ blocks.swapaxes(1, 2)
            self._pending.clear()

    @property
    def means(self) -> np.ndarray:
        """Of the exact values, and of the rounded."""
        return self._sums / max(self.count, 1)

    def covariance(self) -> np.ndarray:
        """Of the rounded values, in steps, by block."""
        self._multiply()
        offset = self.in_blocks((self.means[1][..., None] - self._centre) / self._grid.scale)
        return self._products / self.count - offset * offset.swapaxes(1, 2)


def measure_moments(
    network: Network, grids: Mapping[Layer, Grid], samples: Samples
) -> dict[Layer, Moments]:
    """`grids` are those of the layers' inputs."""
    probe = Probe(network.model, [name_of(layer.input) for layer in grids])
    most = -(-_WINDOWS * samples.batch_size // samples.count)
    random = np.random.default_rng(0)
    found: dict[Layer, Moments] = {}
    for feeds in samples.batches("Measuring the layers' inputs"):
        probed = probe(feeds)
        for layer, grid in grids.items():
            if (data := probed[name_of(layer.input)]).size:
                windows = _windows(layer, data, most, random)
                if layer not in found:
                    length = math.prod(windows.shape[:2]) // layer.groups
                    found[layer] = Moments(layer.groups, length, grid)
                found[layer].add(windows)
    return found
