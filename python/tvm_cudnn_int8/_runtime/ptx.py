"""Exports the kernels that TVM made for declined ops as PTX, which the driver alone can load.

Without a GPU, TVM exports their CUDA source, and compiles it on load through its Python package.
"""

from __future__ import annotations

import functools
import json
import re
import struct
import warnings
from collections.abc import Callable
from pathlib import Path

import tvm
import tvm_ffi

from .ffi import modules_in

_ASSEMBLY = """\
.section .rodata
.balign 64
.globl __tvm_ffi__library_bin
__tvm_ffi__library_bin:
.incbin {path}
.section .note.GNU-stack,"",@progbits
"""


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


@functools.lru_cache(maxsize=8)  # a model is compiled, and then saved
def _ptx_of(source: str, arch: str) -> bytes:
    from tvm.support import nvcc

    ptx = bytes(nvcc.compile_cuda(source, "ptx", arch))
    # NVRTC names its own release, which an older driver of the same major version would refuse.
    oldest = rb".version 8.7" if re.match(r"sm_\d{3}", arch) else rb".version 8.0"
    ptx = re.sub(rb"\.version 8\.\d+", oldest, ptx, count=1)
    return re.sub(rb"\.version 9\.\d+", b".version 9.0", ptx, count=1)


def _sources_in(root: tvm_ffi.Module) -> list[str]:
    return [one.inspect_source("cuda") for one in modules_in(root) if one.kind == "cuda"]


def compile_kernels(root: tvm_ffi.Module, arch: str) -> None:
    """Raises now what NVRTC would raise when the module is loaded or saved."""
    if not tvm.cuda(0).exist:  # or else TVM has compiled them
        for source in _sources_in(root):
            _ptx_of(source, str(arch))


def _with_ptx(modules: bytes, source: str, arch: str) -> bytes:
    """A CUDA module is saved as its kind, then its format, functions and code, after their size."""
    cuda, code = _sized(b"cuda"), _sized(source.encode())
    for match in re.finditer(re.escape(cuda) + b"(.{8})" + re.escape(cuda), modules, re.DOTALL):
        end = match.end(1) + struct.unpack("<Q", match[1])[0]
        if modules.endswith(code, 0, end):
            ptx = _ptx_of(source, arch)
            module = _sized(b"ptx") + modules[match.end() : end - len(code)] + _sized(ptx)
            return modules[: match.start(1)] + _sized(module) + modules[end:]
    return modules  # it holds a binary already


def imports_packer(root: tvm_ffi.Module, arch: str) -> Callable[..., str] | None:
    """For `export_library`'s `fpack_imports`. None if TVM has no kernels here."""
    sources = _sources_in(root)

    def pack(module: tvm_ffi.Module, _is_system: bool, _prefix: str, folder: str) -> str:
        packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module)
        modules = packed.numpy().tobytes()[8:]
        for source in sources:
            try:
                modules = _with_ptx(modules, source, arch)
            except RuntimeError as error:
                message = f"the library will need TVM's Python package to load, since: {error}"
                warnings.warn(message, stacklevel=4)
        data, assembly = Path(folder, "modules.bin"), Path(folder, "modules.s")
        data.write_bytes(_sized(modules))
        assembly.write_text(_ASSEMBLY.format(path=json.dumps(str(data), ensure_ascii=False)))
        return str(assembly)

    return pack if sources else None
