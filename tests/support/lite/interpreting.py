"""Runs a file's content on TFLite's interpreter: whole, in float, or cut into its layers."""

import copy

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

_OPS, _TYPES = schema.BuiltinOperator, schema.TensorType
_INTEGERS = {_TYPES.INT8: "i1", _TYPES.UINT8: "u1", _TYPES.INT32: "i4"}


def unpacked(content):
    return flatbuffer_utils.read_model_from_bytearray(bytearray(content))


def packed(model):
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _interpreter(content, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    resolver = tf.lite.experimental.OpResolverType[kernels]
    return tf.lite.Interpreter(model_content=content, experimental_op_resolver_type=resolver)


def run(content, inputs, **settings):
    """Inputs and outputs are lists, in the file's order."""
    interpreter = _interpreter(content, **settings)
    ports = [port["index"] for port in interpreter.get_input_details()]
    for port, array in zip(ports, inputs, strict=True):
        interpreter.resize_tensor_input(port, array.shape)
    interpreter.allocate_tensors()
    for port, array in zip(ports, inputs, strict=True):
        interpreter.set_tensor(port, array)
    interpreter.invoke()
    return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]


def port_names(content):
    """For the inputs and for the outputs, in the file's order: the signature's, if there is one."""
    model = unpacked(content)
    main = model.subgraphs[0]
    if not model.signatureDefs:
        return [[main.tensors[i].name.decode() for i in ids] for ids in (main.inputs, main.outputs)]
    signature = model.signatureDefs[0]
    return [
        [next(e.name.decode() for e in entries if e.tensorIndex == index) for index in ports]
        for entries, ports in ((signature.inputs, main.inputs), (signature.outputs, main.outputs))
    ]


def _is_quantized(tensor):
    return tensor.quantization is not None and tensor.quantization.scale is not None


def _real(tensor, integers):
    settings, shape = tensor.quantization, [1] * integers.ndim
    if len(settings.scale) > 1:
        shape[settings.quantizedDimension] = -1
    steps = integers - settings.zeroPoint.reshape(shape)
    return (steps * settings.scale.reshape(shape)).astype("f4")


def in_float(content):
    """The same ops and weights, with no rounding: the float kernels say what each op means."""
    model = unpacked(content)
    cast = schema.OperatorCodeT()
    cast.builtinCode = cast.deprecatedBuiltinCode = _OPS.CAST
    model.operatorCodes.append(cast)
    for graph in model.subgraphs:
        for op in graph.operators:
            changes_type = model.operatorCodes[op.opcodeIndex].builtinCode
            if changes_type in (_OPS.QUANTIZE, _OPS.DEQUANTIZE) and any(
                _is_quantized(graph.tensors[index]) for index in (*op.inputs, *op.outputs)
            ):
                op.opcodeIndex = len(model.operatorCodes) - 1
        for tensor in filter(_is_quantized, graph.tensors):
            if (stored := model.buffers[tensor.buffer].data) is not None:
                integers = np.frombuffer(bytes(stored), _INTEGERS[tensor.type]).reshape(
                    tensor.shape
                )
                model.buffers.append(schema.BufferT())
                model.buffers[-1].data = np.frombuffer(_real(tensor, integers).tobytes(), "u1")
                tensor.buffer = len(model.buffers) - 1
            tensor.type, tensor.quantization = _TYPES.FLOAT32, None
    return packed(model)


def run_in_float(content, inputs):
    return run(in_float(content), inputs)


def with_every_layer(content):
    """The file with each quantized result as a further output."""
    model = unpacked(content)
    main = model.subgraphs[0]
    results = [index for op in main.operators for index in op.outputs if index not in main.outputs]
    main.outputs = [*main.outputs, *(i for i in results if _is_quantized(main.tensors[i]))]
    return packed(model)


def run_layers_apart(content, inputs, results):
    """Feeds each op the given `results`, which are one for each output, in place of its own.

    For each output: its op and name, what the integer kernels give, the unrounded steps, and how
    many of those steps its largest operand is.
    """
    model = unpacked(content)
    main, inputs = model.subgraphs[0], list(inputs)
    main.inputs, stand_ins = list(main.inputs), {}
    for index, result in zip(main.outputs, results, strict=True):
        if _is_quantized(main.tensors[index]):
            stand_ins[index] = len(main.tensors)
            main.tensors.append(copy.deepcopy(main.tensors[index]))
            main.inputs.append(stand_ins[index])
            inputs.append(result)
    for op in main.operators:
        op.inputs = [stand_ins.get(index, index) for index in op.inputs]
    reals = [
        _real(main.tensors[index], array) if _is_quantized(main.tensors[index]) else array
        for index, array in zip(main.inputs, inputs, strict=True)
    ]
    makers = {index: op for op in main.operators for index in op.outputs}
    largest = {index: np.abs(array).max() for index, array in zip(main.inputs, reals, strict=True)}
    apart, layers = packed(model), []
    answers = zip(main.outputs, run(apart, inputs), run_in_float(apart, reals), strict=True)
    for index, theirs, exact in answers:
        tensor, op = main.tensors[index], makers[index]
        operand = max(largest.get(source, 0) for source in op.inputs)
        if _is_quantized(tensor):
            exact = exact / tensor.quantization.scale[0] + tensor.quantization.zeroPoint[0]
            operand /= tensor.quantization.scale[0]
        kind = flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)
        layers.append((kind, tensor.name.decode(), theirs, exact, operand))
    return layers
