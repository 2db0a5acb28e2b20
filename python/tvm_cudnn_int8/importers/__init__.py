"""Model files to Relax."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._data.photo_settings import spelled_out
from .._support.tvm_release import OLDEST_RELAX_RELEASE, tvm_release
from .formats import read_model

if TYPE_CHECKING:
    import tvm

__all__ = ["import_model", "read_model", "warn_if_refused"]


def _quieten_scatters() -> None:
    """TVM groups their statements under a pragma, which it then warns that it does not know."""
    from tvm.script.ir_builder import tirx

    tirx.seq_scope = lambda: tirx.attr(0, "sequence", 0)


def import_model(
    model: Any,
    input_shapes: Mapping[str, Sequence[int | str]] | None,
    uncompilable: Collection[str] = (),
    photos: Mapping[str, Any] | None = None,
) -> tvm.IRModule:
    import tvm  # not at the top: quantizing reads models, and needs no TVM

    if isinstance(model, tvm.IRModule):
        if input_shapes:
            raise ValueError("input_shapes applies to model files; a Relax module has its own")
        return model
    from ..relax.partition import NOTES_ATTRIBUTE
    from .modules import recorded_structure
    from .onnx import import_onnx
    from .pixels import take_pixels

    _quieten_scatters()
    network = read_model(model, input_shapes)
    photos = take_pixels(network, photos or {})
    notes = {
        "photos": spelled_out(photos) if photos else {},
        "structure": recorded_structure(network),
    }
    mod = import_onnx(network, uncompilable).with_attr(NOTES_ATTRIBUTE, json.dumps(notes))
    # Most tensors of sizes are read only while importing.
    return tvm.relax.transform.DeadCodeElimination()(mod)


def warn_if_refused(model: Any) -> None:
    """With the line that `compile` would give. It imports the model, and compiles nothing."""
    if tvm_release() < OLDEST_RELAX_RELEASE:
        return  # there is no `compile`
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import_model(model, None)
    except ValueError as error:
        warnings.warn(f"compile will refuse this model: {error}", stacklevel=4)
