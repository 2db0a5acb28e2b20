"""Describes TFLite files op by op, for what today's converter does not write.

A description is plain data, which `writing.py` turns into a file.
"""

import dataclasses

import numpy as np


@dataclasses.dataclass(eq=False)
class Tensor:
    shape: tuple
    dtype: str = "float32"
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    data: object = None
    name: str = ""
    fields: dict = dataclasses.field(default_factory=dict)  # others of the schema's


def constant(values, dtype="int32", *quantization, **settings):
    array = np.asarray(values, dtype)
    return Tensor(array.shape, dtype, *quantization, data=array, **settings)


@dataclasses.dataclass
class Op:
    kind: str
    inputs: list
    outputs: list
    table: str = ""  # such as "Add", for AddOptions
    options: dict = dataclasses.field(default_factory=dict)


def op(kind, inputs, outputs, table="", **options):
    return Op(kind, inputs, outputs if isinstance(outputs, list) else [outputs], table, options)


@dataclasses.dataclass
class Graph:
    inputs: list
    outputs: list
    ops: list


def graph(*ops):
    """Its inputs are what no op computes, and its outputs are what no op reads."""
    read = dict.fromkeys(tensor for op in ops for tensor in op.inputs if tensor)
    written = [tensor for op in ops for tensor in op.outputs]
    inputs = [t for t in read if t.data is None and t not in written and not t.fields]
    return Graph(inputs, [tensor for tensor in written if tensor not in read], list(ops))
