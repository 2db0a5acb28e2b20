"""Replaces the regions of a Relay module with functions that our runtime implements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relay

from .._reasons import Cause, Reason
from ..graph.ir.op_graph import Decline
from ..graph.partition.claim import check_node
from ..graph.partition.regions import Partition, Region
from ..graph.program import ProgramBuilder
from .expr_graph import read_body
from .expressions import operands_of, producers_first, substitute, with_operands
from .linking import COMPILER, PROGRAM_ATTRIBUTE, compile_region

_CUT = Reason("only a part of it could be taken", Cause.FORM)


def open_functions(mod: tvm.IRModule) -> Iterator[tuple[relay.GlobalVar, relay.Function]]:
    """Functions that a backend has claimed, or that are fused already, are not ours to change."""
    for var, function in mod.functions.items():
        is_relay = isinstance(function, relay.Function)
        if is_relay and not {"Compiler", "Primitive", "Extern"} & {*(function.attrs or {}).keys()}:
            yield var, function


def reasons_of(partition: Partition) -> dict[relay.Expr, Reason]:
    """Of an expression's parts, the one that cannot be lowered says why the others are left too."""
    reasons = {node.source: why for node, why in partition.declined.items()}
    for node in reversed(partition.declined):
        try:
            check_node(node)
        except Decline as why:
            reasons[node.source] = why.reason
    return reasons


def plan(function: relay.Function) -> Partition:
    """An expression that became several nodes is taken whole, or not at all."""
    refusals: dict[relay.Expr, Reason] = {}
    while True:
        partition = ProgramBuilder(fusion=True).partition(read_body(function.body, refusals))
        regions = [item for item in partition.schedule if isinstance(item, Region)]
        ends = [value for region in regions for value in (*region.inputs, *region.outputs)]
        cut = [value.producer.source for value in ends if value.producer and value.source is None]
        if not cut:
            return partition
        reasons = reasons_of(partition)
        refusals |= {expr: reasons.get(expr, _CUT) for expr in cut}


def _outline(region: Region, mod: tvm.IRModule) -> relay.GlobalVar:
    """The function keeps the ops that it stands for, for their types and for people to read."""
    name, program = compile_region(region)
    sources = [value.source for value in region.inputs]  # twice, if it is both data and weights
    params = [relay.var(f"input{index}", one.checked_type) for index, one in enumerate(sources)]
    results = [value.source for value in region.outputs]
    body, result_type = results[0], results[0].checked_type
    if len(results) > 1:
        body, result_type = relay.Tuple(results), relay.TupleType([r.checked_type for r in results])
    body = substitute(body, dict(zip(sources, params, strict=True)))
    attributes = {
        "Compiler": COMPILER,
        "global_symbol": name,
        "Primitive": tvm.tir.IntImm("int32", 1),
        "Inline": tvm.tir.IntImm("int32", 1),
        PROGRAM_ATTRIBUTE: tvm.nd.array(np.frombuffer(program, np.uint8)),
    }
    mod[name] = relay.Function(params, body, result_type).with_attr(attributes)
    return mod.get_global_var(name)


def _offload(function: relay.Function, mod: tvm.IRModule) -> relay.Function:
    regions = [item for item in plan(function).schedule if isinstance(item, Region)]
    if not regions:
        return function
    homes = {value.source: region for region in regions for value in region.outputs}

    def operands(expr: relay.Expr) -> list[relay.Expr]:
        return (
            [value.source for value in homes[expr].inputs] if expr in homes else operands_of(expr)
        )

    new: dict[relay.Expr, relay.Expr] = {}
    for expr in producers_first(function.body, operands):
        if expr in new:
            continue
        arguments = [new[operand] for operand in operands(expr)]
        if expr not in homes:
            new[expr] = with_operands(expr, arguments)
            continue
        call, outputs = relay.Call(_outline(homes[expr], mod), arguments), homes[expr].outputs
        for index, value in enumerate(outputs):
            new[value.source] = call if len(outputs) == 1 else relay.TupleGetItem(call, index)
    return relay.function.FunctionWithFields(function, body=new[function.body])


def prepare(mod: tvm.IRModule, params: Mapping[str, Any] | None) -> tvm.IRModule:
    """A typed copy of the module, with the parameters as constants."""
    mod = relay.transform.RemoveUnusedFunctions()(mod).clone()
    if params:
        mod["main"] = relay.build_module.bind_params_by_name(mod["main"], params)
    return relay.transform.InferType()(mod)


def partition_for_cudnn_int8(
    mod: tvm.IRModule, params: Mapping[str, Any] | None = None
) -> tvm.IRModule:
    """Offloads whole regions of a module, for pipelines that are built by hand.

    Weights must be constants or among `params` to be packed once. The regions come back compiled,
    and `relay.build` links them in for any target. Call it before `qnn` ops are legalized.
    """
    mod = prepare(mod, params)
    for step in (
        relay.transform.SimplifyInference(),
        relay.transform.FoldConstant(),
        # relay.quantize repeats a block's last ops for each consumer.
        relay.transform.EliminateCommonSubexpr(),
    ):
        mod = relay.transform.InferType()(step(mod))
    for var, function in list(open_functions(mod)):
        mod[var] = _offload(function, mod)
    return relay.transform.InferType()(mod)
