"""Plugs the package into whichever TVM is installed."""

from __future__ import annotations

import functools
import importlib.util
import sys
import warnings
from pathlib import Path

from ._support.tvm_release import OLDEST_RELAX_RELEASE, RELAY_RELEASE, tvm_release

_registered = False


@functools.cache
def tvm_has_relay() -> bool:
    """Found out without importing TVM."""
    spec = importlib.util.find_spec("tvm")
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, "relay", "__init__.py").is_file() for folder in folders or ())


def _unsupported(state: str) -> ImportError:
    return ImportError(
        f"TVM {state}, so tvm_cudnn_int8 only quantizes. The rest needs TVM 0.19 for Relay, or "
        "0.27 for Relax: pip install 'apache-tvm>=0.27.0.post1,<0.28'"
    )


def require_supported_tvm() -> None:
    try:
        if tvm_has_relay():
            from ._hooks import workarounds

            workarounds.import_tvm()
        import tvm
    except Exception as error:  # an old one fails in many ways beside today's numpy
        raise _unsupported(f"cannot be imported ({error})") from error
    release = tvm_release()
    if (release != RELAY_RELEASE) if tvm_has_relay() else (release < OLDEST_RELAX_RELEASE):
        raise _unsupported(f"{tvm.__version__} is installed")


def register_with_relay() -> None:
    """TVM 0.19 has no entry points, so importing our package calls this."""
    try:
        require_supported_tvm()
    except ImportError as error:
        warnings.warn(str(error), stacklevel=2)
        return
    from ._hooks import workarounds
    from ._runtime import tvm19

    tvm19.load_library()
    if "tvm.relay" in sys.modules:  # not in TVM's runtime-only mode
        from .relay import hooks

        workarounds.apply_to_compiler()
        hooks.install()


def register() -> None:
    """The `tvm.backends` entry point, which TVM calls as the last step of `import tvm`."""
    global _registered
    import tvm  # calls this function again, if it is the first import of TVM

    if _registered:
        return
    require_supported_tvm()
    _registered = True

    from ._runtime import cuda_wheels, ffi, kept_locale

    cuda_wheels.enable_tvm_cuda()
    cuda_wheels.offer_headers_to_tvm()
    kept_locale.keep_locale_when_tvm_compiles()
    ffi.load_library()
    if "tvm.relax" in sys.modules and not tvm.base._RUNTIME_ONLY:
        from ._hooks.pipeline import hook_cuda_pipeline

        hook_cuda_pipeline()
