"""The backend's `frozen` option: PyTorch stops examining a module's insides on every call.

Before it calls a graph, PyTorch checks each attribute that tracing read, and fetches each weight.
It writes that code once the backend has returned, so the backend can still withdraw both. One check
takes their place: that the module is the same object, in the same mode.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, UnspecializedNNModuleSource
from torch._guards import ChainedSource, Source, TracingContext

# Such as that `F.relu` is still the same function, and that no global hook has been added.
_GLOBALS_OF_TORCHS_LAYERS = "G['__import_torch_dot_nn_dot_modules_dot_"


def _outermost_module(source: Source | None) -> Source | None:
    """Of those that a value is reached through."""
    found = None
    while isinstance(source, ChainedSource):
        if isinstance(source, UnspecializedNNModuleSource):
            found = source.base
        source = source.base
    return found


def _guard_only_identities(modules: set[Source]) -> None:
    guards = TracingContext.get().guards_context.dynamo_guards
    for guard in list(guards):
        is_of_layers = bool(modules) and guard.name.startswith(_GLOBALS_OF_TORCHS_LAYERS)
        if is_of_layers or _outermost_module(guard.originating_source) in modules:
            guards.inner.remove(guard)
    for module in modules:
        is_training = AttrSource(module, "training").make_guard(GuardBuilder.CONSTANT_MATCH)
        install_guard(module.make_guard(GuardBuilder.ID_MATCH), is_training)


def withdraw_weights(module: torch.fx.GraphModule, weights: Sequence[int]) -> set[int]:
    """Of these places among the graph's inputs, gives those that PyTorch will no longer pass."""
    inputs = list(module.graph.find_nodes(op="placeholder"))
    owners = [_outermost_module(node.meta["grapharg"].source) for node in inputs]
    # A module that also holds an input of another kind, such as a cache, keeps its guards.
    varying = {owner for place, owner in enumerate(owners) if place not in weights}
    modules = {owner for owner in owners if owner and owner not in varying}
    held = {place for place in weights if owners[place] in modules}
    _guard_only_identities(modules)
    for place in held:
        inputs[place].replace_all_uses_with(None)
        module.graph.erase_node(inputs[place])
    return held
