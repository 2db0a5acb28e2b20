"""Writes the files that `handmade.py` describes."""

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from .interpreting import packed, unpacked

_FIRST_NEW_CODE = 127


def _table(kind, /, **fields):
    table = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(table).keys(), fields
    vars(table).update(fields)
    return table


def _buffer(model, array):
    model.buffers.append(_table("Buffer", data=np.frombuffer(array.tobytes(), "u1")))
    return len(model.buffers) - 1


def _tensor(model, tensor):
    kind = getattr(schema.TensorType, tensor.dtype.upper())
    stored = _table("Tensor", shape=list(tensor.shape), type=kind, name=tensor.name or None)
    vars(stored).update(tensor.fields)
    if tensor.data is not None:
        stored.buffer = _buffer(model, tensor.data)
    if tensor.scale is not None:
        scales, zero_points = np.broadcast_arrays(np.ravel(tensor.scale), tensor.zero_point)
        stored.quantization = _table(
            "QuantizationParameters",
            scale=scales.tolist(),
            zeroPoint=zero_points.tolist(),
            quantizedDimension=tensor.axis,
        )
    return stored


def _operator(model, op, indices, code_fields):
    code = getattr(schema.BuiltinOperator, op.kind, schema.BuiltinOperator.CUSTOM)
    codes = {"builtinCode": code, "deprecatedBuiltinCode": min(code, _FIRST_NEW_CODE)}
    model.operatorCodes.append(_table("OperatorCode", **{key: codes[key] for key in code_fields}))
    if code == schema.BuiltinOperator.CUSTOM:
        model.operatorCodes[-1].customCode = op.kind
    stored = _table("Operator", opcodeIndex=len(model.operatorCodes) - 1)
    stored.inputs, stored.outputs = indices(op.inputs), indices(op.outputs)
    if op.table:
        stored.builtinOptions = _table(f"{op.table}Options", **op.options)
        stored.builtinOptionsType = getattr(schema.BuiltinOptions, f"{op.table}Options")
    return stored


def _subgraph(model, graph, code_fields):
    used = [tensor for op in graph.ops for tensor in (*op.inputs, *op.outputs) if tensor]
    tensors = list(dict.fromkeys([*graph.inputs, *used, *graph.outputs]))

    def indices(some):
        return [tensors.index(tensor) if tensor else -1 for tensor in some]

    return _table(
        "SubGraph",
        tensors=[_tensor(model, tensor) for tensor in tensors],
        inputs=indices(graph.inputs),
        outputs=indices(graph.outputs),
        operators=[_operator(model, op, indices, code_fields) for op in graph.ops],
    )


def write(graphs, code_fields=("builtinCode", "deprecatedBuiltinCode"), signature=None):
    """`signature` has names for the inputs and for the outputs."""
    model = _table("Model", version=3, buffers=[schema.BufferT()], operatorCodes=[])
    model.subgraphs = [_subgraph(model, graph, code_fields) for graph in graphs]
    if signature:
        ports = model.subgraphs[0].inputs, model.subgraphs[0].outputs
        inputs, outputs = (
            [_table("TensorMap", name=n, tensorIndex=i) for n, i in zip(*pair, strict=True)]
            for pair in zip(signature, ports, strict=True)
        )
        entry = _table("SignatureDef", inputs=inputs, outputs=outputs, signatureKey="main")
        model.signatureDefs = [entry]
    return packed(model)


def with_weights_behind(content):
    """As files of more than 2 GB have them."""
    model, tail, start = unpacked(content), b"", 2 * len(content) // 16 * 16
    for buffer in model.buffers:
        if buffer.data is not None:
            buffer.offset, buffer.size = start + len(tail), len(buffer.data)
            tail += bytes(buffer.data) + bytes(-buffer.size % 16)
            buffer.data = None
    return packed(model).ljust(start, b"\0") + tail
