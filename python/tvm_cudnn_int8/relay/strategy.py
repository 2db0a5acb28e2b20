"""The op strategy: implementations that call our runtime, for targets with `-libs=cudnn`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relay, te, topi
from tvm.relay.op import strategy as strategies
from tvm.target import Target

from ..graph.ir.op_graph import Decline
from . import linking
from .recipe import sizes_of
from .single_op import OPS, QNN_OPS, SingleOp, single_op

# Stock TVM sends these to its own cuDNN code too, whether or not it was built with any.
_ONLY_REROUTED = ("nn.log_softmax", "nn.conv3d")
# A key of each kind of target that we serve, and such a target.
_KEYS = {"cuda": "cuda -arch=sm_75", "cpu": "llvm"}
_ABOVE_STOCK_PRIORITY = 30


def asks_for_us(target: Target | None) -> bool:
    return target is not None and target.kind.name in ("cuda", "llvm") and "cudnn" in target.libs


def _taken(name: str, attrs: Any, inputs: Sequence[Any], result: Any) -> SingleOp | None:
    with contextlib.suppress(Decline):
        return single_op(name, attrs, inputs, result) if name in OPS else None
    return None


def _call_runtime(taken: SingleOp, inputs: Sequence[te.Tensor], result: Any) -> list[te.Tensor]:
    name, program = linking.compile_region(taken.region)
    linking.provide(name, program)

    def call(buffers: Sequence[tvm.tir.Buffer], outputs: Sequence[tvm.tir.Buffer]) -> Any:
        arguments = [_viewed_as(buffers[index], shape) for index, shape in taken.arguments]
        return tvm.tir.call_packed(name, *arguments, *outputs)

    shape = [inputs[0].shape[0], *result.shape[1:]]
    return [te.extern(shape, list(inputs), call, name="cudnn_int8", dtype=result.dtype)]


def _viewed_as(buffer: tvm.tir.Buffer, shape: Sequence[Any]) -> tvm.tir.Buffer:
    """Weights may be passed as another shape of the same elements."""
    if sizes_of(buffer.shape) == tuple(shape):
        return buffer
    return tvm.tir.decl_buffer(
        shape, buffer.dtype, data=buffer.data, elem_offset=buffer.elem_offset
    )


def _our_strategy(name: str, taken: SingleOp, source: str, result: str) -> relay.op.OpStrategy:
    types = source if source == result and "float" in source else f"{source}_to_{result}"
    strategy = relay.op.OpStrategy()
    strategy.add_implementation(
        lambda _attrs, inputs, out_type: _call_runtime(taken, inputs, out_type),
        strategies.wrap_topi_schedule(topi.generic.schedule_extern),
        name=f"{name.removeprefix('nn.')}_{types}.cudnn",
        plevel=_ABOVE_STOCK_PRIORITY,
    )
    return strategy


def _stock_strategy(stock: Any, attrs: Any, inputs: Any, out_type: Any, target: Target) -> Any:
    """With TVM's own cuDNN code only where that exists and can work."""
    if tvm.get_global_func("tvm.contrib.cudnn.exists", allow_missing=True) and all(
        "float" in tensor.dtype for tensor in inputs
    ):
        with contextlib.suppress(AssertionError, RuntimeError):  # its ways to refuse a layout
            return stock(attrs, inputs, out_type, target)
    others = [str(library) for library in target.libs if library != "cudnn"]
    return stock(attrs, inputs, out_type, Target({**target.export(), "libs": others}))


def _strategy(name: str, stock: Any, attrs: Any, inputs: Any, out_type: Any, target: Target) -> Any:
    if not asks_for_us(target):
        return stock(attrs, inputs, out_type, target)
    if taken := _taken(name, attrs, inputs, out_type):
        return _our_strategy(name, taken, inputs[0].dtype, out_type.dtype)
    return _stock_strategy(stock, attrs, inputs, out_type, target)


def _intercept(name: str, attribute: str, rewrite: Callable[..., Any]) -> None:
    """For our targets, `rewrite` stands in for the op's own rewriter, which it gets first."""
    op = relay.op.get(name)
    stock = op.get_attr(attribute)

    def dispatch(*arguments: Any) -> Any:
        return rewrite(stock, *arguments) if asks_for_us(Target.current()) else stock(*arguments)

    if stock is not None:
        op.reset_attr(attribute)  # and not a higher level, which would hide a user's own
        op.set_attr(attribute, dispatch)


def _unless_taken(name: str, stock: Any, attrs: Any, inputs: Any, *types: Any) -> Any:
    """Stock TVM pads an op, or changes its layout, to suit its own schedules."""
    # Legalization lists the result's type after the inputs', and the other passes it apart.
    every: list[Any] = [*types[0], *types[1:]]
    return None if _taken(name, attrs, every[:-1], every[-1]) else stock(attrs, inputs, *types)


def _as_for_cuda(stock: Any, *arguments: Any) -> Any:
    """For most CPUs, TVM would widen the bytes to int16."""
    with Target(_KEYS["cuda"]):
        return stock(*arguments)


def register_strategies() -> None:
    for name in (*OPS, *_ONLY_REROUTED):
        generic = getattr(strategies, f"{name.removeprefix('nn.')}_strategy")
        for key, target in _KEYS.items():
            with Target(target):
                stock = generic.generic_func_node.get_packed_func()
            generic.register(key, functools.partial(_strategy, name, stock), override=True)
    for name in OPS:
        for attribute in ("FTVMLegalize", "FTVMAlterOpLayout"):
            _intercept(name, attribute, functools.partial(_unless_taken, name))
    for name in QNN_OPS:
        _intercept(name, "FTVMQnnLegalize", _as_for_cuda)
