"""Settings, which cannot ride on a target because TVM rejects attributes it does not know.

A library reads its options with no Python at hand, so src/support/settings.cc parses them,
and this file only passes them on. `fusion` alone is the compiler's, and is parsed here.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

_given: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar(
    "options", default=MappingProxyType({})
)


@contextlib.contextmanager
def options(
    *,
    executor: str | None = None,
    fusion: bool | None = None,
    tactics: Sequence[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    tf32: bool | None = None,
    tuning: str | None = None,
) -> Iterator[None]:
    """Sets options for the models that are compiled or loaded inside the block.

    An option that is not given keeps the value of the enclosing block, or else of its
    environment variable: TVM_CUDNN_INT8_ and its name in capitals.

    Args:
        executor: "cuda", or "reference" to run offloaded layers on the CPU.
        fusion: False gives every op a layer of its own.
        tactics: the only tactics to use, for each layer that one of them can run.
        cache_dir: where tuned choices and compiled kernels are kept.
        tf32: True lets cuDNN round the inputs of float32 convolutions to TF32, which is faster.
        tuning: "background" lets calls run at once, "wait" makes the first call at each size tune,
            and "off" never times a kernel.
    """
    # Checked here too, or `device="cpu"` would override the mistake and hide it.
    if executor not in (None, "cuda", "reference"):
        raise ValueError(f"the executor is 'cuda' or 'reference', not {executor!r}")
    if tuning not in (None, "background", "wait", "off"):
        raise ValueError(f"tuning is 'background', 'wait' or 'off', not {tuning!r}")
    values = {
        "executor": executor,
        "fusion": fusion,
        "tactics": tactics if tactics is None or isinstance(tactics, str) else list(tactics),
        "cache_dir": None if cache_dir is None else os.path.abspath(cache_dir),
        "tf32": None if tf32 is None else bool(tf32),
        "tuning": tuning,
    }
    given = {name: value for name, value in values.items() if value is not None}
    token = _given.set({**_given.get(), **given})
    try:
        yield
    finally:
        _given.reset(token)


def given_options() -> Mapping[str, Any]:
    """Those set by enclosing blocks. The runtime reads the environment for the rest by itself."""
    return _given.get()


def fusion_in_force() -> bool:
    variable = os.environ.get("TVM_CUDNN_INT8_FUSION", "1").strip().lower()
    return bool(_given.get().get("fusion", variable not in ("0", "false", "no", "off")))
