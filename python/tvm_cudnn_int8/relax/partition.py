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
from .open_sizes import SizeReader

# A module attribute from importers: JSON with "nodes", the model's name for each variable,
# "inputs", the same for each parameter, and "outputs", the names of the outputs.
NAMES_ATTRIBUTE = "cudnn_int8.names"
# Likewise: "photos", how they are prepared, and "structure", how the outputs are nested.
NOTES_ATTRIBUTE = "cudnn_int8.notes"


def _call_region(name: str, region: Region, sizes: list[relax.Expr]) -> Iterator[relax.Binding]:
    """Binds the region's outputs to the variables that they had, so no later use changes."""
    normalize = relax.BlockBuilder().normalize
    results = [value.source for value in region.outputs]
    arguments = relax.Tuple([*(value.source for value in region.inputs), *sizes])
    call = normalize(relax.call_dps_packed(name, arguments, [var.ty for var in results]))
    if len(results) == 1:
        yield relax.VarBinding(results[0], call)
        return
    bundle = relax.DataflowVar("region", call.ty)
    yield relax.VarBinding(bundle, call)
    for index, var in enumerate(results):
        yield relax.VarBinding(var, normalize(relax.TupleGetItem(bundle, index)))


def _offload_block(
    block: relax.BindingBlock,
    program: ProgramBuilder,
    node_names: Mapping[str, str],
    reader: SizeReader,
) -> relax.BindingBlock:
    if not isinstance(block, relax.DataflowBlock):
        return block  # only calls with side effects are still outside dataflow blocks
    bindings: dict[relax.Var, relax.Binding] = {}
    for item in program.partition(read_block(block, node_names, reader)).schedule:
        if isinstance(item, Region):
            name = program.add_region(item)
            sizes = [relax.ShapeExpr(list(reader.variables))] * program.takes_sizes(name)
            made = _call_region(name, item, sizes)
        else:
            made = item.source
        bindings.update((binding.var, binding) for binding in made)
    return relax.DataflowBlock(list(bindings.values()))


def _with_blocks(function: relax.Function, blocks: list[relax.BindingBlock]) -> relax.Function:
    body = relax.SeqExpr(blocks, function.body.body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def _checking_sizes(main: relax.Function, name: str, reader: SizeReader) -> relax.Function:
    """First of all, since TVM's own kernels and allocations would trust them."""
    nothing = relax.TupleType([])
    sizes = relax.ShapeExpr(list(reader.variables))
    call = relax.BlockBuilder().normalize(
        relax.Call(relax.ExternFunc(name), [sizes], None, [nothing])
    )
    check = relax.BindingBlock([relax.VarBinding(relax.Var("sizes_fit", nothing), call)])
    main = _with_blocks(main, [check, *main.body.blocks])
    return main.with_attr("relax.force_pure", True) if main.is_pure else main


def _main_of(mod: tvm.IRModule) -> relax.Function | None:
    main = {var.name_hint: function for var, function in mod.functions_items()}.get("main")
    return main if isinstance(main, relax.Function) else None


def _read_sizes(main: relax.Function | None, names: Mapping[str, Any]) -> SizeReader:
    reader = SizeReader(main, names.get("inputs"))
    for block in main.body.blocks if main and reader.variables else ():
        for binding in block.bindings:
            reader.learn(binding, names.get("nodes", {}).get(binding.var.name, binding.var.name))
    return reader


def _offload(
    mod: tvm.IRModule, names: Mapping[str, Any], has_open_sizes: bool = True
) -> tuple[tvm.IRModule, ProgramBuilder]:
    """Only the main function's inputs can leave sizes open."""
    given = mod
    mod = relax.transform.ConvertToDataflow(min_size=1)(mod)
    mod = relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod)).clone()
    reader = _read_sizes(_main_of(mod) if has_open_sizes else None, names)
    program = ProgramBuilder(fusion_in_force(), reader.sizes)
    for global_var, function in mod.functions_items():
        # Functions that another backend has claimed, or that are fused already, are not ours.
        if isinstance(function, relax.Function) and not {"Codegen", "Primitive"} & {
            *function.attrs.keys()
        }:
            settings = (
                names.get("nodes", {}),
                reader if global_var.name_hint == "main" else SizeReader(),
            )
            blocks = [_offload_block(block, program, *settings) for block in function.body.blocks]
            mod[global_var] = _with_blocks(function, blocks)
    if check := program.size_check():
        mod["main"] = _checking_sizes(mod["main"], check["name"], reader)
    elif reader.variables:  # no sizes are known to fit, so no region could be validated
        return _offload(given, names, has_open_sizes=False)
    return relax.transform.DeadCodeElimination()(relax.transform.Normalize()(mod)), program


def _describe_inputs(mod: tvm.IRModule, names: Mapping[str, str]) -> list[dict[str, Any]]:
    main = _main_of(mod)
    values = map(describe, main.params if main else ())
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
    offloaded, program = _offload(mod, names)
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
