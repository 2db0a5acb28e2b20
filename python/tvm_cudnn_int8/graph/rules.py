"""What open sizes must satisfy for a network to run, and sizes that do."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .ir.op_graph import Multiple, Node, OpGraph, Value
from .ir.symbolic.algebra import equal, less
from .ir.symbolic.arrays import OpenArray
from .ir.symbolic.expr import Expr, atom, evaluate, extreme, leaves, only_atom
from .ops import REDUCTIONS, AveragePool2d, Einsum, Identity, MaxPool2d, Pad, Sum, Take, Where
from .patterns.algebra import made_by

# Sizes to try as examples. Small ones come first, since a large one may pass the engine's limits.
_EXAMPLES = np.concatenate([np.arange(32, 4097), np.arange(31, 0, -1)])


class Rule(NamedTuple):
    holds: int  # a formula that is 1 or 0
    text: str  # empty if only the example must keep it


def _plain(size: int) -> str:
    one = only_atom(size)
    return one.text[1:-1] if one and one.op == "floor_divide" else str(size)


def _at_most(name: str, size: int, high: int) -> Rule:
    return Rule(less(size - 1, high), f"{name} needs {_plain(size)} to be at most {_plain(high)}")


def must_equal(name: str, first: int, second: int) -> Rule:
    for cut, size in ((only_atom(first), second), (only_atom(second), first)):
        if cut and cut.op == "minimum" and cut.args[0] == size:
            return _at_most(name, *cut.args)
    return Rule(equal(first, second), f"{name} needs {_plain(first)} to equal {_plain(second)}")


def _at_least(name: str, size: int, low: int) -> Rule:
    return Rule(less(low - 1, size), f"{name} needs {_plain(size)} to be at least {low}")


def _not_negative(name: str, size: int) -> Iterator[Rule]:
    """The algebra takes each open size to be at least 1, and so would drop this rule."""
    if not evaluate(size, lambda _: np.float64(0)) >= 0:
        yield _at_least(name, size, 0)._replace(holds=atom("less", -1, size))


def _sizes(value: Value) -> Iterator[int]:
    """Without an open batch."""
    for size in value.shape or ():
        each = size.factor if isinstance(size, Multiple) else size
        if not isinstance(each, str):
            yield each


def _rules_of_take(node: Node, op: Take) -> Iterator[Rule]:
    """Such as a sequence that is longer than its table of positions."""
    data, indices = node.inputs
    size = data.shape[op.axis] if data.shape else ""
    if indices.constant and not isinstance(size, str) and op.mode != "clip":
        known = indices.constant.values
        if isinstance(known, OpenArray):
            low, high = extreme(known.element, -1), extreme(known.element, 1)
        else:
            low, high = int(known.min(initial=0)), int(known.max(initial=0))
        for count in (high + 1, -low):
            if leaves(count - size, "size") and not leaves(count, "index"):
                yield _at_most(node.name, count, size)


def rules_of(graph: OpGraph, claimed: set[Node]) -> Iterator[Rule]:
    """A tensor may be empty, though not in the example.

    Runtimes disagree on a window that is larger than its input, so that is refused.
    """
    ports = {value.producer for node in claimed for value in node.activations()}
    for node in graph.nodes:
        has_window = node.op.is_convolution or isinstance(node.op, MaxPool2d | AveragePool2d)
        for size in _sizes(node.output):
            if isinstance(size, Expr):
                yield _at_least(node.name, size, int(has_window and node in claimed))
                if has_window or isinstance(node.op, Pad):
                    yield from _not_negative(node.name, size)
                if node in claimed or node in ports or node.output.constant:
                    yield Rule(less(0, size), "")
        if isinstance(node.op, Take):
            yield from _rules_of_take(node, node.op)


@dataclass
class OpenSizes:
    """The sizes of a model's inputs, the batch aside, that only a call tells."""

    inputs: dict[str, str]  # for each size's name, the first input that has it
    rules: dict[int, str] = field(default_factory=dict)

    def require(self, rules: Iterable[Rule]) -> None:
        for holds, text in rules:
            if holds != 1 and not self.rules.get(holds):
                self.rules[holds] = text

    def drop_guard(self, node: Node) -> None:
        """Makes a rule of where(count > 0, a reduction over that count, its empty value)."""
        if not self.inputs or not isinstance(node.op, Where) or not node.inputs[0].constant:
            return
        holds, result = node.inputs[0].constant.values, node.inputs[1]
        maker = made_by(result, Einsum, *REDUCTIONS.values())
        if holds.ndim or result.shape != node.output.shape:
            return
        if isinstance(holds, OpenArray):
            test = only_atom(holds.element)
            if not (maker and test and test.op == "less" and test.args[0] == 0):
                return
            if math.prod(_sizes(maker.inputs[0])) % test.args[1] != 0:
                return
            rule = _at_least(node.name, test.args[1], 1)
            # The engine's sum over nothing is 0 too.
            self.require([rule._replace(text="") if isinstance(maker.op, Einsum | Sum) else rule])
        elif not holds:
            return
        node.op, node.inputs = Identity(), [result]

    def _fit(self, rules: Iterable[int], sizes: dict[str, np.ndarray]) -> np.ndarray:
        held = (evaluate(rule, lambda leaf: sizes[leaf.args[0]]) > 0 for rule in rules)
        return math.prod(held, start=np.ones(len(_EXAMPLES), bool))

    def example(self) -> Sequence[int] | None:
        """A value for each size, which together break no rule."""
        sizes = dict.fromkeys(self.inputs, _EXAMPLES)
        if not self._fit(self.rules, sizes).any():  # they cannot all be equal
            for name in self.inputs:
                own = (r for r in self.rules if {x.args[0] for x in leaves(r)} == {name})
                sizes[name] = np.resize(_EXAMPLES[self._fit(own, sizes)], len(_EXAMPLES))
        fits = self._fit(self.rules, sizes) & (np.min([*sizes.values()], 0) > 0)
        return [int(values[fits.argmax()]) for values in sizes.values()] if fits.any() else None
