"""Works out from a saved program how many bytes of its arena are in use at once."""

import json
import struct
from unittest import mock

import numpy as np

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._runtime import ffi

BATCH = 32


def header_of(program):
    """And the constants."""
    (size,) = struct.unpack_from("<I", program, 12)
    return json.loads(program[16 : 16 + size]), program[16 + size :]


def most_live_bytes(region):
    """A tensor is live from the first layer that touches it or a slice of it, to the last."""
    tensors, uses = region["tensors"], {}
    for time, layer in enumerate(region["layers"]):
        parts = (*layer.get("views", ()), *layer["epilogue"])
        for index in (layer["input"], layer["output"], *(part.get("tensor") for part in parts)):
            if index is not None and tensors[index]["storage"] == "arena":
                host = tensors[index].get("within") or {"tensor": index}
                uses.setdefault(host["tensor"], []).append(time)
    live = np.zeros(len(region["layers"]), np.int64)
    for index, times in uses.items():
        tensor = tensors[index]
        channels = tensor["channels"] + -tensor["channels"] % 16
        elements = (region["batch"] or BATCH) * tensor["height"] * tensor["width"] * channels
        live[times[0] : times[-1] + 1] += elements * np.dtype(tensor["dtype"]).itemsize
    return live.max()


def program_of(source):
    """The model on the reference, and its program's header."""
    with mock.patch.object(ffi, "program_module", wraps=ffi.program_module) as load:
        model = ci8.compile(source, device="cpu")
    return model, header_of(load.call_args.args[0])[0]


def arena_over_live(source):
    model, header = program_of(source)
    (region,) = header["regions"]
    (described,) = model._query("describe", region["batch"] or BATCH)
    return described["arena_bytes"] / most_live_bytes(region)


def assert_arena_is_tight(source):
    assert 1 <= arena_over_live(source) <= 1.25
