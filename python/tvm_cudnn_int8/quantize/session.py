"""Runs models in onnxruntime."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnxruntime

_LEVELS = onnxruntime.GraphOptimizationLevel
_FATAL = 4


def silence_onnxruntime() -> None:
    """For the whole process, so it is for commands to call."""
    onnxruntime.set_default_logger_severity(_FATAL)


def open_session(model: onnx.ModelProto, save_folded_to: str = "") -> onnxruntime.InferenceSession:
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
            model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
        )
    except Exception as error:  # its errors have no common base
        raise ValueError(f"onnxruntime cannot load the model: {error}") from None


class Probe:
    """Gives the values of chosen tensors, and runs only the nodes that they need."""

    def __init__(self, model: onnx.ModelProto, tensors: Sequence[str]) -> None:
        self._tensors = list(dict.fromkeys(tensors))
        graph = model.graph
        needed, nodes = set(tensors), []
        has_subgraphs = any(a.HasField("g") for node in graph.node for a in node.attribute)
        for node in reversed(graph.node):
            if has_subgraphs or needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        constants = [t for t in graph.initializer if has_subgraphs or t.name in needed]
        known = {tensor.name for tensor in graph.initializer}
        inputs = [
            value
            for value in graph.input
            if value.name not in known and (has_subgraphs or value.name in needed)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._tensors]
        probed = onnx.helper.make_model(
            onnx.helper.make_graph(nodes[::-1], "probe", inputs, outputs, constants),
            opset_imports=model.opset_import,
            ir_version=max(model.ir_version, 7),
            functions=model.functions,
        )
        self._inputs = [value.name for value in inputs]
        self._session = open_session(probed)

    def __call__(self, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            values = self._session.run(self._tensors, {name: feeds[name] for name in self._inputs})
        except Exception as error:
            raise ValueError(f"onnxruntime cannot run the model on a sample: {error}") from None
        return dict(zip(self._tensors, values, strict=True))
