"""Fast int8 CNN inference on NVIDIA GPUs for Apache TVM.

With apache-tvm, `import tvm` imports this package, so importing this package must not import TVM.
With TVM 0.19, importing this package imports TVM and hooks `relay.build`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import _plugin
from ._options import options
from ._report import DeclinedWarning, Report
from .quantize import quantize
from .quantize.verdict import AccuracyWarning, accuracy_of

if TYPE_CHECKING:
    from . import relax, relay
    from ._api import compile
    from ._model import Model, load

__all__ = [
    "AccuracyWarning",
    "DeclinedWarning",
    "Model",
    "Report",
    "accuracy_of",
    "compile",
    "load",
    "options",
    "quantize",
    "relax",
]

_HOMES = {"compile": "._api", "load": "._model", "Model": "._model"}


def __getattr__(name: str) -> Any:
    if name in ("relax", "relay", *_HOMES):
        _plugin.require_supported_tvm()
    if _plugin.tvm_has_relay():
        if name == "relax" or name in _HOMES:
            raise AttributeError(
                f"{__name__}.{name} needs apache-tvm. With TVM 0.19, use relay.build with a "
                "target that has -libs=cudnn"
            )
    elif name == "relay":
        raise AttributeError(f"{__name__}.relay needs TVM 0.19, the last release that has Relay")
    if name in ("relax", "relay"):
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if _plugin.tvm_has_relay():
    __all__ = [name for name in __all__ if name not in ("relax", *_HOMES)] + ["relay"]
    _plugin.register_with_relay()
