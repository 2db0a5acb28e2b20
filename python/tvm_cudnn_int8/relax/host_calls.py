"""Puts copies around the calls that run on the host, in a model whose tensors are on a GPU.

    y = call_tir(on_host, x)

    x_host, y_host = to_device(x, CPU), to_device(empty, CPU)
    on_host(x_host, y_host)
    y = to_device(y_host, the VM's device)

Our runtime serves `to_device`, so that the copies follow the current stream.
"""

import re
import warnings
from collections.abc import Sequence

import tvm
from tvm import relax
from tvm.relax.transform.legalize_ops.inspect_op import TVMStructFieldKind
from tvm.script import tirx as T

from .._runtime.onnxruntime_calls import RUN_PART

ON_HOST = {"tirx.is_host_func": True, "tirx.is_scheduled": True}
_CPU = tuple(map(relax.prim_value, (tvm.cpu().dlpack_device_type(), 0)))
_IN_NUMPY = ("relax.run.nonzero", "relax.run.shape_to_tensor", "relax.run.unique")


def is_on_host(function: tvm.ir.BaseFunc) -> bool:
    return bool(function.attrs.get("tirx.is_host_func"))


def _field_reader(field: int) -> tvm.tirx.PrimFunc:
    @T.prim_func(private=True, s_tir=True)
    def read(tensor: T.handle) -> T.int64:
        return T.Cast("int64", T.tvm_struct_get(tensor, 0, field, "int32"))

    return read.with_attr(ON_HOST)


def _callee(call: relax.Call) -> str:
    if isinstance(call.op, relax.ExternFunc):
        return str(call.op.global_symbol)
    return str(call.op.name) if isinstance(call.op, tvm.ir.Op) else ""


@relax.expr_functor.mutator
class _Copier(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        self.mod = mod
        self.host_ops: list[str] = []

    def copy(self, value: relax.Expr, device: tuple[relax.Expr, ...]) -> relax.Expr:
        emit = self.builder_.emit
        if isinstance(value.ty, relax.TupleType):
            parts = (emit(relax.TupleGetItem(value, i)) for i in range(len(value.ty.fields)))
            return relax.Tuple([self.copy(part, device) for part in parts])
        if not isinstance(value.ty, relax.TensorType):
            return value
        to_device = relax.ExternFunc("vm.builtin.to_device")
        return emit(relax.Call(to_device, [value, *device], ty_args=[value.ty]))

    def device_of_vm(self) -> tuple[relax.Expr, ...]:
        """Only known at run time. The VM keeps its constants there."""
        fields = TVMStructFieldKind.kDLTensorDeviceType, TVMStructFieldKind.kDLTensorDeviceId
        readers = (self.builder_.add_func(_field_reader(int(f)), "device_field") for f in fields)
        return tuple(self.builder_.emit(read(relax.const(0, "int32"))) for read in readers)

    def call_on_host(self, call: relax.Call) -> relax.Expr:
        emit, (result,) = self.builder_.emit, call.ty_args
        is_tuple = isinstance(result, relax.TupleType)
        inputs = [self.copy(argument, _CPU) for argument in call.args[1].fields]
        outputs = [
            self.copy(emit(relax.op.builtin.alloc_tensor(ty.shape, str(ty.dtype), 0)), _CPU)
            for ty in (result.fields if is_tuple else [result])
        ]
        emit(call.args[0](*inputs, *outputs))
        device = self.device_of_vm()
        results = [self.copy(output, device) for output in outputs]
        return relax.Tuple(results) if is_tuple else results[0]

    def visit_call_(self, call: relax.Call) -> relax.Expr:
        call = self.visit_expr_post_order(call)
        callee = _callee(call)
        if callee == "relax.call_tir" and is_on_host(self.mod[call.args[0]]):
            self.host_ops.append(call.args[0].name_hint)
            return self.call_on_host(call)
        if callee not in (*_IN_NUMPY, RUN_PART):
            return call
        arguments = [self.copy(argument, _CPU) for argument in call.args]
        call = relax.Call(call.op, arguments, call.attrs, call.ty_args)
        self.host_ops.append(
            call.args[0].value if callee == RUN_PART else callee.removeprefix("relax.run.")
        )
        return self.copy(self.builder_.emit(call), self.device_of_vm())


def copy_around_host_calls(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[str]]:
    """Also gives the names of the ops on the host. It follows RemovePurityChecking."""
    copier = _Copier(mod)
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            copier.builder_.update_func(name, copier.visit_expr(function))
    return copier.builder_.get(), copier.host_ops


def op_in_onnxruntime(expr: relax.Expr) -> str:
    """The ONNX op, if this is a call that has onnxruntime run one."""
    is_packed = isinstance(expr, relax.Call) and _callee(expr) == "relax.call_pure_packed"
    is_part = is_packed and getattr(expr.args[0], "global_symbol", "") == RUN_PART
    return str(expr.args[1].value) if is_part else ""


def _ops_in_onnxruntime(mod: tvm.IRModule) -> list[str]:
    functions = (f for f in mod.functions.values() if isinstance(f, relax.Function))
    values = (binding.value for f in functions for b in f.body.blocks for binding in b.bindings)
    return sorted(set(map(op_in_onnxruntime, values)) - {""})


def warn_of_host_ops(mod: tvm.IRModule, without_kernel: Sequence[str] = ()) -> None:
    """`mod` is not yet lowered. `without_kernel` is from `copy_around_host_calls`."""
    sentences = []
    if names := sorted({re.sub(r"^fused_|_?\d+$", "", name) for name in without_kernel}):
        sentences.append(
            f"TVM has no CUDA kernel for {', '.join(names)}. That part of the model runs on the "
            "host, so a call waits for the GPU and cannot be captured in a CUDA graph"
        )
    if names := _ops_in_onnxruntime(mod):
        sentences.append(
            f"onnxruntime runs {', '.join(names)}, so the library runs only in Python, with "
            "tvm_cudnn_int8 installed"
        )
    if sentences:
        warnings.warn(". ".join(sentences), stacklevel=3)
