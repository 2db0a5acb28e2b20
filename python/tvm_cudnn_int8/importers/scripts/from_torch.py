"""A program that torch.export.save wrote, float or quantized by PT2E, to ONNX."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # defines the quantized_decomposed ops

_OPSET = 18
aten = torch.ops.aten


def _keep_narrow_ranges(graph: torch.fx.Graph) -> None:
    """PyTorch's exporter forgets a range such as 0 to 127, and saturates at the type's."""
    for node in list(graph.nodes):
        if node.target == torch.ops.quantized_decomposed.quantize_per_tensor.default:
            data, scale, zero_point, low, high, dtype = node.args
            if (low, high) != (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
                bounds = (low - zero_point) * scale, (high - zero_point) * scale
                with graph.inserting_before(node):
                    clamped = graph.call_function(aten.clamp.default, (data, *bounds))
                clamped.meta["val"] = data.meta["val"]
                node.update_arg(0, clamped)


def _round_weights(program: torch.export.ExportedProgram) -> None:
    """PyTorch multiplies by 1 / scale where ONNX divides, and a filter's extreme is a tie."""
    ops, signature = torch.ops.quantized_decomposed, program.graph_signature
    inverses = {
        ops.quantize_per_channel.default: ops.dequantize_per_channel.default,
        ops.quantize_per_tensor.default: ops.dequantize_per_tensor.default,
    }
    stored = {**program.state_dict, **program.constants}
    targets = {s.arg.name: s.target for s in signature.input_specs if s.target in stored}
    held = {name: stored[target] for name, target in targets.items()}
    for node in program.graph.nodes:
        is_constant = all(source.name in held for source in node.all_input_nodes)
        if node.target in inverses and is_constant and len(node.args[0].users) == 1:
            weights, *settings = torch.fx.map_arg(node.args, lambda source: held[source.name].data)
            rounded = inverses[node.target](node.target(weights, *settings), *settings)
            # Not in place: a live module shares its tensors with the program.
            target = targets[node.args[0].name]
            if isinstance(stored[target], torch.nn.Parameter):
                rounded = torch.nn.Parameter(rounded, requires_grad=False)
            (program.state_dict if target in program.state_dict else program.constants)[target] = (
                rounded
            )


def _drop_tensor_checks(graph: torch.fx.Graph) -> None:
    """The exporter drops assertions, but first fails on what `torch._check_tensor_all` computes."""
    checking = set(graph.find_nodes(op="call_function", target=aten._is_all_true.default))
    for node in graph.nodes:
        if node.op != "output" and not checking.isdisjoint(node.all_input_nodes):
            checking.add(node)
    for node in reversed(graph.nodes):
        if node in checking and not node.users:
            graph.erase_node(node)


def _attention(query: Any, key: Any, value: Any, settings: dict[str, Any], is_boolean: bool) -> Any:
    scores = aten.matmul.default(query, aten.transpose.int(key, -2, -1))
    scores, mask = aten.mul.Tensor(scores, settings["scale"]), settings.get("attn_mask")
    if settings.get("is_causal"):
        mask, is_boolean = aten.tril.default(aten.ones_like.default(scores, dtype=torch.bool)), True
    if mask is None:
        return aten.matmul.default(aten.softmax.int(scores, -1), value)
    if is_boolean:
        scores = aten.masked_fill.Scalar(scores, aten.logical_not.default(mask), -math.inf)
    else:
        scores = aten.add.Tensor(scores, mask)
    weights = aten.softmax.int(scores, -1)
    weights = aten.masked_fill.Scalar(weights, aten.isnan.default(weights), 0)
    return aten.matmul.default(weights, value)


def _spell_out_attention(graph: torch.fx.Graph) -> None:
    """The exporter takes `scaled_dot_product_attention` only with four axes."""
    op = aten.scaled_dot_product_attention.default
    for node in graph.find_nodes(op="call_function", target=op):
        given = dict(zip((a.name for a in op._schema.arguments), node.args, strict=False))
        given |= node.kwargs
        operands = [given[name].meta["val"] for name in ("query", "key", "value")]
        if all(x.ndim == 4 for x in operands) or given.get("enable_gqa") or given.get("dropout_p"):
            continue
        if given.get("scale") is None:
            given["scale"] = int(operands[0].shape[-1]) ** -0.5
        mask = given.get("attn_mask")
        is_boolean = mask is not None and mask.meta["val"].dtype == torch.bool
        with graph.inserting_before(node):
            tracer = torch.fx.proxy.GraphAppendingTracer(graph)
            traced = torch.fx.map_arg(given, tracer.proxy)
            result = _attention(traced["query"], traced["key"], traced["value"], traced, is_boolean)
        node.replace_all_uses_with(result.node, propagate_meta=not result.node.meta)
        graph.erase_node(node)


def _keep_lost_constants(graph: Any) -> None:
    """Of an onnx-ir graph. The optimizer loses a Clip's bounds if another clips the same tensor."""
    for value in (x for node in graph for x in node.inputs if x is not None):
        if value.const_value is not None and not (value.producer() or value.is_initializer()):
            graph.register_initializer(value)


def to_onnx(program: torch.export.ExportedProgram) -> torch.onnx.ONNXProgram:
    _round_weights(program)
    _keep_narrow_ranges(program.graph)
    _drop_tensor_checks(program.graph)
    _spell_out_attention(program.graph)
    program.graph_module.recompile()
    result = torch.onnx.export(program, dynamo=True, opset_version=_OPSET, verbose=False)
    _keep_lost_constants(result.model.graph)
    return result


def first_cause(error: BaseException) -> str:
    while error.__cause__:  # the exporter wraps its errors in pages of advice
        error = error.__cause__
    return " ".join(str(error).split())[:300]


def main(source: str, destination: str, *_: str) -> None:
    try:
        with open(source, "rb") as stream:
            to_onnx(torch.export.load(stream)).save(destination)
    except Exception as error:
        sys.exit(first_cause(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
