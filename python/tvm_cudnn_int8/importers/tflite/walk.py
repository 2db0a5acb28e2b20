"""Goes through a model's ops in order: folds each, or adds it to the ONNX graph. Unrolls loops."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Iterable, Sequence

import onnx

from .builder import Builder
from .folding import FOLDED, fold
from .operators import OPERATORS
from .rewrites import Producers, rejoin
from .scales import as_interpreted
from .schema import Graph, Model, Operator, Tensor

_MOST_UNROLLED = 50_000  # ops, which is some 1,500 steps of an LSTM
_MOST_NESTED = 8
_FAULTS = (
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error),
    *(onnx.checker.ValidationError, onnx.shape_inference.InferenceError),
)
_CAUSES = {
    **dict.fromkeys(
        ("ASSIGN_VARIABLE", "READ_VARIABLE", "VAR_HANDLE"), "it keeps state between calls"
    ),
    **dict.fromkeys(
        ("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM"), "it draws random numbers"
    ),
    **dict.fromkeys(("UNIQUE", "WHERE"), "the size of its result depends on the data"),
    **dict.fromkeys(("COMPLEX_ABS", "IMAG", "REAL", "RFFT2D"), "it has complex numbers"),
    "IF": "it branches on the data",
}


class Refusal(Exception):
    """Its text follows the file's name."""


def _needed(graph: Graph) -> list[Operator]:
    wanted, kept = set(graph.outputs), []
    for operator in reversed(graph.operators):
        # A variable is assigned by an op that has no result.
        if wanted.intersection(operator.outputs) or operator.kind == "ASSIGN_VARIABLE":
            wanted.update(operator.inputs)
            kept.append(operator)
    return kept[::-1]


def _require_supported(operators: Iterable[Operator]) -> None:
    kinds = {operator.kind for operator in operators} - {*OPERATORS, *FOLDED, "WHILE"}
    if kinds:
        named = [f"{kind} ({_CAUSES[kind]})" if kind in _CAUSES else kind for kind in sorted(kinds)]
        raise Refusal(f"has TFLite ops that are not supported: {', '.join(named)}")


def _require_readable(tensors: Iterable[Tensor | None]) -> None:
    for tensor in filter(None, tensors):
        if tensor.flaw:
            raise ValueError(f"{tensor.name!r} {tensor.flaw}")


class _Walk:
    def __init__(self, model: Model) -> None:
        self.graphs = model.graphs
        self.builder = Builder(model.graphs[0].inputs, model.input_names)
        self.producers: Producers = {}
        self.unrolled = self.depth = 0

    def run(self, operators: Sequence[Operator]) -> None:
        _require_supported(operators)
        for operator in operators:
            name = self.builder.node_name = operator.outputs[0].name
            try:
                _require_readable([*operator.inputs, *operator.outputs])
                self.add(operator)
            except _FAULTS as error:
                cause = " ".join(str(error).split())
                where = f"{operator.kind} {name!r}"
                raise Refusal(f"has an op that cannot be imported, {where}: {cause}") from error

    def add(self, operator: Operator) -> None:
        if operator.kind == "WHILE":
            return self.unroll(operator)
        if fold(operator):
            return None
        if operator.kind not in OPERATORS:
            raise ValueError("its operands must be constants")
        for part in rejoin(operator, self.producers):
            OPERATORS[part.kind](self.builder, as_interpreted(part, self.builder))
            self.producers |= dict.fromkeys(part.outputs, part)
        return None

    def call(self, index: int, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Adds a copy of a subgraph."""
        graph = self.graphs[index]
        copies = dict(zip(graph.inputs, arguments, strict=True))
        operators = []
        for operator in _needed(graph):
            inputs = [copies.get(tensor, tensor) for tensor in operator.inputs]
            outputs = [dataclasses.replace(tensor) for tensor in operator.outputs]
            copies.update(zip(operator.outputs, outputs, strict=True))
            operators.append(dataclasses.replace(operator, inputs=inputs, outputs=outputs))
        self.unrolled += len(operators) + 1
        if self.unrolled > _MOST_UNROLLED or self.depth > _MOST_NESTED:
            raise ValueError(f"unrolled, the loops have more than {_MOST_UNROLLED:,} ops")
        self.depth += 1
        self.run(operators)
        self.depth -= 1
        return [copies.get(tensor, tensor) for tensor in graph.outputs]

    def unroll(self, loop: Operator) -> None:
        state = loop.inputs
        while True:
            (goes_on,) = self.call(loop.options.CondSubgraphIndex(), state)
            if goes_on.data is None:
                raise ValueError("its number of steps, such as a sequence's length, must be fixed")
            if not goes_on.data.item():
                break
            state = self.call(loop.options.BodySubgraphIndex(), state)
        for result, value in zip(loop.outputs, state, strict=True):
            self.builder.alias(result, value)


def convert(model: Model) -> onnx.ModelProto:
    main = model.graphs[0]
    operators = _needed(main)
    _require_supported(operators)
    try:
        _require_readable([*main.inputs, *main.outputs])
        walk = _Walk(model)
        walk.run(operators)
        return walk.builder.finish(main.outputs, model.output_names)
    except _FAULTS as error:
        raise Refusal(f"has an input or output that cannot be imported: {error}") from error
