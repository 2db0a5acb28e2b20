"""`torch.compile(module, backend="tvm_cudnn_int8")`.

PyTorch hands over a graph whose inputs are the weights, the open sizes and the caller's tensors. It
reuses that graph for every module of the same class, and after the weights change. So each set of
weights is compiled in at its first call, and again when one of them has been written to. Looking at
every weight takes tens of microseconds, so a call first starts the model that is likely right.
"""

from __future__ import annotations

import copy
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import _options
from ._api import compile
from ._report import DeclinedWarning
from ._torch_guards import withdraw_weights
from .importers.torch_export import InTraining, OpenAxes, trace

_NEEDS_GRADIENTS = (
    "this call needs gradients, and the tvm_cudnn_int8 backend only runs inference: "
    "make it under torch.no_grad() or torch.inference_mode()"
)
_version_of = operator.attrgetter("_version")

Call = Callable[..., Any]


def _is_weight(value: Any) -> bool:
    """PyTorch marks a module's buffers so."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def _tensors(values: Any) -> list[Any]:
    return list(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(values)))


def _traced(node: torch.fx.Node) -> Any:
    return node.meta["example_value"]


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda x: [x[n] for n in places]


class _Inputs:
    """The graph's inputs by their part, as places among its arguments."""

    def __init__(self, graph: torch.fx.Graph, examples: Sequence[Any]) -> None:
        traced = list(map(_traced, graph.find_nodes(op="placeholder")))
        self.weights = [place for place, value in enumerate(examples) if _is_weight(value)]
        others = [place for place in range(len(examples)) if place not in self.weights]
        # A Python float that varies arrives as a tensor on the CPU.
        self.tensors = [
            place
            for place in others
            if torch.is_tensor(x := traced[place]) and (x.ndim or x.device.type != "cpu")
        ]
        self.open_axes: OpenAxes = {
            f"input{index}": {
                axis: str(size)
                for axis, size in enumerate(traced[place].shape)
                if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
            }
            for index, place in enumerate(self.tensors)
        }
        found = {
            name: (index, axis)
            for index, axes in enumerate(self.open_axes.values())
            for axis, name in axes.items()
        }
        symbols = {n: str(traced[n]) for n in others if isinstance(traced[n], torch.SymInt)}
        self.sizes = {place: found[name] for place, name in symbols.items() if name in found}
        self.numbers = [place for place in others if place not in (*self.tensors, *self.sizes)]


class _Frozen(torch.nn.Module):
    """The graph, as a function of the caller's tensors alone."""

    def __init__(self, function: Call, inputs: _Inputs, arguments: Sequence[Any]) -> None:
        super().__init__()
        for place in inputs.weights:
            self.register_buffer(f"weight{place}", arguments[place].detach())

        def forward(tensors: Sequence[Any]) -> Any:
            given = dict(enumerate(arguments)) | dict(zip(inputs.tensors, tensors, strict=True))
            given |= {place: getattr(self, f"weight{place}") for place in inputs.weights}
            given |= {place: tensors[n].shape[axis] for place, (n, axis) in inputs.sizes.items()}
            return function(*given.values())

        self._forward = forward

    def forward(self, *tensors: Any) -> Any:
        return self._forward(tensors)


class _Compiled(NamedTuple):
    model: Call | None  # None if PyTorch runs it
    counted: Callable[[Sequence[Any]], Sequence[Any]]  # picks the weights that count their writes
    versions: list[int]
    watchers: list[weakref.ref[Any]]


class _Graph:
    def __init__(self, module: torch.fx.GraphModule, inputs: _Inputs) -> None:
        self._module, self._inputs, self._options = module, inputs, dict(_options.given_options())
        self._weights, self._tensors = _picker(inputs.weights), _picker(inputs.tensors)
        self._compiled: dict[Hashable, _Compiled] = {}
        self._likely: dict[int, _Compiled] = {}  # by the id of the first weight
        self._lock = threading.Lock()

    def call(self, *arguments: Any) -> Any:
        likely = self._likely.get(id(arguments[self._inputs.weights[0]]))
        result = likely and likely.model and likely.model(*self._tensors(arguments))
        return self._confirmed(likely, result, arguments)

    def holding(self, held: Mapping[int, Any], count: int) -> Call:
        """A call that is not passed these weights, by their places among `count` arguments."""
        passed = [place for place in range(count) if place not in held]
        tensors = _picker([passed.index(place) for place in self._inputs.tensors])
        template, mark = list(map(held.get, range(count))), id(held.get(self._inputs.weights[0]))

        def call(*given: Any) -> Any:
            likely = self._likely.get(mark)
            result = likely and likely.model and likely.model(*tensors(given))
            arguments = template.copy()
            for place, value in zip(passed, given, strict=True):
                arguments[place] = value
            return self._confirmed(likely, result, arguments)

        return call

    def _confirmed(self, likely: _Compiled | None, result: Any, arguments: Sequence[Any]) -> Any:
        """The likely model's result if that model is the right one, and else the right one's."""
        key: Hashable = tuple(map(id, self._weights(arguments)))
        if self._inputs.numbers:
            numbers = (arguments[place] for place in self._inputs.numbers)
            key = key, *(x.item() if torch.is_tensor(x) else x for x in numbers)
        if (found := self._current(key, arguments)) is None:
            with self._lock:
                found = self._current(key, arguments) or self._compile(key, arguments)
        if found.model is None:
            return self._module.forward(*arguments)
        if found is likely:
            return result
        if not self._inputs.numbers:
            self._likely[id(arguments[self._inputs.weights[0]])] = found
        return found.model(*self._tensors(arguments))

    def _current(self, key: Hashable, arguments: Sequence[Any]) -> _Compiled | None:
        found = self._compiled.get(key)
        is_current = found and list(map(_version_of, found.counted(arguments))) == found.versions
        return found if is_current else None

    def _compile(self, key: Hashable, arguments: Sequence[Any]) -> _Compiled:
        model = self._build(arguments)
        places = [n for n in self._inputs.weights if model and not arguments[n].is_inference()]
        # Another tensor may take the id of one that is gone.
        mark = id(arguments[self._inputs.weights[0]])

        def forget(_: object) -> None:
            self._compiled.pop(key, None)
            self._likely.pop(mark, None)

        watchers = [weakref.ref(weight, forget) for weight in self._weights(arguments)]
        versions = [arguments[place]._version for place in places]
        found = self._compiled[key] = _Compiled(model, _picker(places), versions, watchers)
        return found

    def _build(self, arguments: Sequence[Any]) -> Call | None:
        tensors, axes = self._tensors(arguments), self._inputs.open_axes
        frozen = _Frozen(self._module.forward, self._inputs, arguments)
        try:
            named = {name: tensor.detach() for name, tensor in zip(axes, tensors, strict=True)}
            network = trace(frozen, named, len(tensors), axes)
            with _options.options(**self._options):
                return compile(network, device=str(tensors[0].device))
        except InTraining:
            raise
        except ValueError as error:
            _leave_to_pytorch(str(error))
            return None


def _leave_to_pytorch(reason: str) -> None:
    warnings.warn(f"PyTorch runs a part of this module: {reason}", DeclinedWarning, stacklevel=2)


def _obstacle(graph: torch.fx.Graph, inputs: _Inputs) -> str | None:
    given = list(map(_traced, graph.find_nodes(op="placeholder")))
    results = [_traced(node) for node in graph.output_node().all_input_nodes]
    devices = {x.device for x in _tensors([_picker(inputs.tensors)(given), results])}
    if len(devices) > 1 or (kind := devices.pop().type) not in ("cpu", "cuda"):
        return "its tensors are not all on one GPU, or all on the CPU"
    if torch.is_autocast_enabled(kind):
        return "it is under autocast. Use module.half() instead"
    storages = [x.untyped_storage()._cdata for x in _tensors(results)]
    if len(set(storages) - {x.untyped_storage()._cdata for x in _tensors(given)}) < len(storages):
        return "a result shares memory with an input or another result"
    return None


def _refuse_gradients(*_: Any) -> None:
    raise RuntimeError(_NEEDS_GRADIENTS)


def backend(
    module: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Call:
    """The `torch_dynamo_backends` entry point. It is called for each graph between two breaks."""
    if unknown := set(options or ()) - {"frozen"}:
        raise ValueError(f"the backend's one option is 'frozen', not {min(unknown)!r}")
    inputs = _Inputs(module.graph, examples)
    if not inputs.tensors or all(examples[place].ndim < 2 for place in inputs.weights):
        return module.forward  # it has no convolution or dense layer
    results = [_traced(node) for node in module.graph.output_node().all_input_nodes]
    ends = _tensors([_picker(inputs.tensors)(examples), results])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in ends):
        return _refuse_gradients
    if reason := _obstacle(module.graph, inputs):
        _leave_to_pytorch(reason)
        return module.forward
    if options and options.get("frozen"):
        graph = _Graph(torch.fx.GraphModule(module, copy.deepcopy(module.graph)), inputs)
        held = {place: examples[place] for place in withdraw_weights(module, inputs.weights)}
        return graph.holding(held, len(examples))
    return _Graph(module, inputs).call
