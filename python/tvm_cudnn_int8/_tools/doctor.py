"""What this machine has of what the package needs, and how to mend each problem."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plugin import tvm_has_relay
from . import cache_files

_OLDEST_ARCHITECTURE = 75
_COMPUTE_CAPABILITY_ATTRIBUTES = 75, 76
_WITHOUT_GPU = "Quantizing, compiling and --device cpu work without one."
_WHEELS = {
    "nvrtc": ("NVRTC", "nvidia-cuda-nvrtc>=13,<14"),
    "cudnn": ("cuDNN", "nvidia-cudnn-cu13>=9.14,<10"),
}


@dataclass(frozen=True)
class Finding:
    name: str
    found: str | None = None
    path: str | None = None
    problem: str | None = None
    fix: str | None = None


def _tvm() -> Finding:
    try:
        import tvm
    except Exception as error:  # a broken TVM fails in many ways
        fix = "pip install --force-reinstall 'apache-tvm>=0.27.0.post1,<0.28'"
        return Finding("TVM", problem=f"It cannot be imported: {error}", fix=fix)
    front_end = "Relay" if tvm_has_relay() else "Relax"
    return Finding("TVM", f"{tvm.__version__}, with {front_end}", str(Path(tvm.__file__).parent))


def _tvm_on_gpu() -> Iterator[Finding]:
    import tvm

    if not tvm.cuda(0).exist:
        fix = "pip install 'nvidia-cuda-runtime>=13,<14', or build TVM with USE_CUDA=ON"
        yield Finding("TVM's CUDA", problem="TVM cannot see the GPU that the driver has.", fix=fix)


def _driver(part: dict[str, Any]) -> Finding:
    found = f"CUDA {part['version']}" if "version" in part else None
    fix = (
        "Install NVIDIA's driver 580 or later, and check that nvidia-smi lists the card. "
        f"Start a container with --gpus all. {_WITHOUT_GPU}"
    )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        fix = f"CUDA_VISIBLE_DEVICES hides every GPU: unset it. {_WITHOUT_GPU}"
    return Finding("Driver", found, part.get("path"), part.get("error"), part.get("error") and fix)


def _gpus_of_any_driver() -> list[dict[str, Any]]:
    """The runtime refuses an old driver, but a new one would not help a card that is too old."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, gpus = ctypes.c_int(), []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    for ordinal in range(count.value):
        name, parts = ctypes.create_string_buffer(256), (ctypes.c_int(), ctypes.c_int())
        driver.cuDeviceGetName(name, len(name), ordinal)
        for part, attribute in zip(parts, _COMPUTE_CAPABILITY_ATTRIBUTES, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, ordinal)
        architecture = 10 * parts[0].value + parts[1].value
        gpus.append({"name": name.value.decode(errors="replace"), "architecture": architecture})
    return gpus


def _gpu(ordinal: int, gpu: dict[str, Any]) -> Finding:
    label = f"GPU {ordinal}"
    if "architecture" not in gpu:
        return Finding(label, problem=gpu["error"], fix="Check the card with nvidia-smi.")
    found = f"{gpu['name']}, compute capability {gpu['architecture'] / 10:.1f}"
    if gpu["architecture"] >= _OLDEST_ARCHITECTURE:
        return Finding(label, found)
    return Finding(
        label,
        found,
        problem=f"The {gpu['name']} is not supported. CUDA 13 dropped cards below compute "
        "capability 7.5, and no driver or setting changes that.",
        fix=f"Use a T4, an RTX 20-series card or anything newer. {_WITHOUT_GPU}",
    )


def _library(key: str, part: dict[str, Any]) -> Finding:
    name, requirement = _WHEELS[key]
    fix = f"pip install '{requirement}'" if "error" in part else None
    return Finding(name, part.get("version"), part.get("path"), part.get("error"), fix)


def _tuning_cache(path: str) -> Finding:
    fix = "Set TVM_CUDNN_INT8_CACHE_DIR to a folder that only you can write to."
    if not path:
        return Finding("Cache", problem="There is no home folder to keep it in.", fix=fix)
    cache, folder = Path(path), Path(path, cache_files.VERSION)
    try:
        sizes = [entry.stat().st_size for entry in cache_files.entries(cache)]
        reason = cache_files.why_ignored(cache)
        nearest = next(one for one in (folder, *folder.absolute().parents) if one.exists())
    except OSError as error:
        return Finding("Cache", None, path, f"It cannot be read: {error}", fix)
    found = f"{len(sizes)} entries, {sum(sizes) / 1e6:.1f} MB"
    if reason:
        fix = f"Delete {folder}, or own it and run chmod go-w on it."
        return Finding("Cache", found, path, f"It is ignored, since {reason}.", fix)
    if not sizes and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Finding("Cache", found, path, "It cannot be written, so every start tunes.", fix)
    return Finding("Cache", found, path)


def _linker() -> Finding:
    names = filter(None, (os.environ.get("CXX"), "g++", "gcc", "clang++", "clang", "c++", "cc"))
    if path := next(filter(None, map(shutil.which, names)), None):
        return Finding("C++ compiler", Path(path).name, path)
    problem = "There is none, so models cannot be compiled here. Libraries load without one."
    return Finding("C++ compiler", problem=problem, fix="Install g++, or set CXX.")


def _version() -> str:
    try:
        return importlib.metadata.version("tvm-cudnn-int8")
    except importlib.metadata.PackageNotFoundError:
        return "not installed by pip"


def examine() -> Iterator[Finding]:
    package = "tvm-cudnn-int8", _version(), str(Path(__file__).parents[1])
    tvm = _tvm()
    try:
        from .._runtime import ffi

        environment = ffi.environment()
    except Exception as error:
        fix = "Run pip install . in the source folder, which builds it."
        yield from (Finding(*package, f"Its runtime cannot be loaded: {error}", fix), tvm)
        return
    yield from (Finding(*package), tvm, _driver(environment["driver"]))
    gpus = environment["gpus"] or _gpus_of_any_driver()
    yield from (_gpu(ordinal, gpu) for ordinal, gpu in enumerate(gpus))
    if not gpus:
        fix = f"See to the driver first. {_WITHOUT_GPU}"
        yield Finding("GPU", problem="No NVIDIA GPU was found.", fix=fix)
    if not tvm.problem and any("error" not in gpu for gpu in environment["gpus"]):
        yield from _tvm_on_gpu()
    yield from (_library(key, environment[key]) for key in _WHEELS)
    yield from (_tuning_cache(environment["cache"]), _linker())
