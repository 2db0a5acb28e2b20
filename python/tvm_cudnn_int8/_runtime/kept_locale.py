"""Up to 12.6.0, NVRTC leaves its thread in the C locale, where Python reads files as ASCII."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from .._support.patching import wrap


def keep_locale_when_tvm_compiles() -> None:
    from tvm.support import nvcc

    uselocale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))

    @wrap(nvcc, "compile_cuda")
    def compile_cuda(stock: Callable[..., bytearray], *arguments: Any, **named: Any) -> bytearray:
        before = uselocale(None)
        try:
            return stock(*arguments, **named)
        finally:
            uselocale(before)
