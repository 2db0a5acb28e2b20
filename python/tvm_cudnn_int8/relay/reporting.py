"""What a build offloaded, by either route, and what it left to TVM."""

from __future__ import annotations

import warnings
from typing import Any

import tvm
from tvm import relay
from tvm.target import Target

from .._reasons import Cause, Reason
from .._report import Declined, DeclinedWarning, Report, report_from_dict
from .._runtime import tvm19 as runtime
from .._runtime.native import query, saved_report
from ..graph.ir.op_graph import Decline
from ..graph.program import ProgramBuilder
from ..graph.serialize import serialize_program
from .expr_graph import is_convolution, kind_of, name_of
from .expressions import with_operands
from .linking import COMPILER, PROGRAM_ATTRIBUTE
from .partition import open_functions, plan, reasons_of
from .single_op import OPS, QNN_OPS, single_op
from .translate import op_name

_FIELD = "relay_report"
_NOT_OURS = "it was not built for a target with -libs=cudnn"
_UNREACHED = Reason("no region reaches it", Cause.ISOLATED)
_UNFUSED = Reason("fusion is off", Cause.FUSION_OFF)


def _calls_in(function: relay.Function) -> list[relay.Call]:
    found: list[relay.Expr] = []
    relay.analysis.post_order_visit(function.body, found.append)
    return [expr for expr in found if isinstance(expr, relay.Call)]


def _as_legalized(call: relay.Call, target: Target) -> relay.Call:
    """The plain op at the heart of what TVM makes of a `qnn` convolution or dense layer."""
    alone = [
        a if isinstance(a, relay.Constant) else relay.var("", a.checked_type) for a in call.args
    ]
    mod = tvm.IRModule.from_expr(with_operands(call, alone))
    with target:
        for step in (relay.qnn.transform.Legalize(), relay.qnn.transform.CanonicalizeOps()):
            mod = step(relay.transform.InferType()(mod))
    calls = _calls_in(relay.transform.InferType()(mod)["main"])
    return next(plain for plain in calls if op_name(plain) in OPS)


def _report_on_op(call: relay.Call, target: Target) -> Report:
    """Of the region that the strategy makes of it. Raises Decline if there is none."""
    if op_name(call) in QNN_OPS:
        call = _as_legalized(call, target)
    types = [argument.checked_type for argument in call.args]
    program = ProgramBuilder(fusion=True)
    program.add_region(single_op(call.op.name, call.attrs, types, call.checked_type).region)
    return program.report()


def _report_on_region(region: relay.Function) -> Report:
    program = runtime.program_module(region.attrs[PROGRAM_ATTRIBUTE].numpy().tobytes())
    return report_from_dict(query(program, "metadata")["report"])


def _region_behind(call: relay.Call, mod: tvm.IRModule) -> relay.Function | None:
    callee = mod[call.op] if isinstance(call.op, relay.GlobalVar) else None
    return callee if callee and callee.attrs and callee.attrs.get("Compiler") == COMPILER else None


def survey(mod: tvm.IRModule, target: Target, fused: bool) -> Report:
    """Of a typed module, after any partitioning. Warns of slow quantized convolutions."""
    declined: dict[relay.Call, Declined] = {}
    regions: list[Report] = []
    taken = 0
    for _, function in open_functions(mod):
        reasons = reasons_of(plan(function)) if fused else {}
        otherwise = _UNREACHED if fused else _UNFUSED
        for index, call in enumerate(_calls_in(function)):
            name = op_name(call)
            reason = reasons.get(call, otherwise)
            if name in (*OPS, *QNN_OPS):
                try:
                    regions.append(_report_on_op(call, target))
                    taken += is_convolution(call)
                    continue
                except Decline as why:
                    reason = why.reason
            if region := _region_behind(call, mod):
                regions.append(_report_on_region(region))
                taken += sum(map(is_convolution, _calls_in(region)))
            elif name and not name.startswith("annotation."):
                declined[call] = Declined(name_of(call, index), kind_of(call), *reason)
    left = [call for call in declined if is_convolution(call)]
    slow = [
        f"\n  {declined[call].name}: {declined[call].reason}"
        for call in left
        if "int8" in call.args[0].checked_type.dtype
    ]
    if slow:
        message = f"{len(slow)} quantized convolutions are left to TVM, and will be slow:"
        warnings.warn(message + "".join(slow[:5]), DeclinedWarning, stacklevel=2)
    return Report(
        convs_total=taken + len(left),
        convs_offloaded=taken,
        regions=len(regions),
        declined=tuple(declined.values()),
        int8_products=sum(one.int8_products or 0 for one in regions),
        float_products=sum(one.float_products or 0 for one in regions),
    )


def as_program(summary: Report) -> bytes:
    """One with no regions, so that the report is saved with the library."""
    return serialize_program({}, runtime.executor_in_force() or "cuda", {_FIELD: summary.to_dict()})


def programs_of(built: Any) -> list[tvm.runtime.Module]:
    root = built if isinstance(built, tvm.runtime.Module) else built.module
    # Each host module imports the same programs.
    if programs := {program.handle.value: program for program in runtime.programs_in(root)}:
        return list(programs.values())
    raise ValueError(_NOT_OURS)


def report(built: Any) -> Report:
    """What was offloaded, and why the rest was not.

    Args:
        built: what `relay.build` or `relay.vm.compile` returned, or an exported library, loaded.
    """
    programs = programs_of(built)
    for program in programs:
        if fields := query(program, "metadata").get(_FIELD):
            return saved_report(fields, programs)
    raise ValueError(_NOT_OURS)
