"""The mean and the covariance of what each layer's filters see, from a share of their windows."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from .editing import Editor, attributes_of, name_of
from .network import Layer, Network
from .placement import Placement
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

    def add(self, exact: np.ndarray, arriving: np.ndarray) -> None:
        """The same windows in the float model, and as they come to the input's own rounding."""
        exact = exact.reshape(*self._sums.shape[1:], -1)
        rounded = self._grid.round(arriving.reshape(exact.shape))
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


def _with_rounded_paths(
    network: Network, grids: Mapping[ir.Value, Grid], placement: Placement
) -> tuple[ir.Model, dict[ir.Value, str]]:
    """The float model, with a copy of the nodes between its layers that reads rounded tensors.

    A pool's input or a skip is rounded too, and the next layer's bias must make up for that.
    """
    editor = Editor(network.model.clone())
    copies: dict[ir.Value | None, ir.Value] = {}
    rounded: dict[ir.Value | None, ir.Value] = {}

    def read(value: ir.Value | None) -> ir.Value | None:
        exact = copies.get(value, editor.values.get(name_of(value)))
        if value and exact and value in grids and value not in rounded:
            rounded[value] = editor.round_trip(exact, *grids[value].parameters())
        return rounded.get(value, exact)

    for node in network.model.graph:
        is_between = placement.leads_to_int8(node) and node.name not in network.layers
        has_subgraph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if (
            is_between
            and not has_subgraph
            and any(value in grids or value in copies for value in node.inputs)
        ):
            copy = editor.copy(node, list(map(read, node.inputs)))
            copies.update(zip(node.outputs, copy.outputs, strict=True))
    return editor.model, {value: name_of(copy) for value, copy in copies.items() if value}


def measure_moments(
    network: Network, grids: Mapping[ir.Value, Grid], placement: Placement, samples: Samples
) -> dict[Layer, Moments]:
    layers = [layer for layer in network.layers.values() if placement.leads_to_int8(layer.node)]
    model, copies = _with_rounded_paths(network, grids, placement)
    names = {x.input: (name_of(x.input), copies.get(x.input, name_of(x.input))) for x in layers}
    probe = Probe(model, [name for pair in names.values() for name in pair])
    most = -(-_WINDOWS * samples.batch_size // samples.count)
    found: dict[Layer, Moments] = {}
    for seed, feeds in enumerate(samples.batches("Measuring the layers' inputs")):
        probed = probe(feeds)
        for layer in (layer for layer in layers if probed[name_of(layer.input)].size):
            windows = [
                _windows(layer, probed[name], most, np.random.default_rng(seed))
                for name in dict.fromkeys(names[layer.input])
            ]
            if layer not in found:
                length = math.prod(windows[0].shape[:2]) // layer.groups
                found[layer] = Moments(layer.groups, length, grids[layer.input])
            found[layer].add(windows[0], windows[-1])
    return found
