"""Rounds a layer's weights so that its result changes least, and corrects its bias.

Inputs are correlated, so the error in one weight can be made up for by the weights that are not yet
rounded. This is the method of Frantar et al., "GPTQ", in the form of Chee et al., "QuIP".
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .moments import Moments, measure_moments
from .network import Layer, Network
from .placement import Placement
from .samples import Samples
from .scales import SMALLEST_SCALE, Grid

# Runtimes that turn a bias into int32 steps need it to fit.
_LARGEST_BIAS_STEPS = 2**30
_LEAST_WINDOWS = 32
_DAMPING = 0.01
_RUN = 32  # this many weights' errors are passed on in one product


@dataclass(frozen=True)
class Rounded:
    integers: np.ndarray
    scales: np.ndarray  # one for each place along the layer's `scale_axis`
    bias: np.ndarray


def _scales(layer: Layer, input_scale: float) -> np.ndarray:
    by_channel = np.moveaxis(np.abs(layer.weights), layer.scale_axis, 0)
    scales = by_channel.reshape(len(by_channel), -1).max(1).astype(np.float64) / 127
    if layer.bias.shape == scales.shape:
        scales = np.maximum(scales, np.abs(layer.bias) / input_scale / _LARGEST_BIAS_STEPS)
    return np.clip(scales, SMALLEST_SCALE, np.finfo(np.float32).max).astype(np.float32)


def _as_columns(layer: Layer, array: np.ndarray) -> np.ndarray:
    """[group, weight, filter]. Each tap of a transposed convolution is a filter of its own."""
    grouped = layer.grouped(array)
    groups, filters, channels, _ = grouped.shape
    if layer.node.op_type == "ConvTranspose":
        return grouped.swapaxes(1, 2).reshape(groups, channels, -1)
    return grouped.reshape(groups, filters, -1).swapaxes(1, 2)


def _from_columns(layer: Layer, columns: np.ndarray) -> np.ndarray:
    inputs_first = layer.node.op_type in ("ConvTranspose", "MatMul")
    return (columns if inputs_first else columns.swapaxes(1, 2)).reshape(layer.weights.shape)


def _round_with_feedback(steps: np.ndarray, covariance: np.ndarray, windows: int) -> np.ndarray:
    """`steps` are [block, weight, filter]."""
    size = steps.shape[1]
    diagonal = np.arange(size)
    variance = covariance[:, diagonal, diagonal].clip(0)
    # The fewer the windows, the less their correlations are believed. An input that never varied
    # may yet do so by a step.
    damping = _DAMPING * variance.mean(1, keepdims=True) + variance * size / windows / 2 + 1 / 12
    covariance[:, diagonal, diagonal] = variance + damping
    # The weights whose inputs vary most are last here, and are rounded first.
    order, blocks = np.argsort(variance, 1, kind="stable"), np.arange(len(steps))[:, None]
    lower = np.linalg.cholesky(covariance[blocks[..., None], order[..., None], order[:, None]])
    feedback = (lower / lower[:, None, diagonal, diagonal]).swapaxes(1, 2).astype(np.float32, "C")
    exact = steps[blocks, order]
    errors = np.zeros_like(exact)
    for end in range(size, 0, -_RUN):
        start = max(end - _RUN, 0)
        wanted = exact[:, start:end] + feedback[:, start:end, end:] @ errors[:, end:]
        for at in reversed(range(start, end)):
            nearby = feedback[:, at, None, at + 1 : end] @ errors[:, at + 1 : end]
            errors[:, at] = exact[:, at] - np.rint(wanted[:, at - start] + nearby[:, 0]).clip(
                -127, 127
            )
    result = np.empty_like(steps)
    result[blocks, order] = np.rint(exact - errors)
    return result


def _mean_error(layer: Layer, rounded: np.ndarray, moments: Moments) -> np.ndarray:
    exact_mean, rounded_mean = moments.means[:, :, None]
    error = rounded_mean @ _as_columns(layer, rounded) - exact_mean @ _as_columns(
        layer, layer.weights
    )
    if layer.node.op_type == "ConvTranspose":  # each output pixel gets a share of the taps
        strides = math.prod(layer.node.attributes.get_ints("strides", ()))
        return error.reshape(len(layer.bias), -1).sum(1) / strides
    return error.ravel()


def round_layer(layer: Layer, grid: Grid, moments: Moments | None, correct_bias: bool) -> Rounded:
    """`grid` and `moments` are those of its input."""
    scales = _scales(layer, grid.scale)
    others = [axis for axis in range(layer.weights.ndim) if axis != layer.scale_axis]
    steps = layer.weights / np.expand_dims(scales, others)
    if moments and moments.count >= _LEAST_WINDOWS:
        columns = _as_columns(layer, steps)
        blocks = _round_with_feedback(
            moments.in_blocks(columns), moments.covariance(), moments.count
        )
        groups, length, filters = columns.shape
        steps = _from_columns(layer, blocks.reshape(groups, -1, filters)[:, :length])
    integers, bias = np.rint(steps).astype(np.int8, "C"), layer.bias
    if moments and correct_bias:
        error = _mean_error(layer, integers * np.expand_dims(scales, others), moments)
        bias = (bias - error).astype(np.float32)
    return Rounded(integers, scales, bias)


def round_layers(
    network: Network,
    grids: Mapping[ir.Value, Grid],
    placement: Placement,
    samples: Samples,
    correct_bias: bool,
) -> dict[Layer, Rounded]:
    """Those that the placement has in int8."""
    stored = {value: grid for value, grid in grids.items() if placement.is_stored(value)}
    moments = measure_moments(network, stored, placement, samples)
    return {
        layer: round_layer(layer, grids[layer.input], moments.pop(layer, None), correct_bias)
        for layer in network.layers.values()
        if placement.leads_to_int8(layer.node)
    }
