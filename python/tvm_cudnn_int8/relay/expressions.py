"""Walks and rewrites Relay expressions, without recursion: networks are deep."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from tvm import relay

Operands = Callable[[relay.Expr], Sequence[relay.Expr]]


def operands_of(expr: relay.Expr) -> list[relay.Expr]:
    """None for what opens a scope, such as a `let`, an `if` or a function: those are left whole."""
    if isinstance(expr, relay.Call):
        return list(expr.args)
    if isinstance(expr, relay.Tuple):
        return list(expr.fields)
    return [expr.tuple_value] if isinstance(expr, relay.TupleGetItem) else []


def producers_first(root: relay.Expr, operands: Operands) -> Iterator[relay.Expr]:
    seen = {root}
    stack = [(root, iter(operands(root)))]
    while stack:
        fresh = next((operand for operand in stack[-1][1] if operand not in seen), None)
        if fresh is None:
            yield stack.pop()[0]
        else:
            seen.add(fresh)
            stack.append((fresh, iter(operands(fresh))))


def with_operands(expr: relay.Expr, operands: Sequence[relay.Expr]) -> relay.Expr:
    if isinstance(expr, relay.Call):
        return relay.Call(expr.op, operands, expr.attrs, span=expr.span)
    if isinstance(expr, relay.Tuple):
        return relay.Tuple(operands, expr.span)
    if isinstance(expr, relay.TupleGetItem):
        return relay.TupleGetItem(operands[0], expr.index, expr.span)
    return expr


def substitute(root: relay.Expr, replacements: Mapping[relay.Expr, relay.Expr]) -> relay.Expr:
    new = dict(replacements)
    for expr in producers_first(root, lambda e: [] if e in replacements else operands_of(e)):
        if expr not in new:
            new[expr] = with_operands(expr, [new[operand] for operand in operands_of(expr)])
    return new[root]
