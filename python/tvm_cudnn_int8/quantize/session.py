"""Runs models in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime

from .editing import name_of

_LEVELS = onnxruntime.GraphOptimizationLevel
_FATAL = 4
_HARMFUL_FUSIONS = [
    "MatMulAddFusion",  # wraps a MatMul in reshapes that merge the batch with other axes
    "ConvAddActivationFusion",  # loses a convolution's result though it is asked for
]


def silence_onnxruntime() -> None:
    """For the whole process, so it is for commands to call."""
    onnxruntime.set_default_logger_severity(_FATAL)


def open_session(model: ir.Model, save_folded_to: str = "") -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    # Past the basic level, the optimized model is no longer standard ONNX.
    settings.graph_optimization_level = (
        _LEVELS.ORT_ENABLE_BASIC if save_folded_to else _LEVELS.ORT_ENABLE_ALL
    )
    settings.optimized_model_filepath = save_folded_to
    settings.log_severity_level = _FATAL
    # Its integer kernels would add roundings that the model does not state.
    settings.add_session_config_entry("session.disable_quant_qdq", "1")
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(
            ir.to_proto(model).SerializeToString(),
            settings,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=_HARMFUL_FUSIONS,
            enable_fallback=0,  # it would print the error, and try the same again
        )
    except Exception as error:  # its errors have no common base
        raise ValueError(f"onnxruntime cannot load the model: {error}") from None


class Probe:
    """Gives the values of chosen tensors, and runs only the nodes that they need."""

    def __init__(self, model: ir.Model, tensors: Sequence[str]) -> None:
        self._tensors = list(dict.fromkeys(tensors))
        graph = ir.convenience.extract(model.graph, model.graph.inputs, self._tensors)
        for value in list(graph.inputs):
            if value.is_initializer() or not (value.uses() or value.is_graph_output()):
                graph.inputs.remove(value)
        for value in (value for node in graph for value in node.outputs):
            value.type = value.shape = None  # onnxruntime works them out
        self._inputs = [name_of(value) for value in graph.inputs]
        self._session = open_session(ir.Model(graph, ir_version=max(model.ir_version, 7)))

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            values = self._session.run(self._tensors, {name: feeds[name] for name in self._inputs})
        except Exception as error:
            raise ValueError(f"onnxruntime cannot run the model on a sample: {error}") from None
        return dict(zip(self._tensors, values, strict=True))


def output_names(model: ir.Model) -> list[str]:
    return [name_of(value) for value in model.graph.outputs]
