"""Which saved values an epilogue needs, and the registers that keep them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from ..ir.steps import CombineSaved, CombineStep, MultiplySaved, Save, Step


def registers_read(step: Step) -> list[int]:
    read = [step.register] if isinstance(step, MultiplySaved | CombineSaved) else []
    if isinstance(step, CombineStep) and step.operator.condition is not None:
        read.append(step.operator.condition)
    return read


def live_registers(steps: Sequence[Step]) -> set[int]:
    """Those that the steps read before they write them."""
    live: set[int] = set()
    for step in reversed(steps):
        if isinstance(step, Save):
            live.discard(step.register)
        live.update(registers_read(step))
    return live


def unused_register(steps: Sequence[Step]) -> int:
    """No higher one is used either."""
    return 1 + max((step.register for step in steps if isinstance(step, Save)), default=-1)


def renamed(step: Step, name: Callable[[int], int]) -> Step:
    if isinstance(step, Save | MultiplySaved | CombineSaved):
        step = dataclasses.replace(step, register=name(step.register))
    if isinstance(step, CombineStep) and step.operator.condition is not None:
        operator = dataclasses.replace(step.operator, condition=name(step.operator.condition))
        step = dataclasses.replace(step, operator=operator)
    return step


def _by_value(steps: Sequence[Step]) -> list[Step]:
    """With a register for each value, which is saved once and not restored over itself."""
    result: list[Step] = []
    held: dict[int, int] = {}
    current: int | None = None  # the register that holds v, if one does
    for place, step in enumerate(steps):
        if isinstance(step, Save):
            if current is None:
                result.append(Save(current := place))
            held[step.register] = current
            continue
        step = renamed(step, held.__getitem__)
        restored = step.register if isinstance(step, CombineSaved) and step.restores else None
        if restored is None or restored != current:
            result.append(step)
        current = restored
    return result


def allocated(steps: Sequence[Step]) -> list[Step]:
    """With no save that is never read, and in the lowest registers."""
    steps = _by_value(steps)
    last_read = {value: place for place, step in enumerate(steps) for value in registers_read(step)}
    register_of: dict[int, int] = {}
    result = []
    for place, step in enumerate(steps):
        if isinstance(step, Save):
            if step.register not in last_read:
                continue
            taken = {index for value, index in register_of.items() if last_read[value] > place}
            register_of[step.register] = next(i for i in itertools.count() if i not in taken)
        result.append(renamed(step, register_of.__getitem__))
    return result
