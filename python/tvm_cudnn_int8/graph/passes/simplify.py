"""Shortens epilogues by algebra: scales move to the front and merge, and clamps join roundings.

scale, bias, add skip * s, clamp(0, inf), scale by 1/t, round(-128, 127)
scale and bias, add skip * s/t, round(0, 127)

Integer steps merge likewise, and keep every bit.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ..ir.layers import Layer, LayerGraph
from ..ir.steps import (
    AddTensor,
    Affine,
    Clamp,
    CombineStep,
    Function,
    IntegerAffine,
    IntegerClamp,
    IntegerShift,
    LeakyRelu,
    MultiplySaved,
    MultiplyTensor,
    Operator,
    Round,
    RoundAway,
    RoundFloat16,
    Step,
    Truncate,
    Wrap,
    spelled_out,
    wrapped,
)
from .ranges import ANY_INT32, Known, after, at_start, is_integer_shift, is_one, within


def _does_nothing(step: Step, known: Known) -> bool:
    if isinstance(step, Round | Clamp | IntegerClamp):
        return known.integers_within(step.low, step.high)
    if isinstance(step, Wrap):
        return known.integers_within(step.low, step.low + 255)
    if isinstance(step, RoundAway | Truncate):
        return known.is_exact_in_float32
    if isinstance(step, IntegerAffine):
        return bool(np.all(step.scale == 1)) and not np.any(step.bias)
    if isinstance(step, IntegerShift):
        return step.bits == 0
    return isinstance(step, Affine) and is_one(step.scale) and not np.any(step.bias)


def _merged(first: Affine, second: Affine) -> Affine:
    return Affine(first.scale * second.scale, first.bias * second.scale + second.bias)


def _fits_float32(step: Affine) -> bool:
    """A mask's constant is often the lowest float32, with no room for another factor."""
    return max(np.abs(step.scale).max(), np.abs(step.bias).max()) <= float(np.finfo("float32").max)


def _is_rectifier(step: Step) -> bool:
    is_prelu = isinstance(step, CombineStep) and step.operator == Operator("prelu")
    return is_prelu or isinstance(step, LeakyRelu)


def _move_affine_forward(first: Step, second: Affine, known: Known) -> list[Step] | None:
    scale, bias = second.scale, second.bias
    if isinstance(first, Affine):
        # (q - zero point) * s gives exactly 0 at the zero point, and q * s - constant does not.
        is_shifted = known.is_integer and is_integer_shift(first) and not is_one(scale)
        if is_shifted and (np.ndim(first.bias) == 0 or not np.any(bias)):
            return None
        merged = _merged(first, second)
        return [merged] if _fits_float32(merged) else None
    if isinstance(first, AddTensor) and np.ndim(scale) == 0:
        return [second, dataclasses.replace(first, scale=first.scale * float(scale))]
    if isinstance(first, Clamp) and np.ndim(scale) == np.ndim(bias) == 0 and scale > 0:
        low, high = (float(bound * scale + bias) for bound in (first.low, first.high))
        return [second, Clamp(low, high)]
    commutes = isinstance(first, MultiplyTensor | MultiplySaved) or (
        _is_rectifier(first) and np.all(scale > 0)
    )
    return [second, first] if commutes and not np.any(bias) else None


def _is_float16(number: float) -> bool:
    with np.errstate(over="ignore"):
        return float(np.float16(number)) == number


def _rewrite_floats(first: Step, second: Step, known: Known) -> list[Step] | None:
    if isinstance(second, Affine):
        return _move_affine_forward(first, second, known)
    if isinstance(first, Clamp) and isinstance(second, Clamp):
        return [Clamp(within(first.low, second), within(first.high, second))]
    # Rounding never reorders values, so it can be applied to the bounds instead.
    if isinstance(first, Clamp | Round) and isinstance(second, Round):
        return [Round(round(within(first.low, second)), round(within(first.high, second)))]
    if isinstance(first, Round) and isinstance(second, Clamp):
        low, high = within(first.low, second), within(first.high, second)
        return None if low % 1 or high % 1 else [Round(int(low), int(high))]
    if isinstance(first, RoundFloat16) and isinstance(second, Clamp):
        return [second, first] if _is_float16(second.low) and _is_float16(second.high) else None
    if isinstance(first, RoundFloat16 | RoundAway) and second == first:
        return [first]
    return None


def _rewrite_after_clamp(first: IntegerClamp, second: Step, known: Known) -> list[Step] | None:
    """Clamps move to the end, where they merge."""
    if isinstance(second, IntegerShift):
        return [second, IntegerClamp(first.low >> second.bits, first.high >> second.bits)]
    if isinstance(second, IntegerAffine) and np.ndim(second.scale) == np.ndim(second.bias) == 0:
        ends = after(second, after(first, known))
        if second.scale > 0 and ANY_INT32 not in (ends, after(second, known)):  # nothing wraps
            return [second, IntegerClamp(int(ends.low), int(ends.high))]
    return None


def _rewrite_integers(first: Step, second: Step, known: Known) -> list[Step] | None:
    if isinstance(first, IntegerAffine) and isinstance(second, IntegerAffine):
        bias = wrapped(first.bias * second.scale + second.bias)
        return [IntegerAffine(wrapped(first.scale * second.scale), bias)]
    if isinstance(first, IntegerClamp | Round) and isinstance(second, IntegerClamp):
        return [type(first)(int(within(first.low, second)), int(within(first.high, second)))]
    if isinstance(first, IntegerClamp):
        return _rewrite_after_clamp(first, second, known)
    # Back past a zero point, to meet the rounding before it.
    if isinstance(first, Affine) and isinstance(second, IntegerClamp) and np.ndim(first.bias) == 0:
        shift = int(first.bias) if is_integer_shift(first) and known.is_exact_in_float32 else 0
        if shift:
            low, high = (within(end + shift, second) - shift for end in (known.low, known.high))
            return [IntegerClamp(int(low), int(high)), first]
    return None


def simplified(layer: Layer) -> list[Step]:
    done: list[Step] = []
    known = [at_start(layer)]  # before each step of `done`, and after the last
    pending = layer.epilogue[::-1]
    while pending:
        step = pending.pop()
        if _does_nothing(step, known[-1]):
            continue
        if done and (
            better := _rewrite_floats(done[-1], step, known[-2])
            or _rewrite_integers(done[-1], step, known[-2])
        ):
            del done[-1], known[-1]
            pending += better[::-1]
        else:
            done.append(step)
            known.append(after(step, known[-1]))
    return done


def simplify_epilogues(graph: LayerGraph) -> None:
    for layer in graph.layers:
        layer.epilogue = simplified(layer)


def _with_one_channel_affine(steps: list[Step]) -> list[Step]:
    """Zero points by channel need no step of their own before a rounding, which restores the 0."""
    match steps:
        case [Affine() as shift, Affine() as scaling, Round(), *_] if np.ndim(shift.bias):
            return [_merged(shift, scaling), *steps[2:]]
    return steps


def _with_zero_point_first(steps: list[Step]) -> list[Step]:
    """The store then does the rounding. Only ties would tell, and GELU is not exact anyway."""
    match steps[-4:]:
        case [
            Function("gelu" | "gelu_tanh"),
            Affine() as scaling,
            Round(low, high),
            Affine() as shift,
        ]:
            if is_integer_shift(shift) and np.ndim(shift.bias) == 0:
                rounding = Round(low + int(shift.bias), high + int(shift.bias))
                return [*steps[:-3], _merged(scaling, shift), rounding]
    return steps


def finish_epilogues(graph: LayerGraph) -> None:
    """Leaves only steps that the format has, and no rounding that the store does anyway."""
    for layer in graph.layers:
        layer.epilogue = _with_zero_point_first(_with_one_channel_affine(layer.epilogue))
        layer.epilogue = spelled_out(layer.epilogue)
        layer.epilogue = simplified(layer)
        if layer.output.dtype == "float16" and layer.epilogue[-1:] == [RoundFloat16()]:
            layer.epilogue.pop()
