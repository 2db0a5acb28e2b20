"""Lets a rewrite give up halfway, as one does that needs the value of an open size."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..ir.decline import Decline
from ..ir.layers import LayerGraph


def attempt(rewrite: Callable[[LayerGraph], None], graph: LayerGraph) -> None:
    layers = [dataclasses.replace(one, epilogue=list(one.epilogue)) for one in graph.layers]
    ports = list(graph.inputs), list(graph.outputs)
    try:
        rewrite(graph)
    except Decline:
        graph.layers, (graph.inputs, graph.outputs) = layers, ports
