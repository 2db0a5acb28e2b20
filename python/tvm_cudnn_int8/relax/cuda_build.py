"""TVM's CUDA pipeline, made to leave on the host what it cannot compile.

Most models pass the first attempt, which is TVM's own pipeline. Later ones cost more time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import tvm
from tvm import relax, te
from tvm.relax.backend.cuda import pipeline
from tvm.s_tir import dlight, transform

from .._runtime.ptx import compile_kernels
from .host_calls import ON_HOST, copy_around_host_calls, is_on_host, warn_of_host_ops
from .partition import partition

Kernels = dict[str, tvm.tirx.PrimFunc]
# The form in which TVM's check of memory accesses knows a loop over threads.
_WITHOUT_BLOCKS = tvm.transform.Sequential(
    [transform.LowerInitBlock(), transform.ConvertBlocksToOpaque(), transform.LowerOpaqueBlock()]
)


class _Attempt(NamedTuple):
    vets_kernels: bool = True
    fuses: bool = True
    # Sorts and scans are otherwise written for a GPU from the start, and cannot move to the host.
    legalizes_for_host: bool = False


_ATTEMPTS: tuple[_Attempt, ...] = (
    _Attempt(vets_kernels=False),
    _Attempt(),
    _Attempt(fuses=False),
    _Attempt(fuses=False, legalizes_for_host=True),
)


def _reads_sizes_from_tensors(mod: tvm.IRModule) -> bool:
    """FuseOps may then move a call ahead of the size that it needs."""
    functions = (f for f in mod.functions.values() if isinstance(f, relax.Function))
    return any(
        isinstance(binding, relax.MatchCast) and isinstance(binding.var.ty, relax.ShapeType)
        for function in functions
        for block in function.body.blocks
        for binding in block.bindings
    )


def _kernels_of(mod: tvm.IRModule) -> Kernels:
    return {
        name.name_hint: function
        for name, function in mod.functions_items()
        if isinstance(function, tvm.tirx.PrimFunc) and not is_on_host(function)
    }


def _require_threads(kernels: Kernels, target: tvm.target.Target) -> None:
    """TVM builds a function that it could not schedule for the host, GPU addresses and all."""
    unscheduled = {n: f for n, f in kernels.items() if not f.attrs.get("tirx.is_scheduled")}
    for name, function in unscheduled.items():
        plain = _WITHOUT_BLOCKS(tvm.IRModule({name: function}))[name]
        if not tvm.tirx.analysis.verify_memory(plain.with_attr("target", target)):
            raise RuntimeError(f"TVM has no CUDA schedule for {name}")


def _compile_alone(kernels: Kernels, target: tvm.target.Target) -> None:
    _require_threads(kernels, target)
    mod = tvm.IRModule({name: f.with_attr("global_symbol", name) for name, f in kernels.items()})
    compile_kernels(tvm.tirx.build(mod, target), target.attrs["arch"])


def _failing(kernels: Kernels, target: tvm.target.Target) -> list[str]:
    """By bisection, since each run of NVRTC has a large fixed cost."""
    with contextlib.suppress(Exception):
        if kernels:
            _compile_alone(kernels, target)
        return []
    items, half = list(kernels.items()), len(kernels) // 2
    if not half:
        return list(kernels)
    return _failing(dict(items[:half]), target) + _failing(dict(items[half:]), target)


def _schedule_each(functions: Kernels, schedule: tvm.transform.Pass) -> Kernels:
    """Without those that cannot be scheduled."""
    kernels = {}
    for name, function in functions.items():
        with contextlib.suppress(Exception):
            kernels[name] = schedule(tvm.IRModule({name: function}))[name]
    return kernels


def _schedule_or_move_to_host(
    mod: tvm.IRModule, best: tvm.transform.Pass, target: tvm.target.Target
) -> tvm.IRModule:
    left = _kernels_of(mod)
    mod = mod.clone()
    for schedule in (best, dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())):
        kernels = _schedule_each(left, schedule)
        for name in kernels.keys() - set(_failing(kernels, target)):
            mod[mod.get_global_var(name)] = kernels[name]
            del left[name]
    for name, function in left.items():
        mod[mod.get_global_var(name)] = function.with_attr(ON_HOST)
    return mod


def _lower(
    mod: tvm.IRModule, target: tvm.target.Target, attempt: _Attempt
) -> tuple[tvm.IRModule, list[str]]:
    """Also gives the names of the ops on the host."""
    run = tvm.transform.Sequential
    *legalize, schedule = pipeline.legalize_passes(target)
    *lower, rewrite_calls = pipeline.dataflow_lower_passes(target)
    legalize = [step for step in legalize if attempt.fuses or step.info.name != "FuseOps"]
    with tvm.target.Target("llvm") if attempt.legalizes_for_host else target:
        mod = run(pipeline.library_dispatch_passes(target) + legalize)(mod)
    with target:
        if attempt.vets_kernels:
            mod = _schedule_or_move_to_host(mod, schedule, target)
        else:
            mod = schedule(mod)
            _require_threads(_kernels_of(mod), target)
        mod, host_ops = copy_around_host_calls(run(lower)(mod))
        return run([rewrite_calls, *pipeline.finalize_passes(target)])(mod), host_ops


def _has_compiler(target: tvm.target.Target) -> bool:
    """False if not even a copy compiles, as when CUDA's headers are missing."""
    source = te.placeholder((1,))
    copy = te.create_prim_func([source, te.compute((1,), lambda i: source[i])])
    with target:
        kernels = _schedule_each({"copy": copy}, dlight.ApplyDefaultSchedule(dlight.gpu.Fallback()))
        return not _failing(kernels, target)


def build_for_cuda(
    mod: tvm.IRModule,
    target: tvm.target.Target,
    link: Callable[[tvm.IRModule], tvm.runtime.Executable],
) -> tvm.runtime.Executable:
    """`link` is `relax.build` with no pipeline of its own."""
    mod = partition(mod, "cuda")
    attempts, errors = _ATTEMPTS, []
    if _reads_sizes_from_tensors(mod):
        attempts = tuple(dict.fromkeys(attempt._replace(fuses=False) for attempt in attempts))
    for attempt in attempts:
        try:
            lowered, host_ops = _lower(mod.clone(), target, attempt)
            executable = link(lowered)
            try:
                compile_kernels(executable.mod, target.attrs["arch"])
            except RuntimeError:
                # Without one, the kernels stay source until the library is loaded.
                if _has_compiler(target):
                    raise
        except Exception as error:
            errors.append(error)
        else:
            warn_of_host_ops(mod, host_ops)
            return executable
    raise errors[0]
