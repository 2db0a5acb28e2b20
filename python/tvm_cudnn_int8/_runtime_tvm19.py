"""The C++ runtime, as modules of TVM 0.19."""

from __future__ import annotations

import ctypes
import functools
import json
from pathlib import Path
from typing import Any

import tvm

from ._cuda_wheels import wheel_folders
from ._options import given_options
from .graph.serialize import FORMAT_VERSION

_KIND_PREFIX = "cudnn_int8_v"
_LIBRARY_FOLDER = Path(__file__).parent / "lib"


def _settings() -> str:
    # The last is where the wheel for CUDA 12 keeps NVRTC.
    folders = wheel_folders("cudnn/lib", "cu13/lib", "cuda_nvrtc/lib")
    return json.dumps({**given_options(), "library_folders": list(map(str, folders))})


@functools.cache
def load_library() -> None:
    """Loading it registers the loader of saved programs."""
    if not tvm.__version__.startswith("0.19."):
        raise ImportError(
            f"tvm_cudnn_int8 needs TVM 0.19 for Relay, or else apache-tvm, not {tvm.__version__}"
        )
    tvm.register_func("tvm_cudnn_int8.settings", _settings, override=True)
    ctypes.CDLL(str(_LIBRARY_FOLDER / "libtvm_cudnn_int8_tvm19.so"))


def program_module(program: bytes) -> tvm.runtime.Module:
    load = tvm.get_global_func(f"runtime.module.load_from_bytes.{_KIND_PREFIX}{FORMAT_VERSION}")
    return load(bytearray(program))


@functools.cache
def carrier_module() -> tvm.runtime.Module:
    """Makes an exported library carry the runtime. There is one, so that it is linked in once."""
    return tvm.runtime.load_static_library(str(_LIBRARY_FOLDER / "runtime_tvm19.o"), [])


def modules_in(root: tvm.runtime.Module) -> list[tvm.runtime.Module]:
    return [root, *(one for child in root.imported_modules for one in modules_in(child))]


def programs_in(root: tvm.runtime.Module) -> list[tvm.runtime.Module]:
    return [module for module in modules_in(root) if module.type_key.startswith(_KIND_PREFIX)]


def query(program: tvm.runtime.Module, name: str, *arguments: int) -> Any:
    """Calls one of a program's functions that answer in JSON."""
    return json.loads(program[f"cudnn_int8.{name}"](*arguments))
