"""Fast int8 CNN inference on NVIDIA GPUs for Apache TVM.

`import tvm` imports this package, so importing this package must not import TVM.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._options import options
from ._report import DeclinedWarning, Report
from .quantize import quantize

if TYPE_CHECKING:
    from . import relax
    from ._api import compile, load
    from ._model import Model

__all__ = ["DeclinedWarning", "Model", "Report", "compile", "load", "options", "quantize", "relax"]

_HOMES = {"compile": "._api", "load": "._api", "Model": "._model"}


def __getattr__(name: str) -> Any:
    if name == "relax":
        return importlib.import_module(".relax", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
