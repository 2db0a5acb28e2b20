"""Lets TVM use NVIDIA's wheels on a machine with no CUDA toolkit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import platform
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from .._support.patching import wrap

LIBRARY_FOLDER = Path(__file__).parents[1] / "lib"


def wheel_folders(*relative_paths: str) -> list[Path]:
    candidates = (Path(root, "nvidia", path) for root in sys.path for path in relative_paths)
    return [folder.resolve() for folder in candidates if folder.is_dir()]


def _load_from_wheels(folder: str, pattern: str) -> None:
    for found in wheel_folders(folder)[:1]:
        for library in found.glob(pattern):
            ctypes.CDLL(str(library))


def load_cudart() -> None:
    """What TVM knows as libcudart.so.13. For an older driver, that is our bridge to CUDA 12's."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    if version.value >= 13000:
        _load_from_wheels("cu13/lib", "libcudart.so.13")
        return
    _load_from_wheels("cuda_runtime/lib", "libcudart.so.12")
    ctypes.CDLL("libcudart.so.12")
    ctypes.CDLL(str(LIBRARY_FOLDER / "libcudart_bridge.so"))


def enable_tvm_cuda() -> None:
    """TVM drops CUDA silently if it cannot find cudart, and always in its runtime-only mode."""
    import tvm  # not at the top: importing TVM calls this function, which must exist by then
    import tvm_ffi  # nor this: TVM 0.19 comes without it

    if tvm_ffi.get_global_func("device_api.cuda", allow_missing=True):
        return
    with contextlib.suppress(OSError):  # no driver, or no cudart for it
        load_cudart()
        ctypes.CDLL(str(Path(tvm.__file__).parent / "lib" / "libtvm_runtime_cuda.so"))


@functools.cache
def _toolkit_of_wheels(include: Path) -> tempfile.TemporaryDirectory[str]:
    """A folder shaped like a toolkit, which is the only shape in which TVM finds CCCL."""
    root = tempfile.TemporaryDirectory(prefix="tvm_cudnn_int8_")
    target = Path(root.name, "targets", f"{platform.machine()}-linux")
    target.mkdir(parents=True)
    (target / "include").symlink_to(include)
    for folder in ("cu13/lib", "cuda_nvrtc/lib"):  # NVRTC does not look beside itself
        _load_from_wheels(folder, "libnvrtc-builtins.so.*")
    return root


def offer_headers_to_tvm() -> None:
    """TVM needs CUDA's headers to compile the ops that we leave to it."""
    from tvm.support import nvcc

    @wrap(nvcc, "find_cuda_path")
    def find_cuda_path(find_toolkit: Callable[[], str]) -> str:
        # TVM takes the folder above any nvcc for a toolkit, even if that nvcc is only a link.
        with contextlib.suppress(RuntimeError):
            if Path(toolkit := find_toolkit(), "include", "cuda_runtime.h").is_file():
                return toolkit
        for include in wheel_folders("cu13/include"):
            return _toolkit_of_wheels(include).name
        return find_toolkit()
