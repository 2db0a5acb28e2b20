"""Layers by the names that their authors gave them, and by kind."""

from __future__ import annotations

import ast
import contextlib
import difflib
import fnmatch
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from .editing import name_of
from .network import WEIGHTED_OPS, Layer

_SCOPES = "pkg.torch.onnx.name_scopes"
KINDS: dict[str, Callable[[Layer], bool]] = {
    "depthwise": lambda layer: layer.is_depthwise,
    "grouped": lambda layer: layer.groups > 1 and not layer.is_depthwise,
    "pointwise": lambda layer: layer.node.op_type == "Conv" and layer.grouped().shape[3] == 1,
    "transposed": lambda layer: layer.node.op_type == "ConvTranspose",
    "convolution": lambda layer: not layer.is_dense,
    "dense": lambda layer: layer.is_dense,
}


def _module_path(node: ir.Node) -> str:
    """As PyTorch's two exporters record it. Empty if neither did."""
    name = name_of(node)
    if name.startswith("/"):  # /blocks/blocks.0/conv/Conv: an item of a list repeats its name
        scopes = name.split("/")[1:-1]
        pairs = zip(scopes, [*scopes[1:], ""], strict=False)
        return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError, IndexError):
        return str(ast.literal_eval(node.metadata_props[_SCOPES])[-2])
    weights = name_of(node.inputs[1])
    is_generic = name.startswith(("node_", f"{node.op_type}_"))
    return weights.removesuffix(".weight") if is_generic and weights.endswith(".weight") else ""


def label_layers(model: ir.Model) -> dict[str, str]:
    """By node name. A module that is called twice, or has two layers, gives no label."""
    paths = {name_of(n): _module_path(n) for n in model.graph if n.op_type in WEIGHTED_OPS}
    taken = [*paths.values(), *paths]
    return {name: path for name, path in paths.items() if path and taken.count(path) == 1}


def select_layers(
    patterns: Sequence[str], layers: Mapping[str, Layer], labels: Mapping[str, str]
) -> list[str]:
    """Each pattern is a node's name or its label, a kind, or a shell pattern of either name."""
    known = {labels.get(name, name): name for name in layers} | {name: name for name in layers}
    selected = set()
    for pattern in patterns:
        if pattern in known:
            selected.add(known[pattern])
        elif pattern in KINDS:
            selected.update(name for name, layer in layers.items() if KINDS[pattern](layer))
        elif matches := fnmatch.filter(known, pattern):
            selected.update(known[match] for match in matches)
        else:
            nearest = difflib.get_close_matches(pattern, list(known), 3, cutoff=0)
            raise ValueError(
                f"no convolution or dense layer is named {pattern!r}; the nearest are {nearest}, "
                f"and the kinds are {', '.join(KINDS)}"
            )
    return [name for name in layers if name in selected]
