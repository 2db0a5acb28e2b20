"""A program that torch.export.save wrote, float or quantized by PT2E, to ONNX."""

from __future__ import annotations

import sys

import torch
import torch.ao.quantization.fx._decomposed  # defines the quantized_decomposed ops

_OPSET = 18


def _keep_narrow_ranges(graph: torch.fx.Graph) -> None:
    """PyTorch's exporter forgets a range such as 0 to 127, and saturates at the type's."""
    for node in list(graph.nodes):
        if node.target == torch.ops.quantized_decomposed.quantize_per_tensor.default:
            data, scale, zero_point, low, high, dtype = node.args
            if (low, high) != (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
                bounds = (low - zero_point) * scale, (high - zero_point) * scale
                with graph.inserting_before(node):
                    clamped = graph.call_function(torch.ops.aten.clamp.default, (data, *bounds))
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


def to_onnx(program: torch.export.ExportedProgram) -> torch.onnx.ONNXProgram:
    _round_weights(program)
    _keep_narrow_ranges(program.graph)
    program.graph_module.recompile()
    return torch.onnx.export(program, dynamo=True, opset_version=_OPSET, verbose=False)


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
