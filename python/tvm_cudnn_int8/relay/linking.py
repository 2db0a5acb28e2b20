"""Compiles regions into programs, and gets those into what TVM builds."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import tvm
from tvm import relay

from .._runtime import tvm19 as runtime
from ..graph.partition.regions import Region
from ..graph.program import ProgramBuilder

COMPILER = "cudnn_int8"
PROGRAM_ATTRIBUTE = "cudnn_int8.program"

_HOST_KINDS = ("llvm", "c", "stackvm")
_needed: contextvars.ContextVar[dict[str, bytes] | None] = contextvars.ContextVar(
    "needed", default=None
)


def compile_region(region: Region) -> tuple[str, bytes]:
    """The name of the function that runs it, and a program of its own."""
    builder = ProgramBuilder(fusion=True)
    name = builder.add_region(region)
    builder.warn_of_slow_convolutions()
    return name, builder.serialize(runtime.executor_in_force() or "cuda", {})


def register_codegen() -> None:
    @tvm.register_func(f"relay.ext.{COMPILER}", override=True)
    def module_of(function: relay.Function) -> tvm.runtime.Module:
        return runtime.program_module(function.attrs[PROGRAM_ATTRIBUTE].numpy().tobytes())

    # The program holds the weights, which TVM would otherwise save a second time.
    tvm.register_func(f"relay.ext.{COMPILER}.constant_updater", lambda *_: {}, override=True)


def provide(name: str, program: bytes) -> None:
    """For a function that generated code calls by name."""
    needed = _needed.get()
    if needed is None:  # lowered by hand or by the interpreter, so it runs in this process
        tvm.register_func(name, runtime.program_module(program)[name], override=True)
    else:
        needed[name] = program


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, bytes]]:
    """Gathers the programs that are provided inside the block."""
    needed: dict[str, bytes] = {}
    token = _needed.set(needed)
    try:
        yield needed
    finally:
        _needed.reset(token)


def link(root: tvm.runtime.Module, programs: list[bytes]) -> None:
    """Host code looks for the functions that it calls among its own module's imports."""
    modules = [runtime.program_module(program) for program in programs]
    if modules or runtime.programs_in(root):
        for host in [one for one in runtime.modules_in(root) if one.type_key in _HOST_KINDS]:
            for module in (*modules, runtime.carrier_module()):
                host.import_module(module)
