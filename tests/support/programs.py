"""Runs layers that are written by hand, with no front end."""

import os
from unittest import mock

import numpy as np
import tvm

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._runtime import ffi
from tvm_cudnn_int8._runtime.native import query
from tvm_cudnn_int8.graph.ir.layers import Layer, LayerGraph, Pointwise, Port, ViewOp
from tvm_cudnn_int8.graph.ir.tensors import Tensor
from tvm_cudnn_int8.graph.serialize import serialize_program, serialize_region
from tvm_cudnn_int8.relax import partition_for_cudnn_int8


def saved_program(module):
    """The bytes that a Relax module is lowered to."""
    with mock.patch.object(ffi, "program_module", wraps=ffi.program_module) as loader:
        partition_for_cudnn_int8(module)
    return loader.call_args.args[0]


def places_in(tensor):
    """Each element's own place, as [pixels, channels], for `view_of`."""
    return np.arange(np.prod(tensor.hwc)).reshape(-1, tensor.channels)


class Layers:
    """Arrays are [batch, pixels, channels]. Inputs and outputs are copied through the arena."""

    def __init__(self):
        self.graph, self.arrays = LayerGraph(None), []

    def input(self, array):
        port = Tensor(str(array.dtype), 1, *array.shape[1:], "nhwc")
        self.graph.inputs.append(Port(port, array.shape[1:]))
        self.arrays.append(array)
        return self.add(Pointwise(), port.like(), source=port)

    def constant(self, array):
        """From [pixels, channels]."""
        return Tensor(str(array.dtype), 1, *array.shape, "constant", False, data=array[None])

    def add(self, op, output, steps=(), source=None):
        source = op.views[0].tensor if isinstance(op, ViewOp) else source
        name = f"layer{len(self.graph.layers)}"
        self.graph.layers.append(Layer(name, op, source, output, list(steps)))
        return output

    def output(self, tensor):
        port = Tensor(tensor.dtype, *tensor.hwc, "nhwc")
        self.graph.outputs.append(Port(port, (tensor.height * tensor.width, tensor.channels)))
        self.add(Pointwise(), port, source=tensor)

    def saved(self):
        return serialize_program({"main": serialize_region(self.graph)}, "cuda", {})

    def load(self, backend="reference"):
        """`backend` is "reference", "cuda", a tactic, or a tactic and a level as in "mma@75"."""
        tactic, _, level = backend.partition("@")
        executor = "reference" if tactic == "reference" else "cuda"
        tactics = None if tactic == executor else [tactic]
        environment = {"TVM_CUDNN_INT8_TEST_FEATURE_LEVEL": level}
        with (
            ci8.options(executor=executor, tactics=tactics),
            mock.patch.dict(os.environ, environment),
        ):
            return ffi.program_module(self.saved())

    def compile_kernels(self, architecture, most=1):
        return query(self.load(), "compile_kernels", len(self.arrays[0]), architecture, most)

    def run(self, backend):
        """The outputs. On a GPU, `stages` then tells what ran."""
        place = tvm.cpu() if backend == "reference" else tvm.cuda(0)
        program, batch = self.load(backend), len(self.arrays[0])
        inputs = [tvm.runtime.tensor(array, place) for array in self.arrays]
        outputs = [
            tvm.runtime.empty((batch, *port.shape), port.tensor.dtype, place)
            for port in self.graph.outputs
        ]
        program["main"](*inputs, *outputs)
        (region,) = query(program, "profile")
        self.stages = region["stages"] if region else []
        candidates = [candidate for stage in self.stages for candidate in stage["candidates"]]
        failures = [c for c in candidates if c["rejection"].startswith("failed")]
        assert not failures, str(failures)
        return [output.numpy() for output in outputs]
