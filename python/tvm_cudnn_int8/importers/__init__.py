"""Model files to Relax."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tvm

from .formats import read_model

__all__ = ["import_model", "read_model"]


def _quieten_scatters() -> None:
    """TVM groups their statements under a pragma, which it then warns that it does not know."""
    from tvm.script.ir_builder import tirx

    tirx.seq_scope = lambda: tirx.attr(0, "sequence", 0)


def import_model(model: Any, input_shapes: Mapping[str, Sequence[int]] | None) -> tvm.IRModule:
    if isinstance(model, tvm.IRModule):
        if input_shapes:
            raise ValueError("input_shapes applies to model files; a Relax module has its own")
        return model
    from .onnx import import_onnx

    _quieten_scatters()
    # Most tensors of sizes are read only while importing.
    return tvm.relax.transform.DeadCodeElimination()(import_onnx(read_model(model, input_shapes)))
