"""Runs in onnxruntime the parts of an ONNX model that a library carries as they were."""

from __future__ import annotations

import base64
import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnxruntime

# Saved libraries call it by this name, with the arguments of `run_part`.
RUN_PART = "tvm_cudnn_int8.run_in_onnxruntime"
_FATAL = 4


def open_part(model: bytes) -> onnxruntime.InferenceSession:
    import onnxruntime  # `import tvm` loads this file

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = _FATAL
    settings.intra_op_num_threads = 1  # or each part would have a pool of its own
    return onnxruntime.InferenceSession(
        model, settings, providers=["CPUExecutionProvider"], enable_fallback=0
    )


@functools.lru_cache(maxsize=1024)
def _session(encoded: str) -> onnxruntime.InferenceSession:
    return open_part(base64.b64decode(encoded))


def run_part(op: str, encoded: str, *tensors: Any) -> list[Any]:
    """The model is in base64, since TVM would keep a constant tensor on the GPU."""
    import tvm

    arrays = [tensor.numpy() for tensor in tensors]
    try:
        session = _session(encoded)
        names = (value.name for value in session.get_inputs())
        results = session.run(None, dict(zip(names, arrays, strict=True)))
    except MemoryError:
        raise
    except Exception as error:  # its errors have no common base
        raise ValueError(f"onnxruntime cannot run {op}: {' '.join(str(error).split())}") from None
    return [tvm.runtime.tensor(result) for result in results]
