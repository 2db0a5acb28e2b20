"""Gives a network's channels their factors, and keeps its function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from .channels import ChannelFinder, Channels
from .editing import Editor, redirect
from .network import along, scale_channels

# By layer: the factors that its "input" and its "output" have.
LayerFactors = dict[str, dict[str, np.ndarray]]


@dataclass(eq=False)
class _Product:
    """A Mul to add after a tensor."""

    value: ir.Value
    factors: np.ndarray
    axis: int
    readers: Sequence[ir.Node] = ()


@dataclass
class Rescaled:
    factors: LayerFactors = field(default_factory=lambda: defaultdict(dict))
    # For each tensor that took factors: the tensor that now holds the product, and the factors.
    tensors: dict[ir.Value, tuple[ir.Value, np.ndarray]] = field(default_factory=dict)


class _Rescaler:
    """All is planned before the graph changes, since that puts the placement out of date."""

    def __init__(self, finder: ChannelFinder) -> None:
        self.finder, self.network = finder, finder.network
        self.writers = {layer.result: layer for layer in self.network.layers.values()}
        self.result = Rescaled()
        self.entries: list[_Product] = []
        self.exits: list[_Product] = []  # before a node that must not see the factors
        self.late_exits: list[_Product] = []  # after a node that passes them on

    def plan(self, channels: Channels, all_factors: np.ndarray) -> None:
        for layer in channels.readers:
            factors = all_factors[channels.indexes[layer.input]]
            scale_channels(layer.grouped(), None, factors)
            self.result.factors[layer.name]["input"] = factors
        for node in channels.sums:
            value = self.finder.placement.operands(node)[0]
            factors = all_factors[channels.indexes[value]]
            self.late_exits.append(_Product(node.outputs[0], 1 / factors, channels.axes[value]))
        inside = {*channels.ties, *channels.sums, *(layer.node for layer in channels.readers)}
        for value, axis in channels.axes.items():
            factors = all_factors[channels.indexes[value]]
            self.result.tensors[value] = value, factors
            others = [n for n in value.consumers() if n not in inside and n.op_type != "Shape"]
            if value.producer() not in channels.ties:
                others = self.plan_entry(_Product(value, factors, axis), others)
            for node in others:
                after = self.finder.axis_after(node, value, axis)
                if after is None:
                    self.exits.append(_Product(value, 1 / factors, axis, [node]))
                else:
                    self.late_exits.append(_Product(node.outputs[0], 1 / factors, after))

    def plan_entry(self, entry: _Product, others: list[ir.Node]) -> list[ir.Node]:
        """Returns those of the other readers that get the factors too: they read integers."""
        value, placement = entry.value, self.finder.placement
        apart = [
            n for n in others if placement.reads_unrounded(n) or not placement.is_stored(value)
        ]
        layer = self.writers.get(value)
        is_foldable = not apart and not value.is_graph_output()
        if layer and is_foldable and self.network.channel_axis(layer) == entry.axis:
            scale_channels(layer.grouped(), entry.factors, None)
            layer.bias *= entry.factors
            self.result.factors[layer.name]["output"] = entry.factors
        else:
            entry.readers = [node for node in value.consumers() if node not in apart]
            self.entries.append(entry)
        return [node for node in others if node not in apart]

    def edit(self) -> None:
        editor, shapes = Editor(self.network.model), self.network.shapes

        def constant(product: _Product) -> ir.Value:
            factors = along(product.factors, product.axis, len(shapes[product.value]))
            return editor.constant(f"{product.value.name}_factors", factors)

        def multiply(product: _Product, suffix: str) -> ir.Value:
            value = product.value
            result = editor.node("Mul", [value, constant(product)], f"{value.name}_{suffix}")
            redirect(product.readers, value, result)
            shapes[result] = shapes[value]
            return result

        for product in self.entries:
            value, factors = product.value, product.factors
            if len(product.readers) == len(value.consumers()) and not value.is_graph_output():
                # One Mul takes the earlier factors out and puts the new ones in.
                for late in [
                    x for x in self.late_exits if (x.value, x.axis) == (value, product.axis)
                ]:
                    product.factors = product.factors * late.factors
                    self.late_exits.remove(late)
            self.result.tensors[value] = multiply(product, "scaled"), factors
        for product in self.exits:
            product.value = self.result.tensors[product.value][0]
            multiply(product, "restored")
        for product in self.late_exits:
            shapes[editor.follow(product.value, "Mul", [constant(product)])] = shapes[product.value]
        editor.finish()


def rescale(finder: ChannelFinder, chosen: Iterable[tuple[Channels, np.ndarray]]) -> Rescaled:
    rescaler = _Rescaler(finder)
    for channels, factors in chosen:
        rescaler.plan(channels, factors)
    rescaler.edit()
    return rescaler.result
