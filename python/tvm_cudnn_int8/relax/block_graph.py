"""Reads a Relax dataflow block as an op graph."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from ..graph.ir.op_graph import Constant, Multiple, Node, OpGraph, Value
from .open_sizes import SizeReader
from .reductions import is_max_over_batch
from .translate import translate

_NUMPY_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


def describe(expr: relax.Expr, reader: SizeReader | None = None) -> Value:
    ty = expr.ty
    if not isinstance(ty, relax.TensorType):
        return Value(None, "something other than a tensor", expr)
    shape = None
    if isinstance(ty.shape, relax.ShapeExpr):
        shape = tuple(_size(size, reader) for size in ty.shape.values)
    return Value(shape, str(ty.dtype), expr)


def describe_outputs(mod: tvm.IRModule) -> list[dict[str, Any]]:
    """The shape and type of each result of the main function, with tuples flattened."""

    def flattened(ty: tvm.ir.Type) -> list[Value]:
        if isinstance(ty, relax.TupleType):
            return [value for field in ty.fields for value in flattened(field)]
        return [describe(relax.Var("output", ty))]

    main = {var.name_hint: function for var, function in mod.functions_items()}.get("main")
    values = flattened(main.body.body.ty) if isinstance(main, relax.Function) else ()
    return [{"shape": value.shape, "dtype": value.dtype} for value in values]


def _size(size: tvm.ir.Expr, reader: SizeReader | None) -> int | str:
    """A size such as N * 2048 // 2048, which a reshape to -1 leaves, is the batch N."""
    if isinstance(size, tvm.tirx.IntImm):
        return int(size)
    if reader and (formula := reader.size(size)) is not None:
        return formula
    simplest = tvm.sym.Analyzer().simplify(size)
    if isinstance(simplest, tvm.tirx.IntImm):
        return int(simplest)
    if isinstance(simplest, tvm.ir.Var):
        return Multiple(simplest.name)
    if isinstance(simplest, tvm.tirx.Mul):
        variable, factor = simplest.a, simplest.b
        if isinstance(variable, tvm.ir.Var) and isinstance(factor, tvm.tirx.IntImm) and factor > 0:
            return Multiple(variable.name, int(factor))
    return str(simplest)


def _is_read_through(binding: relax.Binding) -> bool:
    return isinstance(binding, relax.VarBinding) and (
        isinstance(binding.var.ty, relax.TupleType) or is_max_over_batch(binding.value)
    )


def read_block(
    block: relax.DataflowBlock, node_names: Mapping[str, str], reader: SizeReader
) -> OpGraph:
    """A node's source is a list of bindings: those that it reads through, then its own."""
    graph = OpGraph()
    values: dict[relax.Expr, Value] = {}

    def value_of(expr: relax.Expr) -> Value:
        if expr not in values:
            values[expr] = describe(expr, reader)
            if isinstance(expr, tvm.ir.GenericConst) and _NUMPY_TYPE.fullmatch(values[expr].dtype):
                values[expr].constant = Constant(expr.value.numpy())
        return values[expr]

    hidden = {b.var: b for b in block.bindings if _is_read_through(b)}
    definitions = {var: binding.value for var, binding in hidden.items()}
    translations = [reader.translate(b) or translate(b, definitions) for b in block.bindings]
    read = {expr for _, _, arguments in translations for expr in arguments}
    for binding, (kind, op, arguments) in zip(block.bindings, translations, strict=True):
        is_inner = isinstance(binding.var, relax.DataflowVar)
        if is_inner and binding.var in hidden and binding.var not in read:
            continue  # its readers all look through it
        output = value_of(binding.var)
        output.is_output = not is_inner
        name = node_names.get(binding.var.name, binding.var.name)
        unpacked = relax.analysis.free_vars(binding.value) if hidden else ()
        source = [*(hidden[var] for var in unpacked if var in hidden), binding]
        node = Node(name, kind, op, [value_of(expr) for expr in arguments], output, source)
        reader.sizes.drop_guard(node)
        graph.add(node)
    return graph
