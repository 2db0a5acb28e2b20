"""Ties partitioning and the strategy into `relay.build` and Relay's VM compiler.

Neither has a hook, so their methods are wrapped. That also serves callers who imported the
functions by name.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import tvm
from tvm.relay.backend.vm import VMCompiler
from tvm.relay.build_module import BuildModule
from tvm.target import Target

from .._options import fusion_in_force
from .._runtime.tvm19 import executor_in_force
from .._support.patching import wrap
from . import linking, reporting
from .partition import partition_for_cudnn_int8, prepare
from .strategy import asks_for_us, register_strategies


def _runnable(target: Target) -> Target:
    """A TVM without CUDA can still serve the reference executor, with the rest on the host."""
    has_cuda = tvm.get_global_func("device_api.cuda", allow_missing=True)
    if has_cuda or executor_in_force() != "reference" or target.kind.name != "cuda":
        return target
    return Target("llvm -libs=cudnn", host="llvm")  # the given host may be another machine's CPU


def _offload(arguments: dict[str, Any], params: Mapping[str, Any] | None) -> list[bytes]:
    """Updates a build's module and targets. Returns the programs to link in."""
    targets = Target.canon_multi_target_and_host(
        Target.target_or_current(arguments["target"]), arguments["target_host"]
    )
    if not any(map(asks_for_us, targets)):
        return []
    # With several devices, a region could swallow an op that is meant for another.
    fused = fusion_in_force() and len({t.get_target_device_type() for t in targets}) == 1
    mod = (partition_for_cudnn_int8 if fused else prepare)(arguments["mod"], params)
    targets = [_runnable(target) if asks_for_us(target) else target for target in targets]
    arguments.update(mod=mod, target=targets, target_host=None)
    return [reporting.as_program(reporting.survey(mod, next(filter(asks_for_us, targets)), fused))]


def _by_name(function: Any, *arguments: Any, **named: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **named)
    bound.apply_defaults()
    return dict(bound.arguments)


def _hook_build() -> None:
    @wrap(BuildModule, "build")
    def build(stock: Any, *arguments: Any, **named: Any) -> Any:
        given = _by_name(stock, *arguments, **named)
        programs = _offload(given, given["params"])
        if programs and given["executor"].name == "aot":  # it calls functions as C symbols
            raise ValueError("-libs=cudnn needs the graph executor or the VM, not the AOT executor")
        with linking.collecting() as needed:
            graph, module, params = stock(**given)
        linking.link(module, [*programs, *needed.values()])
        return graph, module, params


def _hook_vm() -> None:
    @wrap(VMCompiler, "lower")
    def lower(stock: Any, *arguments: Any, **named: Any) -> None:
        given = _by_name(stock, *arguments, **named)
        programs = _offload(given, given["self"].get_params())
        with linking.collecting() as needed:
            stock(**given)
        given["self"].cudnn_int8_programs = [*programs, *needed.values()]

    @wrap(VMCompiler, "codegen")
    def codegen(stock: Any, compiler: VMCompiler) -> None:
        stock(compiler)
        linking.link(compiler.get_exec().module, getattr(compiler, "cudnn_int8_programs", []))


def install() -> None:
    linking.register_codegen()
    register_strategies()
    _hook_build()
    _hook_vm()
