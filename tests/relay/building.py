"""Builds Relay graphs with and without our package, and runs them."""

import json
import re
from pathlib import Path

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8._runtime.native import query
from tvm_cudnn_int8._runtime.tvm19 import programs_in

HAS_CUDA = tvm.runtime.enabled("cuda")
TARGET = tvm.target.Target("cuda -arch=sm_80 -libs=cudnn", host="llvm")


def module_of(*results):
    body = results[0] if len(results) == 1 else relay.Tuple(results)
    return relay.transform.InferType()(tvm.IRModule.from_expr(body))


def target_for(device):
    """Where TVM has no CUDA, the GPU is reached from host tensors."""
    if device == "cuda" and HAS_CUDA:
        return tvm.target.Target("cuda -libs=cudnn", host="llvm")
    return TARGET if device == "cpu" and not HAS_CUDA else tvm.target.Target("llvm -libs=cudnn")


def tensors_on(device):
    return tvm.cuda(0) if device == "cuda" and HAS_CUDA else tvm.cpu()


def executor_for(device):
    return "reference" if device == "cpu" else "cuda"


def build(mod, device="cpu", fusion=True, params=None):
    with ci8.options(executor=executor_for(device), fusion=fusion):
        return build_for(target_for(device), mod, params)


def build_for(target, mod, params=None):
    with tvm.transform.PassContext(opt_level=3):
        return relay.build(mod, target, params=params)


def run(lib, inputs, device="cpu"):
    module = graph_executor.GraphModule(lib["default"](tensors_on(device)))
    module.run(**inputs)
    outputs = [module.get_output(i).numpy() for i in range(module.get_num_outputs())]
    return outputs[0] if len(outputs) == 1 else outputs


def build_stock(mod):
    # With this pass, TVM 0.19 gives today's LLVM debug information that it rejects.
    with tvm.transform.PassContext(opt_level=3, disabled_pass=["tir.CommonSubexprElimTIR"]):
        lib = relay.build(mod, "llvm")
    assert not programs_in(lib.module)
    return lib


def run_stock(mod, inputs):
    return run(build_stock(mod), inputs)


def kernels_of(lib):
    """What the graph executor calls, in order."""
    nodes = json.loads(lib.get_graph_json())["nodes"]
    names = [node["attrs"]["func_name"] for node in nodes if node["op"] == "tvm_op"]
    return [name for name in names if name != "__nop"]


def is_region(kernel):
    return kernel.startswith("cudnn_int8_region")


def calls_strategy(lib, kernel):
    functions = lib.function_metadata[kernel].tir_primfuncs.values()
    return any("cudnn_int8_region" in str(function) for function in functions)


def strategy_calls(lib, op):
    """How many of the graph's kernels with this op in their name call our runtime."""
    kernels = [name for name in kernels_of(lib) if op in name]
    ours = {name for name in set(kernels) if calls_strategy(lib, name)}
    return sum(name in ours for name in kernels)


def assert_one_region(lib):
    assert [is_region(kernel) for kernel in kernels_of(lib)] == [True], ci8.relay.report(lib)


def layers_of(lib, batch=1):
    regions = [r for program in programs_in(lib.module) for r in query(program, "describe", batch)]
    return [layer for region in regions for layer in region["layers"]]


def profile_of(lib):
    """The stages of each region that has run on the GPU."""
    regions = [r for program in programs_in(lib.module) for r in query(program, "profile") if r]
    return [stage for region in regions for stage in region["stages"]]


def tactics_of(lib):
    return {stage["tactic"] for stage in profile_of(lib)}


def random(shape, dtype, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return rng.normal(size=shape).astype(dtype)


def var_for(name, array):
    return relay.var(name, shape=array.shape, dtype=str(array.dtype))


def manual_example(word):
    page = Path(__file__).parents[2] / "docs" / "relay.md"
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    (code,) = (block for block in blocks if word in block)
    return code
