"""The C++ runtime, as TVM modules."""

from __future__ import annotations

import functools
import json
import mmap
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm_ffi

from .elf import is_whole
from .native import KIND_PREFIX, LIBRARY_FOLDER, PROGRAM_KIND, chosen_executor, settings
from .onnxruntime_calls import RUN_PART, run_part


@functools.cache
def load_library() -> tvm_ffi.Module:
    """Loading it registers the loader of saved programs."""
    tvm_ffi.register_global_func("tvm_cudnn_int8.settings", settings, override=True)
    tvm_ffi.register_global_func(RUN_PART, run_part, override=True)
    return tvm_ffi.load_module(LIBRARY_FOLDER / "libtvm_cudnn_int8.so")


def program_module(program: bytes) -> tvm_ffi.Module:
    load_library()
    return tvm_ffi.get_global_func(f"ffi.Module.load_from_bytes.{PROGRAM_KIND}")(program)


def executor_in_force() -> str | None:
    return chosen_executor(program_module)


def carrier_module() -> tvm_ffi.Module:
    """Makes an exported library carry the runtime."""
    return load_library().create_carrier(str(LIBRARY_FOLDER / "runtime.o"))


def environment() -> dict[str, Any]:
    """The driver, GPUs, NVRTC, cuDNN and cache. A part that cannot be used has an "error"."""
    return json.loads(load_library().describe_environment(settings()))


def modules_in(root: tvm_ffi.Module) -> Iterator[tvm_ffi.Module]:
    yield root
    for child in root.imports:
        yield from modules_in(child)


def find_program(root: tvm_ffi.Module) -> tvm_ffi.Module | None:
    """By kind, since TVM's CUDA modules raise if they are asked for a function without a GPU."""
    return next((m for m in modules_in(root) if m.kind.startswith(KIND_PREFIX)), None)


def read_program(library: Path) -> tvm_ffi.Module:
    """The program in an exported library, which is read as data and not loaded."""
    require_library(library)
    with _mapped(library) as data:
        # TVM writes a module as its kind and its bytes, each after its length.
        for match in re.finditer(KIND_PREFIX.encode() + rb"\d+(.{8})CI8P", data, re.DOTALL):
            (size,) = struct.unpack("<Q", match[1])
            return program_module(data[match.end(1) : match.end(1) + size])
    raise ValueError(f"{library} was not compiled with -libs=cudnn")


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def require_library(path: Path) -> None:
    if path.is_dir() or not is_elf(path):
        raise ValueError(f"{path} is not a compiled library")
    with _mapped(path) as data:
        if not is_whole(data):
            raise ValueError(f"{path} is a library that is cut short or damaged: copy it again")
        if data.find(b"__tvm_dev_mblob") >= 0:
            raise ValueError(f"{path} was built by TVM 0.19: load it there, with load_module")


def is_elf(path: Path) -> bool:
    if path.is_fifo():  # opening it would wait for a writer
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
