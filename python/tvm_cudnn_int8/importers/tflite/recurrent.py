"""The fused LSTM that Keras 2 converts to, unrolled. Keras 3's recurrent layers are loops."""

from __future__ import annotations

import numpy as np

from .builder import Builder
from .operands import FUSED, Converters, activate, clip
from .schema import Operator

# Operands, of which each group has one for the input, forget, cell and output gates.
_INPUT_WEIGHTS, _STATE_WEIGHTS, _BIASES = slice(1, 5), slice(5, 9), slice(12, 16)
_STATE = slice(18, 20)
_EXTRAS = 9, 10, 11, 16, 17, 20, 21, 22, 23
_MOST_STEPS = 1500


def _lstm(graph: Builder, op: Operator) -> None:
    data, options = op.inputs[0], op.options
    time = 0 if options.TimeMajor() else 1
    if data.scales.size:
        raise ValueError("in a full-integer model its state is int16: convert it with unroll=True")
    if op.inputs[1] is None or any(op.inputs[i] for i in _EXTRAS if i < len(op.inputs)):
        raise ValueError("coupled gates, peepholes, projections and norms are not supported")
    if not 0 < data.signature[time] <= _MOST_STEPS:
        raise ValueError(f"its sequence must have a fixed length, of at most {_MOST_STEPS:,}")

    def squash(value: str) -> str:
        kind = options.FusedActivationFunction()
        return graph.emit("Tanh", value) if kind == FUSED.TANH else activate(graph, value, kind)

    sequence, axis = graph.read(data), graph.constant([time])
    driven = [
        graph.emit("Add", graph.emit("MatMul", sequence, graph.weights(w, [1, 0])), graph.read(b))
        for w, b in zip(op.inputs[_INPUT_WEIGHTS], op.inputs[_BIASES], strict=True)
    ]
    feedback = [graph.weights(weights, [1, 0]) for weights in op.inputs[_STATE_WEIGHTS]]
    # One row of zeros suits any batch.
    hidden, cell = (
        graph.constant(np.zeros((1, state.shape[-1])), np.float32) for state in op.inputs[_STATE]
    )
    results = []
    for step in range(data.signature[time]):
        now = [graph.emit("Gather", gate, graph.constant(step), axis=time) for gate in driven]
        admit, forget, fresh, show = (
            graph.emit("Add", given, graph.emit("MatMul", hidden, weights))
            for given, weights in zip(now, feedback, strict=True)
        )
        kept = graph.emit("Mul", graph.emit("Sigmoid", forget), cell)
        admitted = graph.emit("Mul", graph.emit("Sigmoid", admit), squash(fresh))
        cell = graph.emit("Add", kept, admitted)
        if options.CellClip() > 0:
            cell = clip(graph, cell, -options.CellClip(), options.CellClip())
        hidden = graph.emit("Mul", graph.emit("Sigmoid", show), squash(cell))
        results.append(graph.emit("Unsqueeze", hidden, axis))
    graph.write(op.outputs[0], graph.emit("Concat", *results, axis=time))


CONVERTERS: Converters = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm}
