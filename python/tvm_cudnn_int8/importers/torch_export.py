"""Exports a live PyTorch module to ONNX, and leaves the module as it was."""

from __future__ import annotations

import contextlib
import inspect
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from .._data.structure import STRUCTURE_KEY, Leaves, Structure, take_apart
from .scripts.from_torch import first_cause, to_onnx

OpenAxes = Mapping[str, Mapping[int, str]]  # by input, the name of each size that is open
_SCOPES = "pkg.torch.onnx.name_scopes"


class InTraining(ValueError):
    def __init__(self, sign: str) -> None:
        super().__init__(
            f"the module is in training mode ({sign}), and only inference is supported: call "
            "module.eval() first, or move_exported_model_to_eval after PT2E"
        )


class _Flat(torch.nn.Module):
    """Takes the tensors among a module's arguments, and gives those among its results."""

    def __init__(self, module: Any, arguments: Mapping[str, Any], by_position: int) -> None:
        super().__init__()
        self.wrapped = module
        self.names = [name for name, value in arguments.items() if torch.is_tensor(value)]
        paths: list[tuple[Any, ...]] = []
        structures: list[Structure] = []

        # A closure, since tracing restores the attributes of a module.
        def forward(tensors: Sequence[Any]) -> tuple[Any, ...]:
            given = [*{**arguments, **dict(zip(self.names, tensors, strict=True))}.items()]
            result = module(*(x for _, x in given[:by_position]), **dict(given[by_position:]))
            leaves: Leaves = []
            structures[:], paths[:] = [take_apart(result, leaves)], [path for path, _ in leaves]
            return tuple(tensor for _, tensor in leaves)

        self._forward, self.traced = forward, lambda: (structures[0], paths)

    def forward(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        return self._forward(tensors)


def _as_argument(name: str, value: Any, like: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = torch.tensor(value.copy(), device=like.device)
        return (
            value.to(like.dtype)
            if value.is_floating_point() and like.is_floating_point()
            else value
        )
    if torch.is_tensor(value):
        return value.detach()
    if any(map(torch.is_tensor, torch.utils._pytree.tree_leaves(value))):
        raise ValueError(
            f"the example input {name!r} is a {type(value).__name__} of tensors: wrap the module "
            "in one that takes each tensor as an argument of its own"
        )
    return value


def _arguments(module: Any, examples: Any) -> tuple[dict[str, Any], int]:
    """By name and in the order of `forward`, and how many of them are passed by position."""
    if examples is None:
        raise ValueError(
            "a PyTorch module needs example_inputs: a tensor, a tuple of its arguments, or a dict "
            "of them by name"
        )
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if isinstance(examples, Mapping):
        order = dict.fromkeys([*(name for name in names if name in examples), *examples])
        arguments, count = {name: examples[name] for name in order}, 0
    else:
        values = examples if isinstance(examples, tuple | list) else [examples]
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"input{place}" for place in range(len(names), len(values))]
        arguments, count = dict(zip(names, values, strict=False)), len(values)
    like = next(module.parameters(), torch.empty(0))
    return {name: _as_argument(name, value, like) for name, value in arguments.items()}, count


def _require_inference(graph: torch.fx.Graph) -> None:
    for node in graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            given = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
            given |= node.kwargs
            # A batch norm that keeps no statistics always says that it trains.
            matters = given.get("running_mean", True) is not None and given.get("p") != 0
            if matters and (given.get("training") or given.get("train") or given.get("dropout_p")):
                raise InTraining(f"it runs {schema.name.rpartition(':')[2]} as in training")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that the module does not use."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _output_names(paths: Sequence[tuple[Any, ...]], inputs: Sequence[str]) -> list[str]:
    names: list[str] = []
    for path in paths:
        name = ".".join(map(str, path))
        name = name if path and isinstance(path[0], str) and name else f"output{name}"
        while name in (*inputs, *names):
            name += "_"
        names.append(name)
    return names


def _name_ends(model: Any, inputs: Sequence[str], outputs: Sequence[str], axes: OpenAxes) -> None:
    """Of an onnx-ir model. The exporter's own renaming can give two tensors one name."""
    graph, taken = model.graph, {*inputs, *outputs}
    values = [
        *graph.initializers.values(),
        *(x for node in graph.all_nodes() for x in node.outputs),
    ]
    for value in values:
        if value.name in taken:
            value.name += ".inner"
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    for value in graph.inputs:
        value.shape = value.shape.copy()
        for axis, size in axes.get(value.name, {}).items():
            value.shape[axis] = size
    for node in graph.all_nodes():  # so that `float16=` knows layers by the module's own paths
        scopes = node.metadata_props.get(_SCOPES, "")
        node.metadata_props.clear()  # the rest is source code and its paths
        node.metadata_props[_SCOPES] = scopes.replace("'wrapped.", "'")


def trace(
    module: Any, arguments: Mapping[str, Any], by_position: int, axes: OpenAxes
) -> onnx.ModelProto:
    flat = _Flat(module, arguments, by_position)
    if not flat.names:
        raise ValueError("the example inputs hold no tensor")
    # Copies, since tracing takes one tensor that is passed twice for one input.
    tensors = tuple(
        arguments[name].clone(memory_format=torch.contiguous_format) for name in flat.names
    )
    shapes = tuple(
        dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in flat.names
    )
    try:
        with _quietly(), torch.no_grad():
            program = torch.export.export(flat, (tensors,), dynamic_shapes=(shapes,), strict=False)
            _require_inference(program.graph)
            result = to_onnx(program)
    except InTraining:
        raise
    except Exception as error:
        raise ValueError(f"PyTorch cannot export the module: {first_cause(error)}") from error
    signature = result.exported_program.graph_signature
    if signature.user_inputs_to_mutate or signature.buffers_to_mutate:
        raise ValueError("the module changes an input or a buffer in place, which a model cannot")
    structure, paths = flat.traced()
    if not paths:
        raise ValueError("the module returns no tensor")
    outputs = _output_names(paths, flat.names)
    _name_ends(result.model, flat.names, outputs, axes)
    record = {"outputs": outputs, "structure": structure}
    result.model.metadata_props[STRUCTURE_KEY] = json.dumps(record)
    proto = result.model_proto
    del proto.graph.value_info[:]  # it has the exporter's names for the open sizes
    for output in proto.graph.output:
        for dim in output.type.tensor_type.shape.dim:
            dim.ClearField("dim_param")
    return proto


def _resized(tensor: Any, sizes: Sequence[int]) -> Any:
    return tensor.flatten()[torch.arange(int(np.prod(sizes))) % tensor.numel()].reshape(*sizes)


def _with_shapes(
    arguments: Mapping[str, Any], shapes: Mapping[str, Sequence[Any]]
) -> tuple[dict[str, Any], OpenAxes]:
    """Examples of those shapes, and the axes that they leave open."""
    resized, axes = dict(arguments), {}
    for name, sizes in shapes.items():
        tensor = arguments[name]
        axes[name] = {
            axis: size if isinstance(size, str) else f"{name}_axis{axis}" if axis else "batch"
            for axis, size in enumerate(sizes)
            if isinstance(size, str) or size < 1
        }
        # PyTorch takes a size of 1 for fixed.
        own = [max(tensor.shape[n], 2) if n in axes[name] else x for n, x in enumerate(sizes)]
        resized[name] = _resized(tensor, own)
    return resized, axes


def export_module(
    module: Any, examples: Any, input_shapes: Mapping[str, Sequence[Any]]
) -> onnx.ModelProto:
    """The batch is open if the module's code allows it, unless there are `input_shapes`."""
    module = getattr(module, "_orig_mod", module)  # under torch.compile's wrapper
    parts = dict(module.named_modules())
    # An exported graph has no mode of its own: its ops tell.
    if not any(isinstance(part, torch.fx.GraphModule) for part in parts.values()):
        for name in (name for name, part in parts.items() if part.training):
            raise InTraining(f"{name or 'module'}.training is True")
    arguments, count = _arguments(module, examples)
    shapes = {name: x.shape for name, x in arguments.items() if torch.is_tensor(x)}
    for name, sizes in input_shapes.items():
        if name not in shapes or len(sizes) != len(shapes[name]):
            given = {name: list(shape) for name, shape in shapes.items()}
            raise ValueError(f"input_shapes gives {name!r} {list(sizes)}; the examples are {given}")
    if input_shapes:
        resized, axes = _with_shapes(arguments, input_shapes)
        return trace(module, resized, count, axes)
    batch = next((shape[0] for shape in shapes.values() if shape), None)
    batched = {name: ["batch", *s[1:]] for name, s in shapes.items() if s and s[0] == batch}
    resized, axes = _with_shapes(arguments, batched)
    try:
        return trace(module, resized, count, axes)
    except InTraining:
        raise
    except ValueError:  # its code may fix the batch
        pass
    return trace(module, arguments, count, {})
