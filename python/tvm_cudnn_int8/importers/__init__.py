"""Model files to Relax."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tvm

from .._data.photo_settings import as_json
from .formats import read_model

__all__ = ["import_model", "read_model", "warn_if_refused"]


def _quieten_scatters() -> None:
    """TVM groups their statements under a pragma, which it then warns that it does not know."""
    from tvm.script.ir_builder import tirx

    tirx.seq_scope = lambda: tirx.attr(0, "sequence", 0)


def import_model(
    model: Any,
    input_shapes: Mapping[str, Sequence[int]] | None,
    uncompilable: Collection[str] = (),
    photos: Mapping[str, Any] | None = None,
) -> tvm.IRModule:
    if isinstance(model, tvm.IRModule):
        if input_shapes:
            raise ValueError("input_shapes applies to model files; a Relax module has its own")
        return model
    from ..relax.partition import PHOTOS_ATTRIBUTE
    from .onnx import import_onnx
    from .pixels import take_pixels

    _quieten_scatters()
    network = read_model(model, input_shapes)
    photos = take_pixels(network, photos or {})
    mod = import_onnx(network, uncompilable)
    mod = mod.with_attr(PHOTOS_ATTRIBUTE, as_json(photos)) if photos else mod
    # Most tensors of sizes are read only while importing.
    return tvm.relax.transform.DeadCodeElimination()(mod)


def warn_if_refused(model: Any) -> None:
    """With the line that `compile` would give. It imports the model, and compiles nothing."""
    if importlib.util.find_spec("tvm.relay"):
        return  # TVM 0.19 has no `compile`
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import_model(model, None)
    except ValueError as error:
        warnings.warn(f"compile will refuse this model: {error}", stacklevel=4)
