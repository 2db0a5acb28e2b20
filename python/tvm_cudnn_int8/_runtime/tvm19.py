"""The C++ runtime, as modules of TVM 0.19."""

from __future__ import annotations

import ctypes
import functools

import tvm

from .native import KIND_PREFIX, LIBRARY_FOLDER, PROGRAM_KIND, chosen_executor, settings


@functools.cache
def load_library() -> None:
    """Loading it registers the loader of saved programs."""
    tvm.register_func("tvm_cudnn_int8.settings", settings, override=True)
    ctypes.CDLL(str(LIBRARY_FOLDER / "libtvm_cudnn_int8_tvm19.so"))


def program_module(program: bytes) -> tvm.runtime.Module:
    load = tvm.get_global_func(f"runtime.module.load_from_bytes.{PROGRAM_KIND}")
    return load(bytearray(program))


def executor_in_force() -> str | None:
    return chosen_executor(program_module)


@functools.cache
def carrier_module() -> tvm.runtime.Module:
    """Makes an exported library carry the runtime. There is one, so that it is linked in once."""
    return tvm.runtime.load_static_library(str(LIBRARY_FOLDER / "runtime_tvm19.o"), [])


def modules_in(root: tvm.runtime.Module) -> list[tvm.runtime.Module]:
    return [root, *(one for child in root.imported_modules for one in modules_in(child))]


def programs_in(root: tvm.runtime.Module) -> list[tvm.runtime.Module]:
    return [module for module in modules_in(root) if module.type_key.startswith(KIND_PREFIX)]
