"""Replaces the regions of a Relax module with calls into our runtime."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import tvm
from tvm import relax

from .._options import fusion_in_force
from .._runtime import ffi
from .._runtime.native import PROGRAM_KIND
from ..graph.partition.regions import Region
from ..graph.program import ProgramBuilder
from .block_graph import describe, describe_outputs, read_block

# A module attribute from importers: JSON with "nodes", the model's name for each variable,
# "inputs", the same for each parameter, and "outputs", the names of the outputs.
NAMES_ATTRIBUTE = "cudnn_int8.names"
# Likewise: "photos", how they are prepared, and "structure", how the outputs are nested.
NOTES_ATTRIBUTE = "cudnn_int8.notes"


def _call_region(name: str, region: Region) -> Iterator[relax.Binding]:
    """Binds the region's outputs to the variables that they had, so no later use changes."""
    normalize = relax.BlockBuilder().normalize
    results = [value.source for value in region.outputs]
    arguments = relax.Tuple([value.source for value in region.inputs])
    call = normalize(relax.call_dps_packed(name, arguments, [var.ty for var in results]))
    if len(results) == 1:
        yield relax.VarBinding(results[0], call)
        return
    bundle = relax.DataflowVar("region", call.ty)
    yield relax.VarBinding(bundle, call)
    for index, var in enumerate(results):
        yield relax.VarBinding(var, normalize(relax.TupleGetItem(bundle, index)))


def _offload_block(
    block: relax.BindingBlock, program: ProgramBuilder, node_names: Mapping[str, str]
) -> relax.BindingBlock:
    if not isinstance(block, relax.DataflowBlock):
        return block  # only calls with side effects are still outside dataflow blocks
    bindings: dict[relax.Var, relax.Binding] = {}
    for item in program.partition(read_block(block, node_names)).schedule:
        made = (
            _call_region(program.add_region(item), item)
            if isinstance(item, Region)
            else item.source
        )
        bindings.update((binding.var, binding) for binding in made)
    return relax.DataflowBlock(list(bindings.values()))


def _offload(
    mod: tvm.IRModule, program: ProgramBuilder, node_names: Mapping[str, str]
) -> tvm.IRModule:
    mod = relax.transform.ConvertToDataflow(min_size=1)(mod)
    mod = relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod)).clone()
    for global_var, function in mod.functions_items():
        # Functions that another backend has claimed, or that are fused already, are not ours.
        if isinstance(function, relax.Function) and not {"Codegen", "Primitive"} & {
            *function.attrs.keys()
        }:
            blocks = [_offload_block(block, program, node_names) for block in function.body.blocks]
            body = relax.SeqExpr(blocks, function.body.body)
            mod[global_var] = relax.Function(
                function.params, body, function.ret_ty, function.is_pure, function.attrs
            )
    return relax.transform.DeadCodeElimination()(relax.transform.Normalize()(mod))


def _describe_inputs(mod: tvm.IRModule, names: Mapping[str, str]) -> list[dict[str, Any]]:
    main = {var.name_hint: function for var, function in mod.functions_items()}.get("main")
    values = map(describe, main.params if isinstance(main, relax.Function) else ())
    return [
        {"name": names.get(v.source.name, v.source.name), "shape": v.shape, "dtype": v.dtype}
        for v in values
    ]


def _with_host_function(mod: tvm.IRModule) -> tvm.IRModule:
    """Without any TIR, TVM would export the weights by handing them to a C compiler as text."""
    name = "cudnn_int8_host_placeholder"
    attributes = {"global_symbol": name, "tirx.is_scheduled": True, "tirx.is_host_func": True}
    mod = mod.clone()
    mod[name] = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0)).with_attr(attributes)
    return mod


def partition(mod: tvm.IRModule, target_kind: str | None) -> tvm.IRModule:
    """`target_kind` is what TVM will compile the rest for, if that is known."""
    attributes = dict(mod.attrs or {})
    external_modules = list(attributes.get("external_mods", ()))
    if any(module.kind == PROGRAM_KIND for module in external_modules):
        return mod
    names = json.loads(attributes.get(NAMES_ATTRIBUTE, "{}"))
    program = ProgramBuilder(fusion_in_force())
    offloaded = _offload(mod, program, names.get("nodes", {}))
    program.warn_of_slow_convolutions()
    metadata = {
        "inputs": _describe_inputs(mod, names.get("inputs", {})),
        "output_names": names.get("outputs", []),
        "outputs": describe_outputs(mod),
        **json.loads(attributes.get(NOTES_ATTRIBUTE, "{}")),
        "target_kind": target_kind,
    }
    saved = program.serialize(ffi.executor_in_force() or "cuda", metadata)
    external_modules += [ffi.program_module(saved), ffi.carrier_module()]
    result = _with_host_function(offloaded if program.report().regions else mod)
    return result.with_attr("external_mods", external_modules)


def partition_for_cudnn_int8(mod: tvm.IRModule) -> tvm.IRModule:
    """Offloads the convolutional parts of a module, for pipelines that are built by hand.

    Call it before constants are folded or ops are legalized. The regions come back compiled, so
    RunCodegen is not needed. A module that has been through it is returned as it is.
    """
    target = tvm.target.Target.current(allow_none=True)
    return partition(mod, target.kind.name if target else None)
