"""LSTM, GRU and RNN: one product with the inputs of all steps, then a loop on the host.

This file has no `annotations` import, since TVMScript evaluates them.
"""

# mypy: disable-error-code="valid-type"

import functools
from collections.abc import Callable
from typing import Any

from tvm import relax, te, tirx
from tvm.script import tirx as T

from ...relax.host_calls import ON_HOST
from ..size_algebra import are_same, is_open
from .open_shapes import checked_shape
from .operands import (
    Attributes,
    Converter,
    Inputs,
    cast,
    compute,
    constant,
    dtype_of,
    sizes_of,
    typed,
)

op = relax.op
Activation = Callable[[Any], Any]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": [b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}
# Each with the defaults of its alpha and beta, as far as it has them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "elu": (lambda x, a: tirx.Select(x >= 0, x, a * (tirx.exp(x) - 1)), (1,)),
    "hardsigmoid": (lambda x, a, b: tirx.min(tirx.max(a * x + b, 0), 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, a: tirx.Select(x >= 0, x, a * x), (0.01,)),
    "relu": (lambda x: tirx.max(x, 0), ()),
    "scaledtanh": (lambda x, a, b: a * tirx.tanh(b * x), (1, 1)),
    "sigmoid": (tirx.sigmoid, ()),
    "softplus": (lambda x: tirx.max(x, 0) + tirx.log(1 + tirx.exp(-tirx.abs(x))), ()),
    "softsign": (lambda x: x / (1 + tirx.abs(x)), ()),
    "tanh": (tirx.tanh, ()),
    "thresholdedrelu": (lambda x, a: x * (x > a).astype(str(x.ty)), (1,)),
}


def _activations(names: list[bytes], attrs: Attributes) -> list[Activation]:
    """Alphas and betas go, in order, to the activations that have one."""
    given = [iter(attrs.get(f"activation_{letter}", ())) for letter in ("alpha", "beta")]

    def activation(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"its activation {name} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = list(map(next, given, defaults))
        return lambda x: function(x, *settings)

    return [activation(name.decode()) for name in names]


def _loop(
    kind: str, size: int, backwards: bool, functions: list[Activation], attrs: Attributes
) -> tirx.PrimFunc:
    """One direction. `own` is what the state adds to each gate, and `fed` what the input does."""
    width, limit = _GATES[kind] * size, attrs.get("clip")
    f, g, h = (functions * 3)[:3]
    # The last gate of such a GRU sees the state only through the reset gate.
    resets_first = kind == "GRU" and not attrs.get("linear_before_reset")
    plain = 2 * size if resets_first else width

    def clip(x: Any) -> Any:
        return x if limit is None else tirx.max(tirx.min(x, limit), -limit)

    def reset(fed: Any, own: Any, time: Any, row: Any, unit: Any) -> Any:
        return f(clip(fed[time, row, size + unit] + own[size + unit]))

    def step(fed: Any, own: Any, peep: Any, state: Any, cell: Any, at: Any) -> tuple[Any, Any]:
        """A unit's next state and cell."""
        time, row, unit = at
        places = [gate * size + unit for gate in range(_GATES[kind])]
        sums = [fed[time, row, place] + own[place] for place in places]
        if kind == "RNN":
            return f(clip(sums[0])), cell
        if kind == "GRU":
            if not resets_first:
                sums[2] = fed[time, row, places[2]] + reset(fed, own, *at) * own[places[2]]
            update = f(clip(sums[0]))
            return (1 - update) * g(clip(sums[2])) + update * state, cell
        admit, forget = (f(clip(sums[gate] + peep[places[gate]] * cell)) for gate in (0, 2))
        cell = (1 - admit if attrs.get("input_forget") else forget) * cell + admit * g(
            clip(sums[3])
        )
        return f(clip(sums[1] + peep[places[1]] * cell)) * h(cell), cell

    @T.prim_func(private=True, s_tir=True)
    def loop(
        fed_in: T.handle,
        weights: T.Buffer((size, width), "float32"),
        bias: T.Buffer((width,), "float32"),
        peep: T.Buffer((3 * size,), "float32"),
        lengths_in: T.handle,
        state_in: T.handle,
        cell_in: T.handle,
        states_out: T.handle,
        state_out: T.handle,
        cell_out: T.handle,
    ) -> None:
        steps, batch = T.int64(), T.int64()
        fed = T.match_buffer(fed_in, (steps, batch, width), "float32")
        lengths = T.match_buffer(lengths_in, (batch,), "int64")
        first_state = T.match_buffer(state_in, (batch, size), "float32")
        first_cell = T.match_buffer(cell_in, (batch, size), "float32")
        states = T.match_buffer(states_out, (steps, batch, size), "float32")
        state = T.match_buffer(state_out, (batch, size), "float32")
        cell = T.match_buffer(cell_out, (batch, size), "float32")
        own = T.alloc_buffer((width,), "float32")
        for time, row, unit in T.grid(steps, batch, size):
            states[time, row, unit] = 0
        for row in range(batch):
            length = T.min(lengths[row], steps)
            for unit in range(size):
                state[row, unit] = T.Select(length > 0, first_state[row, unit], T.float32(0))
                cell[row, unit] = T.Select(length > 0, first_cell[row, unit], T.float32(0))
            for turn in range(length):
                time = T.Select(backwards, length - 1 - turn, turn)
                for gate in range(width):
                    own[gate] = bias[gate]
                for unit, gate in T.grid(size, plain):
                    own[gate] += state[row, unit] * weights[unit, gate]
                if resets_first:
                    for unit in range(size):
                        seen = reset(fed, own, time, row, unit) * state[row, unit]
                        for gate in range(plain, width):
                            own[gate] += seen * weights[unit, gate]
                for unit in range(size):
                    both = T.meta_var(
                        step(fed, own, peep, state[row, unit], cell[row, unit], (time, row, unit))
                    )
                    states[time, row, unit] = both[0]
                    cell[row, unit] = both[1]
                    state[row, unit] = states[time, row, unit]

    return loop.with_attr(ON_HOST)


def _transposed(matrices: relax.Expr) -> relax.Expr:
    if (array := constant(matrices)) is not None:
        return relax.const(array.swapaxes(1, 2))
    return typed(op.permute_dims(matrices, [0, 2, 1]))


def _with_batch(state: relax.Expr, batch: Any) -> relax.Expr:
    directions, own, size = sizes_of(state)
    return state if are_same(own, batch) else checked_shape(state, [directions, batch, size])


def _recurrent(kind: str, inputs: Inputs, attrs: Attributes) -> list[relax.Expr]:
    builder, dtype = relax.BlockBuilder.current(), dtype_of(inputs[0])
    if dtype == "float64":
        raise ValueError("it runs in float32 or float16, not float64")
    lengths, batch_first = inputs[4], attrs.get("layout")
    x, weights, recurrence, biases, _, state, cell, peepholes = (
        None if given is None else cast(given, "float32") for given in [*inputs, *[None] * 3][:8]
    )

    def swapped(tensor: Any) -> Any:
        """Between time or direction first, and the batch first."""
        if tensor is None or not batch_first:
            return tensor
        return typed(op.permute_dims(tensor, [1, 0, 2]))

    weights, recurrence = _transposed(weights), _transposed(recurrence)
    x, state, cell = map(swapped, (x, state, cell))
    (steps, batch, _), (directions, size, width) = sizes_of(x), sizes_of(recurrence)
    state, cell = (None if given is None else _with_batch(given, batch) for given in (state, cell))
    if lengths is None:
        lengths = compute("lengths", [batch], lambda _: tirx.const(2**62, "int64"))
    count = len(_USUAL[kind])
    functions = _activations(list(attrs.get("activations", _USUAL[kind] * directions)), attrs)

    def direction(index: int) -> list[relax.Expr]:
        def part(tensor: relax.Expr | None, shape: list[Any], first: int = 0) -> relax.Expr:
            def element(whole: te.Tensor, *at: Any) -> Any:
                return whole[(index, *at[:-1], first + at[-1])]

            if tensor is None:
                return op.zeros(shape, "float32")
            if (array := constant(tensor)) is not None and not any(map(is_open, shape)):
                return relax.const(array[index, ..., first : first + shape[-1]])
            return compute("direction", shape, element, tensor)

        fed = op.matmul(x, part(weights, sizes_of(weights)[1:]))
        arguments = [
            op.add(fed, part(biases, [width])),
            part(recurrence, [size, width]),
            part(biases, [width], width),
            part(peepholes, [3 * size]),
            cast(lengths, "int64"),
            part(state, [batch, size]),
            part(cell, [batch, size]),
        ]
        backwards = bool(index) or attrs.get("direction") == b"reverse"
        loop = _loop(kind, size, backwards, functions[index * count :][:count], attrs)
        shapes = [steps, batch, size], [batch, size], [batch, size]
        types = [relax.TensorType(shape, "float32") for shape in shapes]
        call = builder.emit(relax.call_tir(builder.add_func(loop, kind.lower()), arguments, types))
        return [builder.emit(relax.TupleGetItem(call, output)) for output in range(3)]

    states, state, cell = (
        op.concat([op.expand_dims(part, axis) for part in parts], axis)
        for axis, *parts in zip((1, 0, 0), *map(direction, range(directions)), strict=True)
    )
    if batch_first:
        states = op.permute_dims(states, [2, 0, 1, 3])
    return [cast(result, dtype) for result in (states, swapped(state), swapped(cell))]


CONVERTERS: dict[str, Converter] = {kind: functools.partial(_recurrent, kind) for kind in _GATES}
