"""Runs the engine on the fake driver of tests/native/fake_gpu, in a process of its own.

A test holds a proxy of `Host`. The fake does no arithmetic: a call that is wired right returns the
tag that it was given.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import math
import multiprocessing.managers
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAM = ROOT / "tests/fixtures/program_v1.bin"  # a chain of seven layers, for any batch
OUT_OF_MEMORY, ILLEGAL_ADDRESS, LAUNCH_OUT_OF_RESOURCES = 2, 700, 701
CUDNN_NOT_SUPPORTED, CUDNN_FAILED, CUDNN_OUT_OF_MEMORY = 3000, 4000, 4004
WORKSPACE = "10737"  # how the size of the workspace for the second cuDNN engine begins: a GiB
# Dependents of the driver, which holds all the code.
STAND_INS = ["libnvrtc.so.13", "libcudnn.so.9", "libcublasLt.so.13"]


@functools.cache
def build():
    """The folder of the fake libraries, which is kept until their sources change."""
    from tvm_cudnn_int8._runtime.cuda_wheels import wheel_folders

    sources = sorted((ROOT / "tests/native/fake_gpu").iterdir())
    inputs = [
        *sources,
        ROOT / "src/cuda/driver.h",
        ROOT / "src/kernels/common/params.h",
        Path(__file__),
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    folder = ROOT / "build/fake_gpu" / digest[:16]
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))

    def link(name, *arguments):
        flags = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", partial / name]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *arguments], check=True)

    headers = [f"-isystem{path}" for path in wheel_folders("cu13/include", "cudnn/include")]
    link("libcuda.so.1", f"-I{ROOT}/src", *headers, *(s for s in sources if s.suffix == ".cc"))
    for name in STAND_INS:
        link(name, "-Wl,--no-as-needed", partial / "libcuda.so.1")
    link("empty", "-xc++", os.devnull, "-Wl,-soname,libcudnn.so.9")
    with contextlib.suppress(OSError):  # another worker was quicker
        partial.rename(folder)
    return folder


@dataclass
class Rule:
    """What happens to the calls of `entry` whose subject contains `subject`."""

    entry: str | tuple[str, ...] = ("cuLaunchKernelEx", "cudnnBackendExecute")
    subject: str = ""
    skip: int = 0  # so many pass first
    times: float = float("inf")
    error: int = 0
    wrong: bool = False
    microseconds: float | None = None
    hold: bool = False  # until `release`
    crash: bool = False  # every later wait fails


class _Call(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_char_p),
        ("subject", ctypes.c_char_p),
        ("error", ctypes.c_int),
        ("wrong", ctypes.c_int),
        ("microseconds", ctypes.c_double),
    )


class _DeviceArray:
    """Fake device memory as a float32 DLPack tensor."""

    def __init__(self, address, device, shape):
        self.shape = (ctypes.c_int64 * len(shape))(*shape)
        cuda, float32 = 2, (2, 32, 1)
        fields = address, cuda, device, len(shape), *float32, ctypes.addressof(self.shape)
        self.tensor = ctypes.create_string_buffer(struct.pack("PiiiBBHP32x", *fields))

    def __dlpack__(self, **_):
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        return prototype(("PyCapsule_New", ctypes.pythonapi))(self.tensor, b"dltensor", None)


class Host:
    """Lives in the child. Each thread of the test gets a thread of its own there."""

    def __init__(self, fakes, runtime, cudnn):
        sys.modules["torch"] = None  # tvm_ffi would import it, which takes seconds
        import tvm_ffi

        self.ffi, self.driver = tvm_ffi, ctypes.CDLL(str(fakes / "libcuda.so.1"))
        for name in STAND_INS:
            ctypes.CDLL(str(fakes / ("empty" if cudnn is None and "cudnn" in name else name)))
        os.environ["FAKE_CUDNN_VERSION"] = str(cudnn)
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        os.dup2(self.errors.fileno(), 2)
        self.driver.FakeTakeBreaches.restype = self.driver.FakeLiveObjects.restype = ctypes.c_char_p
        self.hook = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Call))(self._on_call)
        self.driver.FakeSetHook(self.hook)
        self.lock, self.own_call = threading.Lock(), threading.local()
        self.held, self.released = threading.Event(), threading.Event()
        self.rules, self.log, self.models, self.owned = [], [], [], []
        self.captured_streams = set()
        self.objects = ctypes.CDLL("libtvm_ffi.so")
        self.runtime = tvm_ffi.load_module(runtime)
        self.regions, self.shortcuts, self.arrays = [], [], []

    def _on_call(self, pointer):
        if getattr(self.own_call, "active", False):
            return
        call, hold = pointer.contents, False
        entry, subject = call.entry.decode(), sys.intern(call.subject.decode())
        with self.lock:
            self.log.append((entry, subject))
            for rule in self.rules:
                if entry not in rule.entry or rule.subject not in subject or rule.times == 0:
                    continue
                if rule.skip:
                    rule.skip -= 1
                    continue
                rule.times -= 1
                call.error, call.wrong, hold = rule.error, rule.wrong, hold or rule.hold
                if rule.microseconds is not None:
                    call.microseconds = rule.microseconds
                if rule.crash:
                    self.rules = [Rule("cuStreamSynchronize", error=ILLEGAL_ADDRESS)]
        if hold:
            self.held.set()
            self.released.wait()

    def cuda(self, device, entry, *arguments):
        """The test's own calls of the driver, which no rule touches. Integers pass as 64 bits."""
        wide = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
        self.own_call.active = True
        self.driver.cuCtxPushCurrent_v2(ctypes.c_uint64(device + 1))
        result = self.driver[entry](*wide)
        self.driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_uint64()))
        self.own_call.active = False
        return result

    def _create(self, device, entry, destroy, *arguments):
        handle = ctypes.c_uint64()
        assert self.cuda(device, entry, ctypes.byref(handle), *arguments) == 0
        self.owned.append((device, destroy, handle.value))
        return handle.value

    def set_rules(self, *rules):
        self.rules = list(rules)
        self.held.clear()
        self.released.clear()

    def add_rule(self, rule):
        self.rules = [*self.rules, rule]

    def wait_until_held(self):
        return self.held.wait(60)

    def release(self):
        self.released.set()

    def take_log(self):
        """The entry and the subject of each call since the last time."""
        log, self.log = self.log, []
        return log

    def take_breaches(self):
        return self.driver.FakeTakeBreaches().decode().splitlines()

    def live_objects(self):
        return Counter(self.driver.FakeLiveObjects().decode().splitlines())

    def thread_count(self):
        return len(os.listdir("/proc/self/task"))

    def thread_locale(self):
        return ctypes.CDLL(None).uselocale(None)

    def standard_error(self):
        return os.pread(self.errors.fileno(), 2**20, 0).decode()

    def load(self, cache="", tactics=(), tuning="wait", program=None):
        """A new copy of the program, as at the start of a process."""
        settings = json.dumps(
            {"cache_dir": str(cache), "tactics": tactics, "executor": "cuda", "tuning": tuning}
        )
        self.ffi.register_global_func("tvm_cudnn_int8.settings", lambda: settings, override=True)
        loader = self.ffi.get_global_func("ffi.Module.load_from_bytes.cudnn_int8_v1")
        program = program or PROGRAM.read_bytes()
        self.models.append(loader(program))
        (size,) = struct.unpack_from("<I", program, 12)
        self.regions.append(json.loads(program[16 : 16 + size])["regions"][0])
        return len(self.models) - 1

    def unload(self, model):
        """Through ctypes, which lets go of the GIL: background tuning needs it for the hook."""
        module, self.models[model] = self.models[model], None
        if module is not None:
            handle = module.__ctypes_handle__()
            self.objects.TVMFFIObjectIncRef(handle)
            del module
            self.objects.TVMFFIObjectDecRef(handle)

    def query(self, model, name, *arguments):
        return json.loads(self.models[model][f"cudnn_int8.{name}"](*arguments))

    def stream(self, device=0):
        return self._create(device, "cuStreamCreate", "cuStreamDestroy_v2", 1)

    def buffer(self, device=0):
        return self._create(device, "cuMemAlloc_v2", "cuMemFree_v2", 2**20)

    def buffers(self, count):
        return [self.buffer() for _ in range(count)]

    def write(self, buffer, tag, device=0, stream=0):
        data = struct.pack("Q", tag)
        self.cuda(device, "cuMemcpyHtoDAsync_v2", buffer, data, len(data), stream)

    def read(self, buffer, device=0, stream=0):
        tag = ctypes.c_uint64()
        self.cuda(device, "cuMemcpyDtoHAsync_v2", ctypes.byref(tag), buffer, 8, stream)
        return tag.value

    def image_bytes(self, model):
        return 4 * math.prod(self.shapes(model, 1)[0])

    def shapes(self, model, batch):
        return [(batch, *self.regions[model][side][0]["shape"]) for side in ("inputs", "outputs")]

    def enqueue(self, model, source, result, batch=2, device=0, stream=0):
        places = zip((source, result), self.shapes(model, batch), strict=True)
        arrays = [_DeviceArray(address, device, shape) for address, shape in places]
        with self.ffi.use_raw_stream(self.ffi.device("cuda", device), stream):
            self.models[model][self.regions[model]["name"]](*map(self.ffi.from_dlpack, arrays))
        context = ctypes.c_uint64()
        self.driver.cuCtxGetCurrent(ctypes.byref(context))
        assert not context.value, "the call left its context current"

    def run(self, model, tag, batch=2, device=0, stream=0):
        """Calls the model on new tensors, and returns its result's tag. Waits for no stream."""
        source, result = self.buffer(device), self.buffer(device)
        self.write(source, tag, device, stream)
        self.enqueue(model, source, result, batch, device, stream)
        return self.read(result, device, stream)

    def enqueue_at_sizes(self, model, sizes, *tensors, stream=0):
        """For a program with open sizes. Each tensor is an address and a shape."""
        region = self.models[model][self.regions[model]["name"]]
        with self.ffi.use_raw_stream(self.ffi.device("cuda", 0), stream):
            region(self.ffi.Shape(sizes), *(self._tensor(*tensor) for tensor in tensors))

    def run_from_host(self, model, tag, batch=2):
        import numpy as np

        arrays = [np.zeros(shape, np.float32) for shape in self.shapes(model, batch)]
        source, result = (array.ravel()[:2].view(np.uint64) for array in arrays)
        source[0] = tag
        self.models[model][self.regions[model]["name"]](*arrays)
        return int(result[0])

    def _tensor(self, address, shape, device=0):
        array = _DeviceArray(address, device, shape)
        self.arrays.append(array)
        return self.ffi.from_dlpack(array)

    def trace(self, model, source, result, runs=1, given=None, returned=None, sizes=None):
        """Whether a shortcut is found for a main function that runs the region on these tensors.

        Each is an address and a shape. `given` and `returned` are main's own, if they differ.
        """
        program, shape = self.models[model], [self.ffi.Shape(sizes)] if sizes else []

        def main(_):
            for _ in range(runs):
                region = program[self.regions[model]["name"]]
                region(self._tensor(*source), *shape, self._tensor(*result))
            return self._tensor(*(returned or result))

        program["cudnn_int8.trace"](self.shortcuts.append, main, self._tensor(*(given or source)))
        self.cuda(0, "cuStreamSynchronize", 0)
        return bool(self.shortcuts)

    def shortcut(self, stream, *tensors):
        """What the traced one returns, with a new tensor as its tag and shape."""
        result = self.shortcuts[0](stream, *(self._tensor(*tensor) for tensor in tensors))
        if not isinstance(result, self.ffi.Tensor):
            return result
        tag = self.read(result.data_ptr(), stream=stream)
        self.cuda(0, "cuStreamSynchronize", stream)
        return tag, tuple(result.shape)

    def begin_capture(self, stream):
        self.captured_streams.add(stream)
        self.cuda(0, "cuStreamBeginCapture_v2", stream, 0)  # the global mode, as in PyTorch

    def end_capture(self, stream):
        """An executable graph, or None if the capture was spoiled."""
        graph = ctypes.c_uint64()
        if self.cuda(0, "cuStreamEndCapture", stream, ctypes.byref(graph)):
            return None
        self.owned.append((0, "cuGraphDestroy", graph.value))
        return self._create(0, "cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, 0)

    def clean_up(self):
        """Frees the models and what the test made. Returns the breaches, and what has leaked."""
        self.rules = []
        self.release()
        streams = [(device, h) for device, destroy, h in self.owned if "Stream" in destroy]
        for device, stream in streams:
            if stream in self.captured_streams:  # a model cannot know when the caller's graphs end
                self.cuda(device, "cuStreamSynchronize", stream)
        self.shortcuts.clear()
        for model in range(len(self.models)):
            self.unload(model)
        self.models.clear()
        self.regions.clear()
        self.arrays.clear()
        for device, stream in [(0, 0), (1, 0), *streams]:
            self.cuda(device, "cuStreamSynchronize", stream)
        while self.owned:
            self.cuda(*self.owned.pop())
        self.log.clear()
        return self.take_breaches(), self.live_objects()


class _Manager(multiprocessing.managers.BaseManager):
    pass


_Manager.register("Host", Host)


def installed_runtime():
    from tvm_cudnn_int8._runtime.native import LIBRARY_FOLDER

    return LIBRARY_FOLDER / "libtvm_cudnn_int8.so"


@contextlib.contextmanager
def fake_process(runtime=None, cudnn=91400):
    """`cudnn` is its version, or None for a library that has none of cuDNN's functions."""
    arguments = build(), runtime or installed_runtime(), cudnn
    manager = _Manager(ctx=multiprocessing.get_context("spawn"))
    with manager, checked(manager.Host(*arguments)) as host:
        yield host


@contextlib.contextmanager
def checked(host):
    """Fails if the engine broke one of CUDA's rules meanwhile, or leaked."""
    try:
        yield host
    finally:
        breaches, leaked = host.clean_up()
    assert not breaches and not leaked, (breaches, leaked)


def kernels(log, entry):
    """The names of the kernels and cuDNN engines that these calls in a log were about."""
    subjects = (subject for called, subject in log if called in entry)
    return {m[1] if (m := re.search(r"KERNEL_NAME (\w+)", s)) else s for s in subjects}


def races(log):
    """Whether any candidate was timed."""
    return any(entry == "cuEventElapsedTime" for entry, _ in log)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def profile(gpu, model):
    return gpu.query(model, "profile")[0]


def stages(gpu, model):
    """The profile's stages, by their last layer."""
    return {stage["layers"][-1]: stage for stage in profile(gpu, model)["stages"]}
