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
    held = {s.arg.name: stored[s.target] for s in signature.input_specs if s.target in stored}
    for node in program.graph.nodes:
        is_constant = all(source.name in held for source in node.all_input_nodes)
        if node.target in inverses and is_constant and len(node.args[0].users) == 1:
            weights, *settings = torch.fx.map_arg(node.args, lambda source: held[source.name].data)
            weights.copy_(inverses[node.target](node.target(weights, *settings), *settings))


def main(source: str, destination: str, *_: str) -> None:
    try:
        with open(source, "rb") as stream:
            program = torch.export.load(stream)
        _round_weights(program)
        _keep_narrow_ranges(program.graph)
        program.graph_module.recompile()
        exported = torch.onnx.export(program, dynamo=True, opset_version=_OPSET, verbose=False)
        exported.save(destination)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # the exporter wraps its errors in pages of advice
            cause = cause.__cause__
        sys.exit(" ".join(str(cause).split())[:300])


if __name__ == "__main__":
    main(*sys.argv[1:])
