"""Replaces joins and splits by slices of shared hosts, so that they move nothing.

    conv -> a, conv -> b, join -> y
    conv -> y[:32], conv -> y[32:]

A tensor can lie in one place only. Wide joins choose first, so that a join of some of their parts,
as in DenseNet, finds those side by side. Any other part is copied.
"""

from __future__ import annotations

import dataclasses
import itertools

from ..ir.layers import CHANNEL_ALIGNMENT, Conv, Join, Layer, LayerGraph, Pointwise, Split
from ..ir.tensors import Tensor


def _place(tensor: Tensor) -> tuple[Tensor, int]:
    """The outermost host, which may be the tensor itself, and the first channel there."""
    host, first = tensor, 0
    while host.within:
        outer, offset = host.within
        host, first = outer, first + offset
    if tensor.within:
        tensor.within = host, first
    return host, first


def _without_kernels(layer: Layer) -> list[Layer]:
    """Leaves a join or a split nothing to do but to name channels of the arena."""
    if not isinstance(layer.op, Join | Split):
        return [layer]
    before = []
    if isinstance(layer.op, Split) and layer.input.storage != "arena":
        before = [Layer(layer.name, Pointwise(), layer.input, layer.input.like())]
        layer.input = before[0].output
    output = layer.output
    if not layer.epilogue and (output.storage, output.dtype) == ("arena", layer.input.dtype):
        return [*before, layer]
    raw = output.like(layer.input.dtype)
    return [
        *before,
        dataclasses.replace(layer, output=raw, epilogue=[]),
        dataclasses.replace(layer, op=Pointwise(), input=raw),
    ]


def _runs(parts: list[Tensor]) -> list[Tensor]:
    """The parts, with neighbours in one host taken together. A whole host is itself."""
    runs: list[tuple[Tensor, int, int]] = []
    for part in parts:
        host, first = _place(part)
        end = first + part.channels
        if runs and runs[-1][0] is host and runs[-1][2] == first:
            first = runs.pop()[1]
        runs.append((host, first, end))
    return [
        host
        if end - first == host.channels
        else dataclasses.replace(host.like(channels=end - first), within=(host, first))
        for host, first, end in runs
    ]


def _place_parts(join: Layer) -> list[Layer]:
    """Returns the copies that it takes."""
    parts, output = _runs(join.sources()), join.output
    if len(parts) == 1 and not output.within:
        output.within = parts[0], 0
        return []
    copies = []
    firsts = itertools.accumulate((part.channels for part in parts), initial=0)
    for part, first in zip(parts, firsts, strict=False):
        host, start = _place(output)
        if _place(part) == (host, start + first):
            continue
        if part.within or part.storage != "arena" or part is host:
            copies.append(Layer(join.name, Pointwise(), part, part.like()))
            part = copies[-1].output
        part.within = output, first
    return copies


def _is_aligned(tensor: Tensor) -> bool:
    host, first = _place(tensor)
    end = first + tensor.channels
    return first % CHANNEL_ALIGNMENT == 0 and (end % CHANNEL_ALIGNMENT == 0 or end == host.channels)


def _align_convolutions(layers: list[Layer]) -> list[Layer]:
    result = []
    aligned: dict[Tensor, Tensor] = {}
    for layer in layers:
        if isinstance(layer.op, Conv) and not _is_aligned(layer.input):
            if layer.input not in aligned:
                aligned[layer.input] = layer.input.like()
                result.append(Layer(layer.name, Pointwise(), layer.input, aligned[layer.input]))
            layer.input = aligned[layer.input]
        result.append(layer)
    return result


def place_slices(graph: LayerGraph) -> None:
    layers = [part for layer in graph.layers for part in _without_kernels(layer)]
    work = {layer: [layer] for layer in layers}
    for layer in layers:
        if isinstance(layer.op, Split):
            layer.output.within, work[layer] = (layer.input, layer.op.first), []
    joins = [layer for layer in layers if isinstance(layer.op, Join)]
    for join in sorted(joins, key=lambda layer: -layer.output.channels):
        work[join] = _place_parts(join)
    graph.layers = _align_convolutions([part for layer in layers for part in work[layer]])
    for layer in graph.layers:
        for tensor in (*layer.reads(), layer.output):
            _place(tensor)
