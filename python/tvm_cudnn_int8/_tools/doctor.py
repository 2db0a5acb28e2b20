"""What this machine has of what the package needs, and how to mend each problem."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._plugin import require_supported_tvm, tvm_has_relay
from . import cache_files

_WITHOUT_GPU = "Quantizing, compiling and --device cpu work without one."
_INSTALL_TVM = "pip install --force-reinstall 'apache-tvm>=0.27.0.post1,<0.28'"


@dataclass(frozen=True)
class Finding:
    name: str
    found: str | None = None
    path: str | None = None
    problem: str | None = None
    fix: str | None = None
    note: str | None = None  # of something that works, but could be better


def _install(cuda: int) -> str:
    return f"pip install 'tvm-cudnn-int8[cu{cuda}]'"


def _tvm() -> Finding:
    try:
        require_supported_tvm()
    except ImportError as error:
        return Finding("TVM", problem=str(error), fix=_INSTALL_TVM)
    import tvm

    front_end = "Relay" if tvm_has_relay() else "Relax"
    return Finding("TVM", f"{tvm.__version__}, with {front_end}", str(Path(tvm.__file__).parent))


def _tvm_on_gpu(driver_cuda: int) -> Iterator[Finding]:
    import tvm

    if tvm.cuda(0).exist:
        return
    fix = "Build TVM with USE_CUDA=ON." if tvm_has_relay() else _install(driver_cuda)
    if driver_cuda == 12 and not tvm_has_relay():
        fix += ", and keep CUDA 13's libcudart off the library path, since the driver refuses it."
    yield Finding("TVM's CUDA", problem="TVM cannot see the GPU that the driver has.", fix=fix)


def _driver(part: dict[str, Any]) -> Finding:
    found = f"CUDA {part['version']}" if "version" in part else None
    fix = (
        "Install NVIDIA's driver 525 or later, and check that nvidia-smi lists the card. "
        f"Start a container with --gpus all. {_WITHOUT_GPU}"
    )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        fix = f"CUDA_VISIBLE_DEVICES hides every GPU: unset it. {_WITHOUT_GPU}"
    return Finding("Driver", found, part.get("path"), part.get("error"), part.get("error") and fix)


def _gpu(ordinal: int, gpu: dict[str, Any]) -> Finding:
    label = f"GPU {ordinal}"
    if "architecture" not in gpu:
        return Finding(label, problem=gpu["error"], fix="Check the card with nvidia-smi.")
    found = f"{gpu['name']}, compute capability {gpu['architecture'] / 10:.1f}"
    if "error" not in gpu:
        return Finding(label, found)
    problem = f"The {gpu['name']} is not supported: {gpu['error']}."
    return Finding(label, found, None, problem, f"Use a newer card. {_WITHOUT_GPU}")


def _driver_cuda(environment: dict[str, Any]) -> int:
    """Of 12 and 13, the newest that the driver runs."""
    return 12 if float(environment["driver"].get("version", 13)) < 13 else 13


def _cards(environment: dict[str, Any]) -> list[dict[str, Any]]:
    """The row of each usable GPU in the runtime's table."""
    return [
        [card for card in environment["cards"] if card["architecture"] <= gpu["architecture"]][-1]
        for gpu in environment["gpus"]
        if "error" not in gpu
    ]


def _nvrtc(part: dict[str, Any], cuda: int) -> Finding:
    if "error" not in part:
        return Finding("NVRTC", part["version"], part["path"])
    fix = _install(cuda)
    if cuda == 12 and _installed("nvidia-cuda-nvrtc-cu12"):  # the extra would leave it as it is
        fix = "Upgrade the PyTorch that brought it, or pip install --upgrade nvidia-cuda-nvrtc-cu12"
    return Finding("NVRTC", problem=part["error"], fix=fix)


def _cudnn(part: dict[str, Any], cuda: int, cards: list[dict[str, Any]]) -> Finding:
    if cards and not any(card["has_cudnn"] for card in cards):
        note = "It is not used: the versions that we use have dropped this card."
    elif "error" in part:
        if _installed("nvidia-cudnn-cu12"):
            cuda = 12  # the other wheel would overwrite it
        note = (
            f"Our own kernels run without it, and large float32 layers are slower. {part['error']}"
            f". If PyTorch brought it, upgrade PyTorch. Otherwise: pip install --upgrade "
            f"nvidia-cudnn-cu{cuda}"
        )
    else:
        note = None
    return Finding("cuDNN", part.get("version"), part.get("path"), note=note)


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _wheel_mismatches(cuda: int) -> Iterator[Finding]:
    if _installed("nvidia-cudnn-cu12") and _installed("nvidia-cudnn-cu13"):
        yield Finding(
            "cuDNN's wheels",
            "for CUDA 12 and 13",
            problem="Both own the same files, so one has overwritten the other.",
            fix="pip uninstall both nvidia-cudnn-cu12 and nvidia-cudnn-cu13, then install the one "
            f"that PyTorch needs, or else nvidia-cudnn-cu{cuda}.",
        )
    bindings = _installed("cuda-bindings")
    if bindings and int(bindings.split(".")[0]) > cuda == 12 and not tvm_has_relay():
        problem = "TVM would compile the ops left to it with CUDA 13, which cannot run here."
        yield Finding("cuda-bindings", bindings, problem=problem, fix=_install(cuda))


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


def examine() -> Iterator[Finding]:
    version = _installed("tvm-cudnn-int8") or "not installed by pip"
    package = "tvm-cudnn-int8", version, str(Path(__file__).parents[1])
    tvm = _tvm()
    try:
        from .._runtime import ffi

        environment = ffi.environment()
    except Exception as error:
        fix = "Run pip install . in the source folder, which builds it."
        yield from (Finding(*package, f"Its runtime cannot be loaded: {error}", fix), tvm)
        return
    yield from (Finding(*package), tvm, _driver(environment["driver"]))
    gpus = environment["gpus"]
    yield from (_gpu(ordinal, gpu) for ordinal, gpu in enumerate(gpus))
    if not gpus:
        fix = f"See to the driver first. {_WITHOUT_GPU}"
        yield Finding("GPU", problem="No NVIDIA GPU was found.", fix=fix)
    cards, driver_cuda = _cards(environment), _driver_cuda(environment)
    cuda = min([driver_cuda, *(card["newest_cuda"] or driver_cuda for card in cards)])
    if cards and not tvm.problem:
        yield from _tvm_on_gpu(driver_cuda)
    yield from (_nvrtc(environment["nvrtc"], cuda), _cudnn(environment["cudnn"], cuda, cards))
    yield from _wheel_mismatches(cuda)
    yield from (_tuning_cache(environment["cache"]), _linker())
