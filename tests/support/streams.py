"""Each library's way to put tensors on the GPU and to use streams, behind one interface."""

import ctypes
import os
import types

import numpy as np
import pytest
import tvm
import tvm_ffi

from .net import Net


def split_net(batch=8, any_batch=False):
    """Two regions around an exclusive scan, for which TVM takes scratch memory. All is exact."""
    net = Net(any_batch=any_batch)
    x = net.input(net.floats((batch, 16, 32, 32)))
    first = net.round_trip(net.exact_conv(net.round_trip(x, 2**-5), 32, 3), 2**-5)
    before = tvm.relax.op.cumsum(first.expr, 1, exclusive=True)
    sums = net.term(before, first.value.cumsum(1) - first.value)
    return net, net.round_trip(net.exact_conv(net.round_trip(sums, 2**-3), 16), 2**-3)


class Driver:
    """The few calls that tests make on their own."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self("cuInit", 0)
        self.context = self.make("cuDevicePrimaryCtxRetain", 0)

    def __call__(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0, name

    def make(self, name, *arguments):
        handle = ctypes.c_void_p()
        self(name, ctypes.byref(handle), *arguments)
        return handle

    def new_stream(self):
        self("cuCtxSetCurrent", self.context)
        return self.make("cuStreamCreate", 1).value

    def free_bytes(self):
        self("cuCtxSetCurrent", self.context)
        return self.make("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t())).value

    def delay(self, stream, seconds):
        """Holds back what follows on the stream."""
        self("cuCtxSetCurrent", self.context)
        sleep, microseconds = ctypes.CDLL(None).usleep, ctypes.c_void_p(int(1e6 * seconds))
        self("cuLaunchHostFunc", ctypes.c_void_p(stream), sleep, microseconds)

    def copy(self, to, source, size, stream):
        self("cuMemcpyAsync", *map(ctypes.c_void_p, (to, source, size, stream)))

    def capture(self, stream, body):
        """The executable graph, and what `body` returned."""
        stream, graph = ctypes.c_void_p(stream), ctypes.c_void_p()
        self("cuStreamBeginCapture_v2", stream, 0)
        try:
            result = body()
        finally:
            self("cuStreamEndCapture", stream, ctypes.byref(graph))
        executable = self.make("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        self("cuGraphDestroy", graph)
        return executable, result

    def launch(self, graph, stream):
        self("cuGraphLaunch", graph, ctypes.c_void_p(stream))

    def wait(self):
        self("cuCtxSetCurrent", self.context)
        self("cuCtxSynchronize")


class Tvm:
    def __init__(self):
        self.driver = Driver()

    def on(self, stream):
        return tvm_ffi.use_raw_stream(tvm.cuda(0), stream)

    def put(self, array):
        return tvm.runtime.tensor(array, tvm.cuda(0))

    def get(self, tensor):
        return tensor.numpy()

    def address(self, tensor):
        return tensor.data_ptr()


class Numpy(Tvm):
    def put(self, array):
        return array

    get = put


class Torch(Tvm):
    def __init__(self):
        super().__init__()
        self.torch = pytest.importorskip("torch")

    def on(self, stream):
        return self.torch.cuda.stream(self.torch.cuda.ExternalStream(stream))

    def put(self, array):
        return self.torch.from_numpy(array).cuda()

    def get(self, tensor):
        return tensor.cpu().numpy()


class Cupy(Tvm):
    def __init__(self):
        super().__init__()
        self.cupy = pytest.importorskip("cupy")

    def on(self, stream):
        handle = types.SimpleNamespace(__cuda_stream__=lambda: (0, stream))
        return self.cupy.cuda.Stream.from_external(handle)

    def put(self, array):
        return self.cupy.asarray(array)

    def get(self, tensor):
        return tensor.get()

    def address(self, tensor):
        return tensor.data.ptr


class Jax(Tvm):
    def __init__(self):
        super().__init__()
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        self.jax = pytest.importorskip("jax")
        if self.jax.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")

    def put(self, array):
        return self.jax.numpy.asarray(array)

    def get(self, tensor):
        return np.asarray(tensor)
