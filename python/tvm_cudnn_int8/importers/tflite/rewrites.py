"""Puts together the layers that Keras and TFLite's converter take apart.

Each rewrite is shown the last op of its pattern. What no result needs is dropped afterwards.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tflite

from .operands import reshaped_sizes, slice_index
from .schema import Operator, Tensor, constant, sizes_of

Producers = dict[Tensor, Operator]

_RESHAPES = "EXPAND_DIMS", "RESHAPE", "SQUEEZE"
_CONVOLUTIONS = "CONV_2D", "DEPTHWISE_CONV_2D"


def _chain(last: Operator, producers: Producers, *kinds: tuple[str, ...]) -> list[Operator]:
    """The ops that lead to `last` through their first inputs, if they are of these kinds."""
    chain = [last]
    while len(chain) < len(kinds) and chain[0].inputs and chain[0].inputs[0] in producers:
        chain.insert(0, producers[chain[0].inputs[0]])
    matches = sum(op.kind in allowed for op, allowed in zip(chain, kinds, strict=False))
    return chain if matches == len(kinds) else []


def _dilated_window(spread: Operator, conv: Operator, last: Operator) -> dict[str, Any] | None:
    block, pads, same_block, crops = (t.data for t in (*spread.inputs[1:], *last.inputs[1:]))
    if any(array is None for array in (block, pads, same_block, crops)):
        return None
    fields = "StrideH", "StrideW", "DilationHFactor", "DilationWFactor"
    if any(getattr(conv.options, field)() != 1 for field in fields) or (pads < crops).any():
        return None
    if conv.options.Padding() != tflite.Padding.VALID or not np.array_equal(block, same_block):
        return None
    missing = 2 - len(block)
    widths = np.pad(pads - crops, ((missing, 0), (0, 0)))
    return {"dilations": [1] * missing + block.tolist(), "pads": widths.T.ravel().tolist()}


def _dilated_convolution(last: Operator, producers: Producers) -> list[Operator]:
    chain = _chain(last, producers, ("SPACE_TO_BATCH_ND",), _CONVOLUTIONS, ("BATCH_TO_SPACE_ND",))
    if not chain or not (window := _dilated_window(*chain)):
        return []
    spread, conv, _ = chain
    inputs = [spread.inputs[0], *conv.inputs[1:]]
    return [dataclasses.replace(conv, inputs=inputs, outputs=last.outputs, window=window)]


def _dilated_convolution_1d(last: Operator, producers: Producers) -> list[Operator]:
    """The same, where the convolution's input is given a height of 1."""
    kinds = ("SPACE_TO_BATCH_ND",), _RESHAPES, _CONVOLUTIONS, _RESHAPES, ("BATCH_TO_SPACE_ND",)
    if not (chain := _chain(last, producers, *kinds)):
        return []
    spread, widen, conv, narrow, _ = chain
    pairs = (widen.inputs[0], conv.inputs[0]), (narrow.outputs[0], conv.outputs[0])
    if any([1, *line.signature[1:]] != image.signature[1:] for line, image in pairs):
        return []
    if not (window := _dilated_window(spread, conv, last)):
        return []
    source, result = spread.inputs[0], last.outputs[0]
    before, after = dataclasses.replace(source), dataclasses.replace(result)
    sizes = constant("sizes", np.array([-1, *result.signature[1:]]))
    return [
        Operator("EXPAND_DIMS", [source, constant("axis", np.array(1))], [before]),
        dataclasses.replace(
            conv, inputs=[before, *conv.inputs[1:]], outputs=[after], window=window
        ),
        Operator("RESHAPE", [after, sizes], [result]),
    ]


def _agree(asked: list[Any], wanted: list[Any], free: int) -> bool:
    """Whether a reshape gives the wanted sizes. With all others right, one follows by itself."""
    if len(asked) != len(wanted):
        return False
    differing = [axis for axis, size in enumerate(asked) if size != wanted[axis]]
    return differing in ([], [0], [free])


def _upsampling(last: Operator, producers: Producers) -> list[Operator]:
    """UpSampling2D repeats the rows and then the columns, each by way of a fifth axis."""
    if not (chain := _chain(last, producers, _RESHAPES, ("TILE",), ("RESHAPE",))):
        return []
    widen, tile, _ = chain
    source, repeats = widen.inputs[0], tile.inputs[1].data
    if (
        source.rank != 4
        or repeats is None
        or np.flatnonzero(repeats != 1).tolist() not in ([2], [3])
    ):
        return []
    axis, sizes = int(repeats.argmax()) - 1, sizes_of(source)
    if not _agree(reshaped_sizes(widen), [*sizes[: axis + 1], 1, *sizes[axis + 1 :]], 0):
        return []
    sizes[axis] = sizes[axis] * int(repeats.max()) if isinstance(sizes[axis], int) else ...
    if not _agree(reshaped_sizes(last), sizes, axis):
        return []
    factors = repeats[2:4]
    if source in producers and producers[source].kind == "UPSAMPLING":
        source, earlier = producers[source].inputs
        factors = factors * earlier.data
    return [Operator("UPSAMPLING", [source, constant("factors", factors)], last.outputs)]


def _rows(tensor: Tensor, producers: Producers) -> list[Tensor]:
    """The tensors that were stacked to make it."""
    op = producers.get(tensor)
    is_stack = op is not None and op.kind == "CONCATENATION" and op.options.Axis() == 0
    if op is None or not is_stack or tensor.scales.size or op.options.FusedActivationFunction():
        return [tensor]
    return op.inputs


def _stacked_results(last: Operator, producers: Producers) -> list[Operator]:
    """At each step a loop cuts its results so far in two, and joins them around the new one.

    With both taken back to the steps' own results, only the last step's join remains.
    """
    if last.kind == "CONCATENATION" and last.options.Axis() == 0:
        parts = [row for part in last.inputs for row in _rows(part, producers)]
        return [dataclasses.replace(last, inputs=parts)]
    if last.kind != "SLICE" or any(tensor.data is None for tensor in last.inputs[1:]):
        return []
    whole, (cut, *others) = last.inputs[0], slice_index(last)
    parts = _rows(whole, producers)
    if parts == [whole] or min(whole.signature) < 0 or any(o != slice(0, None) for o in others):
        return []
    wanted, kept, start = range(whole.shape[0])[cut], [], 0
    for part in parts:
        low, high = max(wanted.start - start, 0), min(wanted.stop - start, part.shape[0])
        start += part.shape[0]
        if high - low == part.shape[0]:
            kept.append(part)
        elif high > low and part.data is None:
            return []
        elif high > low:
            kept.append(constant(part.name, np.asarray(part.data)[low:high]))
    empty = constant("empty", np.zeros([0, *whole.shape[1:]], whole.dtype))
    return [Operator("CONCATENATION", kept or [empty], last.outputs)]


def rejoin(op: Operator, producers: Producers) -> list[Operator]:
    """The ops that stand for this one."""
    for rewrite in (_dilated_convolution, _dilated_convolution_1d, _upsampling, _stacked_results):
        if replacement := rewrite(op, producers):
            return replacement
    return [op]
