"""Moves a pointwise layer into the epilogue of the layer that feeds it alone.

    conv [scale] -> t -> pointwise [add skip, round] -> y
    conv [scale, add skip, round] -> y

Where t holds bytes, the first epilogue already ends in the rounding that made them. A layer that
computes t * f(t) reads t twice, and first keeps it in a register instead.

    conv [scale] -> t -> pointwise [sigmoid, multiply by t] -> y
    conv [scale, save, sigmoid, multiply by saved] -> y

A layer that computes f(t) * g(t) first takes in the layer that makes g(t).

    t -> pointwise [g] -> u, t -> pointwise [f, multiply by u] -> y
    t -> pointwise [save 0, g, save 1, restore 0, f, multiply by saved 1] -> y
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

from ..ir.layers import FLOATS, Layer, LayerGraph, Pointwise
from ..ir.steps import (
    MAX_STEPS,
    Affine,
    CombineSaved,
    CombineTensor,
    IntegerAddTensor,
    MultiplySaved,
    MultiplyTensor,
    Operator,
    Save,
    Step,
    TensorStep,
    fingerprint,
    fits_one_layer,
)
from ..ir.tensors import Tensor
from .gelu import with_gelu
from .ranges import is_integer_shift
from .registers import allocated, renamed, unused_register
from .simplify import simplified


def count_uses(graph: LayerGraph) -> Counter[Tensor]:
    return Counter(tensor for layer in graph.layers for tensor in layer.reads())


def extended(layer: Layer, steps: Sequence[Step], output: Tensor) -> Layer | None:
    """The layer with more steps, if they fit."""
    if output.dtype == "int64" and not isinstance(layer.op, Pointwise):
        return None
    epilogue = with_gelu(allocated([*layer.epilogue, *steps]))
    longer = dataclasses.replace(layer, output=output, epilogue=epilogue)
    longer.epilogue = simplified(longer)
    return longer if fits_one_layer(longer.epilogue) else None


def _with_steps(layer: Layer, steps: Sequence[Step]) -> Layer | None:
    return extended(dataclasses.replace(layer, epilogue=[]), steps, layer.output)


def _readers(layer: Layer, tensor: Tensor) -> list[TensorStep]:
    return [s for s in layer.epilogue if isinstance(s, TensorStep) and s.tensor is tensor]


def from_register(step: Step, tensor: Tensor, register: int, shift: int = 0) -> Step:
    """The step, if the register holds the tensor less `shift`."""
    if not isinstance(step, TensorStep) or step.tensor is not tensor:
        return step
    zero_point = step.zero_point - shift
    if isinstance(step, MultiplyTensor):
        return MultiplySaved(zero_point, register)
    if isinstance(step, CombineTensor):
        return CombineSaved(step.operator, register, step.scale, zero_point)
    integer = isinstance(step, IntegerAddTensor)  # whose scale is 1 or -1
    operator = Operator("add" if step.scale > 0 else "subtract", integer=integer)
    return CombineSaved(operator, register, abs(step.scale), zero_point)


def _saving_its_input(layer: Layer) -> Layer | None:
    zero_points = {step.zero_point for step in _readers(layer, layer.input)}
    if not zero_points:
        return None
    # Saved less its zero point, so that both shifts cancel those around them.
    shift = zero_points.pop() if len(zero_points) == 1 else 0
    register = unused_register(layer.epilogue)
    saving = (
        [Affine(bias=-shift), Save(register), Affine(bias=shift)] if shift else [Save(register)]
    )
    rest = [from_register(step, layer.input, register, shift) for step in layer.epilogue]
    return _with_steps(layer, [*saving, *rest])


def _replacing(tensor: Tensor) -> Operator:
    return Operator("replace", integer=tensor.dtype not in FLOATS)


def _shared_start(layer: Layer, branch: Layer) -> int:
    """How many steps both take to dequantize one input."""
    count = 0
    for own, other in zip(layer.epilogue, branch.epilogue, strict=False):
        if not isinstance(own, Affine) or fingerprint(own) != fingerprint(other):
            break
        count += 1
    return count if branch.input is layer.input else 0


def _taking_in(layer: Layer, branch: Layer) -> Layer | None:
    """The layer, which first computes the operand that `branch` made for it."""
    start = unused_register(layer.epilogue)
    result = start + 1
    shared = _shared_start(layer, branch)
    steps: list[Step] = [*layer.epilogue[:shared], Save(start)]
    # After a shift alone the value is still an integer, which later steps may rely on.
    is_whole = all(map(is_integer_shift, layer.epilogue[:shared]))
    restoring = _replacing(layer.input) if is_whole else Operator("replace")
    if branch.input is not layer.input:
        steps.append(CombineTensor(_replacing(branch.input), branch.input))
    steps += [
        renamed(step, lambda register: register + result + 1) for step in branch.epilogue[shared:]
    ]
    steps += [Save(result), CombineSaved(restoring, start)]
    steps += [from_register(step, branch.output, result) for step in layer.epilogue[shared:]]
    return _with_steps(layer, steps)


def _ancestors(layer: Layer, producers: Mapping[Tensor, Layer]) -> set[Tensor]:
    """The nearest tensors that the layer's result comes from, through pointwise layers alone."""
    found = layer.reads()
    for tensor in found:
        producer = producers.get(tensor)
        if producer and isinstance(producer.op, Pointwise) and len(found) < MAX_STEPS:
            found += producer.reads()
    return set(found)


def _branches(
    layer: Layer, producers: Mapping[Tensor, Layer], uses: Counter[Tensor]
) -> list[Layer]:
    """The pointwise layers that make an operand for this one alone, from what it reads."""
    reads = layer.reads()
    return [
        branch
        for branch in map(producers.get, reads[1:])
        if branch
        and isinstance(branch.op, Pointwise)
        and "int64"
        not in (branch.input.dtype, layer.input.dtype)  # the first step says how to read
        and branch.output.hwc == layer.output.hwc
        and uses[branch.output] == len(_readers(layer, branch.output))
        and not _ancestors(branch, producers).isdisjoint(reads)
    ]


def _fused_once(layer: Layer, kept: dict[Tensor, Layer], uses: Counter[Tensor]) -> Layer | None:
    """Keeps `kept` and `uses` up to date."""

    def replacing(fused: Layer, *others: Layer) -> Layer:
        for old in (layer, *others):
            uses.subtract(old.reads())
            kept.pop(old.output, None)
        uses.update(fused.reads())
        return fused

    if fused := _saving_its_input(layer):
        return replacing(fused)
    producer = kept.get(layer.input) if uses[layer.input] == 1 else None
    if producer and (fused := extended(producer, layer.epilogue, layer.output)):
        return replacing(fused, producer)
    for branch in _branches(layer, kept, uses):
        if fused := _taking_in(layer, branch):
            return replacing(fused, branch)
    return None


def fuse_pointwise(graph: LayerGraph) -> None:
    uses = count_uses(graph)
    # A fused layer takes the later place, where every tensor that it reads exists.
    kept: dict[Tensor, Layer] = {}
    for layer in graph.layers:
        while isinstance(layer.op, Pointwise) and (fused := _fused_once(layer, kept, uses)):
            layer = fused
        kept[layer.output] = layer
    graph.layers = list(kept.values())
